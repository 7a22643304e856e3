"""The KV files of one model: those beside saved conversations, and those in the prompt cache."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path

from sfi_gguf._llama_cpp.llama_cpp import LLAMA_STATE_SEQ_VERSION
from sfi_gguf.engine import kv_file
from sfi_gguf.engine.config import Rope
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.prefix import match
from sfi_gguf.engine.prompt_cache import PromptCache
from sfi_gguf.engine.request import Job
from sfi_gguf.engine.runner import Cancel
from sfi_gguf.engine.slots import WORTH_COPYING, Slot

_log = logging.getLogger("sfi_gguf")


@dataclass(frozen=True)
class KvStore:
    model: str  # its name
    fingerprint: str  # of its weights
    smallest: int  # as `Capacity.smallest`
    rope: Rope
    cache: PromptCache | None
    cancel: Cancel = field(default_factory=Cancel)  # once it is set, writes give up and leave the old files

    def better_than(self, slot: Slot, job: Job, n_held: int = 0) -> list[kv_file.KvFile]:
        """The files that hold more of the prompt than the context does, and than `n_held` tokens. The best first."""
        prompt, pieces, saved, dense = job.prompt, job.pieces, job.saved_kv, job.is_dense
        if not (saved or self.cache):
            return []
        held = max(slot.context.most_kept(match(slot.context.tokens, prompt, pieces).n_cached, dense=dense), n_held)
        if held and len(prompt) - held < WORTH_COPYING:
            return []
        files = self.cache.files(self._key(slot)) if self.cache else []
        if saved and (found := kv_file.peek(saved)) and found.key == self._key(slot):
            files.append(found)

        def gain(found: kv_file.KvFile) -> int:
            same = match(found.tokens, prompt, pieces)
            n = found.most_kept(same.n_cached - (same.n_prompt == len(prompt)), dense=dense) - held
            # Loading a token costs far less than reading it, but a whole file is loaded for any part of it.
            return n if n >= max(WORTH_COPYING if held else 1, len(found.tokens) // 16) else 0

        return sorted(filter(gain, files), key=gain, reverse=True)

    def load(self, found: kv_file.KvFile, context: Context, cancel: Cancel) -> bool:
        if kv_file.load(found, context, cancel):
            if self.cache:
                self.cache.touch(found.path)
            return True
        if not cancel.value:
            _log.info("%s is damaged, so the prompt is read again", found.path)
            if self.cache:
                self.cache.remove(found.path)
        return False

    def save(self, path: Path, slot: Slot) -> None:
        key = self._key(slot)
        kv_file.write(path, slot.context, key=key, model=self.model, n_prompt=slot.n_prompt, cancel=self.cancel)

    def offer(self, slot: Slot) -> None:
        if self.cache:
            n_prompt = min(slot.n_prompt, len(slot.context.tokens))
            self.cache.offer(
                slot.context, n_prompt, self.cancel, key=self._key(slot), model=self.model, marks=slot.marks
            )

    def _key(self, slot: Slot) -> str:
        """All that a KV depends on. Its spelling is part of the format: any change orphans users' files."""
        (k, v), (scaling, scale, original) = slot.shape.types, self.rope
        return (
            f"{self.fingerprint} smallest={self.smallest} {LLAMA_STATE_SEQ_VERSION} KvTypes(k={k!r}, v={v!r}) "
            f"Rope(scaling={scaling!r}, scale={scale!r}, yarn_orig_ctx={original!r}) flash={slot.context.flash_attn}"
        )
