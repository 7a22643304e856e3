"""The KV files of one model: those beside saved conversations, and those in the prompt cache."""

from __future__ import annotations

import ctypes
import logging
from dataclasses import dataclass
from pathlib import Path

from sfi_gguf.engine.context import Context
from sfi_gguf.kv import kv_file
from sfi_gguf.kv.prefix import Pieces, match
from sfi_gguf.kv.prompt_cache import PromptCache

WORTH_COPYING = 64  # tokens that another context or a file must save

_log = logging.getLogger("sfi_gguf")


@dataclass(frozen=True)
class KvStore:
    """`identity` stands for all that the model's KV depends on, but for a context's layout."""

    model: str
    identity: str
    cache: PromptCache | None

    def better_than(
        self, context: Context, prompt: list[int], pieces: Pieces | None, saved: Path | None
    ) -> list[kv_file.KvFile]:
        """The files that hold more of the prompt than the context does, the best first."""
        if not (saved or self.cache):
            return []
        held = context.reach(match(context.tokens, prompt, pieces).n_cached)
        if held and len(prompt) - held < WORTH_COPYING:
            return []
        files = self.cache.files(self._key(context)) if self.cache else []
        if saved and (found := kv_file.peek(saved)) and found.key == self._key(context):
            files.append(found)

        def gain(found: kv_file.KvFile) -> int:
            same = match(found.tokens, prompt, pieces)
            n = found.reach(same.n_cached - (same.n_prompt == len(prompt))) - held
            # Loading a token costs far less than reading it, but a whole file is loaded for any part of it.
            return n if n >= max(WORTH_COPYING if held else 1, len(found.tokens) // 16) else 0

        return sorted(filter(gain, files), key=gain, reverse=True)

    def load(self, found: kv_file.KvFile, context: Context, cancel: ctypes.c_int32) -> bool:
        if kv_file.load(found, context, cancel):
            if self.cache:
                self.cache.touch(found.path)
            return True
        if not cancel.value:
            _log.info("%s is damaged, so the prompt is read again", found.path)
            if self.cache:
                self.cache.remove(found.path)
        return False

    def save(self, path: Path, context: Context, n_prompt: int) -> None:
        kv_file.write(path, context, key=self._key(context), model=self.model, n_prompt=n_prompt)

    def offer(self, context: Context, n_prompt: int) -> None:
        if self.cache:
            self.cache.offer(context, min(n_prompt, len(context.tokens)), key=self._key(context), model=self.model)

    def _key(self, context: Context) -> str:
        return f"{self.identity} {context.layout}"
