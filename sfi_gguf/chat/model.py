"""`Model`: one loaded model, for any number of conversations and threads."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import numpy.typing as npt
from typing_extensions import Self, Unpack

from sfi_gguf.chat.document import Document, checked_documents
from sfi_gguf.chat.events import Message, Result
from sfi_gguf.chat.long.aside import Aside
from sfi_gguf.chat.long.reader import Reader, may_cut
from sfi_gguf.chat.messages import checked_messages
from sfi_gguf.chat.options import Options, check_choice, check_number, checked
from sfi_gguf.chat.prompt import fallbacks
from sfi_gguf.chat.prompt.template import Template
from sfi_gguf.chat.relay import Relay
from sfi_gguf.chat.reply import OnProgress, Reply
from sfi_gguf.chat.responder import Responder
from sfi_gguf.chat.sight import Sight
from sfi_gguf.engine.config import KV_TYPES, ContextConfig, Rope
from sfi_gguf.engine.draft_model import DraftFile, DraftModel
from sfi_gguf.engine.embedding import Embedder
from sfi_gguf.engine.kv_file import fingerprint
from sfi_gguf.engine.kv_store import KvStore
from sfi_gguf.engine.memory import Requested, capacity_for
from sfi_gguf.engine.pool import Pool
from sfi_gguf.engine.prompt_cache import DEFAULT_BYTES, PromptCache
from sfi_gguf.engine.slots import Slots
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.models import check_model, resolve
from sfi_gguf.models.advice import advice_for
from sfi_gguf.models.check import check_adapter
from sfi_gguf.models.locate import fetch, presets_of, projector_of
from sfi_gguf.models.presets import Presets
from sfi_gguf.models.projectors import ProjectorFile
from sfi_gguf.policy import SfiConfig
from sfi_gguf.runtime import backend, host
from sfi_gguf.runtime.unused_gpu import notice_unused_gpu
from sfi_gguf.runtime.weights import Weights
from sfi_gguf.threads import to_thread

_log = logging.getLogger("sfi_gguf")
_log.addHandler(logging.NullHandler())  # or Python would print our warnings
_DEFAULT = SfiConfig()
MAX_PARALLEL = 64
_INT32 = 2**31 - 1


class Model:
    """Loads a model, downloading it first if need be. Replies are written on a thread of its own.

    Args:
        name: A GGUF file, a Hugging Face name (`user/repo[:quant]`) or an Ollama name.
        n_ctx: The most tokens in a context. By default, the trained length or what fits in memory.
        n_threads: By default, the performance cores.
        parallel: The most requests that run at once. Others wait, in order. It costs nothing while it is unused.
        n_gpu_layers: By default as many as fit, unless an integrated GPU is slower than the CPU. Negative is all.
        offload_kqv: False keeps the KV cache in RAM. By default, only what the GPU has no room for is there.
        type_k, type_v: "f16", "q8_0" or "q4_0". By default f16, or q8_0 where only that fits.
        sfi: The settings, or None for upstream's attention.
        draft_model: A smaller model with the same vocabulary, or an EAGLE-3 head, that guesses the next tokens. It is
            named as `name` is. By default the model's own head guesses, if its file has one. Replies stay the same.
        lora, lora_scale: A LoRA adapter in GGUF, named as `name` is, and how strongly it applies.
        mmproj: The projector with which it sees pictures. By default the one that came with it. False is none.
        rope_scaling, rope_scale, yarn_orig_ctx: As llama.cpp's flags of these names.
        chat_template: Jinja source to use in place of the model's own.
        cache_dir: A folder in which to keep the KV of long prompts, up to `cache_bytes`. With 0 it is only read.
        on_download: Called with the bytes done and the total.

    Attributes:
        name: What opens the same model from any folder.
        path: The GGUF file.
        n_ctx, n_gpu_layers, parallel: As chosen.
        can_see: Whether it takes pictures.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        n_ctx: int | None = None,
        n_threads: int | None = None,
        parallel: int = 4,
        n_gpu_layers: int | None = None,
        offload_kqv: bool = True,
        type_k: str | None = None,
        type_v: str | None = None,
        sfi: SfiConfig | None = _DEFAULT,
        draft_model: str | os.PathLike[str] | None = None,
        lora: str | os.PathLike[str] | None = None,
        lora_scale: float = 1.0,
        mmproj: str | os.PathLike[str] | Literal[False] | None = None,
        rope_scaling: str | None = None,
        rope_scale: float | None = None,
        yarn_orig_ctx: int | None = None,
        chat_template: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_BYTES,
        on_download: OnProgress | None = None,
    ) -> None:
        rope = Rope(rope_scaling, rope_scale, yarn_orig_ctx)
        requested = Requested(
            n_ctx=n_ctx, n_gpu_layers=n_gpu_layers, type_k=type_k, type_v=type_v, offload_kqv=offload_kqv, rope=rope
        )
        n_threads = host.default_threads() if n_threads is None else n_threads
        _check(requested, sfi)
        check_number("n_threads", n_threads, int, 1, 512)
        check_number("parallel", parallel, int, 1, MAX_PARALLEL)
        check_number("lora_scale", lora_scale, float, -100, 100)
        check_number("cache_bytes", cache_bytes, int, 0)

        self.path: Path = resolve(name, on_download).absolute()
        self.name = str(self.path) if os.path.exists(os.path.expanduser(name)) else os.fspath(name)  # noqa: PTH110, PTH111
        config, header = ContextConfig(sfi=sfi, n_threads=n_threads, rope=rope), check_model(self.path)
        presets = replace(_usable(presets_of(name)), advice=advice_for(header))
        given = None if draft_model is None else fetch(draft_model, on_download).absolute()
        drafts = DraftFile.of(self.path, header, given)
        drafts = drafts if sfi and sfi.draft else None
        adapter = None if lora is None else fetch(lora, on_download).absolute()
        taken = check_adapter(adapter, self.path, header).n_bytes if adapter else 0
        taken += drafts.count_bytes(parallel) if drafts else 0
        projector = _projector(name, mmproj)
        taken += projector.n_bytes if projector else 0
        config, self.can_see = replace(config, n_whole=projector.n_whole if projector else 0), projector is not None
        capacity = capacity_for(self.path, header, requested, config, taken)
        drafts = None if capacity.n_gpu_layers else drafts
        if given and not drafts:
            _log.warning("the draft model is not used: it needs our attention, no GPU layers, and a draft above 0")
        self.parallel = parallel
        self.n_ctx: int = capacity.n_ctx
        self.n_gpu_layers: int = capacity.n_gpu_layers
        if n_gpu_layers != 0:
            notice_unused_gpu()
        for notice in capacity.notices():
            _log.warning("%s", notice)

        weights_hash = fingerprint(self.path)  # now, since the file may be replaced while the model is open
        weights_hash += f" lora={fingerprint(adapter)}*{float(lora_scale)!r}" if adapter else ""
        cache = None if cache_dir is None else PromptCache(cache_dir, cache_bytes)
        if cache:
            cache.tidy()
        store = KvStore(self.name, weights_hash, capacity.smallest, rope, cache)
        with ExitStack() as undo, backend.logged():
            own_head = drafts is not None and given is None
            weights = Weights(self.path, n_gpu_layers=self.n_gpu_layers, paged=capacity.paged, draft_head=own_head)
            undo.callback(weights.close)
            if adapter:
                weights.adapt(adapter, lora_scale)
            guesses = DraftModel(drafts, weights, config, self.path.name) if drafts else None
            if guesses:
                undo.callback(guesses.close)
            has_no_chat = header.embeds and chat_template is None and "tokenizer.chat_template" not in header.metadata
            template = Template(weights, fallbacks.TRANSCRIPT if has_no_chat else chat_template)
            undo.callback(template.close)
            slots = Slots(weights, replace(config, on_gpu=self.n_gpu_layers > 0), capacity)
            pool, embedder = Pool(slots, store, capacity), Embedder(weights, self.path.name, n_threads)
            sight = Sight(self.path.name if self.name == str(self.path) else self.name, projector, weights, slots)
            self._responder = Responder(weights, template, pool, presets, parallel, guesses, embedder, sight)
            undo.pop_all()
        self._scheduler, self._reader = self._responder.scheduler, Reader()
        weakref.finalize(self, self._scheduler.close)  # also at exit, while its thread can still run

    def respond(
        self,
        messages: Sequence[Message],
        *,
        documents: Iterable[Document] = (),
        on_progress: OnProgress | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Replies to a list of messages and keeps none. The longest start that was read before is not read again.

        `documents` are those whose text is in the messages, for their pictures, for sources and for a skim.
        """
        known, shown, chosen = checked_documents(documents), checked_messages(messages), checked(options)
        responder, reader = self._responder, self._reader
        task = partial(responder.chat_task, shown, chosen, None, known)

        def run(relay: Relay) -> Result:
            view = reader.view(Aside(responder, relay, shown, known, chosen))
            return relay.pass_on(responder.submit(partial(task, view)))

        return Reply(Relay(run) if known and may_cut(chosen) else responder.submit(task), on_progress, self)

    def complete(
        self, prompt: str | Sequence[int], *, on_progress: OnProgress | None = None, **options: Unpack[Options]
    ) -> Reply:
        """Continues a text or a list of tokens, with no template."""
        if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
            raise InputError(f"the prompt must be a string or a list of tokens, not {prompt!r:.60}")
        task = partial(self._responder.text_task, prompt if isinstance(prompt, str) else list(prompt), checked(options))
        return Reply(self._responder.submit(task), on_progress, self)

    def embed(self, texts: str | Iterable[str], *, truncate: bool = False) -> npt.NDArray[np.float32]:
        """With an embedding model: a row of length 1 for each text, or one vector for one string.

        Raises:
            ContextError: A text is longer than the model embeds, and `truncate` is False.
        """
        listed = [texts] if isinstance(texts, str | bytes) or not isinstance(texts, Iterable) else list(texts)
        for wrong in (each for each in listed if not isinstance(each, str)):
            raise InputError(f"a text to embed must be a string, not {wrong!r:.60}")
        embedder = self._responder.embedder
        rows = [self._scheduler.call(partial(embedder.embed, text, truncate=truncate)).vector for text in listed]
        return rows[0] if isinstance(texts, str) else np.array(rows, np.float32).reshape(len(rows), embedder.width)

    def count_tokens(
        self, prompt: str | Sequence[Message], *, documents: Iterable[Document] = (), **options: Unpack[Options]
    ) -> int:
        """Of a text alone, or of the whole prompt that `respond` would make. It does not wait for replies to end."""
        if isinstance(prompt, str):
            return len(self._scheduler.call(partial(self._responder.weights.tokenize, prompt, special=False)))
        messages, known = checked_messages(prompt), checked_documents(documents)
        render = partial(self._responder.render_any, messages, checked(options), None, known)
        return len(self._scheduler.call(render).tokens)

    def sfi_status(self) -> SfiStats:
        """The `kernel` that replies will use, and the `reason` if SFI does not cover this model. The counts are 0."""
        return self._scheduler.call(self._responder.pool.slots.status)

    def close(self) -> None:
        """Cancels all replies, and frees the model."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await to_thread(self.close)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, n_ctx={self.n_ctx})"


def responder_of(model: Model) -> Responder:
    """For `Conversation` and the server. It is no attribute of `Model`, whose attributes are public."""
    return model._responder  # noqa: SLF001


def reader_of(model: Model) -> Reader:
    return model._reader  # noqa: SLF001


def _projector(name: str | os.PathLike[str], given: object) -> ProjectorFile | None:
    """One that was only found must not keep the model from reading text."""
    if isinstance(given, str | os.PathLike):
        return ProjectorFile.of(Path(os.path.expanduser(given)).absolute())  # noqa: PTH111
    if given is not None and given is not False:
        raise InputError(f"mmproj must be a path, False or None, not {given!r:.60}")
    try:
        return ProjectorFile.of(path.absolute()) if given is None and (path := projector_of(name)) else None
    except ModelError as error:
        _log.warning("the model cannot see pictures: %s", error)
        return None


def _usable(presets: Presets) -> Presets:
    """Ollama writes "no limit" and "random" as -1, which is our leaving the option out."""
    options: dict[str, object] = {}
    for name, value in presets.options.items():
        with suppress(InputError):
            options |= checked({name: value})
    return replace(presets, options=options)


def _check(requested: Requested, sfi: object) -> None:
    if not isinstance(sfi, SfiConfig | None):
        raise InputError(f"sfi must be an SfiConfig or None, not {sfi!r}")
    rope = requested.rope
    for name, value, check in (
        ("n_ctx", requested.n_ctx, partial(check_number, kind=int, low=2, high=_INT32)),
        ("n_gpu_layers", requested.n_gpu_layers, partial(check_number, kind=int, low=-_INT32, high=_INT32)),
        ("rope_scale", rope.scale, partial(check_number, kind=float, low=0.01, high=1024)),
        ("yarn_orig_ctx", rope.yarn_orig_ctx, partial(check_number, kind=int, low=0, high=_INT32)),
        ("type_k", requested.type_k, partial(check_choice, choices=tuple(KV_TYPES))),
        ("type_v", requested.type_v, partial(check_choice, choices=tuple(KV_TYPES))),
        ("rope_scaling", rope.scaling, partial(check_choice, choices=("none", "linear", "yarn"))),
    ):
        if value is not None:
            check(name, value)
