"""How a model sees the pictures that its messages have marks for, and what happens where it cannot."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message
from sfi_gguf.chat.messages import pictures_in, plain
from sfi_gguf.engine import tiles
from sfi_gguf.engine.kv_file import fingerprint
from sfi_gguf.engine.runner import Cancel
from sfi_gguf.engine.slots import Slots
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.files import layout, read
from sfi_gguf.files.pictures import MARK, Picture
from sfi_gguf.models import local_models
from sfi_gguf.models.locate import projector_of
from sfi_gguf.models.projectors import ProjectorFile
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights

if TYPE_CHECKING:
    from sfi_gguf.runtime.projector import Chunk, Projector

UNSEEN = "(An image, which you cannot see.)"

_log = logging.getLogger("sfi_gguf")


class Shown:
    """A picture in one prompt. Its pixels are decoded only if one of its `tiles` is read, which adds to `seconds`."""

    def __init__(self, picture: Picture, projector: Projector, outline: list[Chunk], key: str) -> None:
        self.picture, self.seconds = picture, 0.0
        self._projector = projector
        self._chunks: list[Chunk] = []
        self.tokens, self.tiles = tiles.tokens_of(outline, f"{key} {picture.digest}", self._encode)

    def _encode(self, index: int, cancel: Cancel) -> npt.NDArray[np.float32] | None:
        began = time.perf_counter()
        chunks = self._chunks or self._projector.cut(self.picture.size, self.picture.pixels())
        embeddings = self._projector.encode(chunks[index], cancel)
        self._chunks = chunks if embeddings is not None and any(each.n_rows for each in chunks[index + 1 :]) else []
        self.seconds += time.perf_counter() - began
        return embeddings


def places(tokens: list[int], pictures: Iterable[Shown]) -> Iterator[tuple[Shown, range]]:
    """Where each is in a prompt, with the tokens round its tiles."""
    for shown in pictures:
        offset = next(at for at, token in enumerate(shown.tokens) if token < 0)
        first, at = shown.tokens[offset:][:4], -1
        with suppress(ValueError):
            while True:
                if tokens[(at := tokens.index(first[0], at + 1)) : at + len(first)] == first:
                    yield shown, range(max(at - offset, 0), min(at - offset + len(shown.tokens), len(tokens)))


def with_parts(documents: Sequence[Document], messages: Sequence[Message]) -> list[Document]:
    """For a view of the messages, which has only the marks of their image parts."""
    return [*documents, *(Document("image", each.mark, pictures=(each,)) for each in pictures_in(messages))]


class Sight:
    """`show` and `close` are for the scheduler's thread. The projector is loaded at the first picture."""

    def __init__(self, name: str, file: ProjectorFile | None, weights: Weights, slots: Slots) -> None:
        self.file = file
        self._name = name
        self._weights = weights
        self._slots = slots
        self._projector: Projector | None = None

    @property
    def n_bytes(self) -> int:
        """That it has taken so far."""
        return self.file.n_bytes if self.file and self._projector else 0

    def readable(self, documents: Sequence[Document]) -> list[Document]:
        """Without scanned pages, and the pictures of a pattern, if the model cannot see."""
        if self.file or not any(each.pictures for each in documents):
            return list(documents)
        kept = [each.without_pictures() for each in documents if each.has_text]
        lost = [each for each in documents if not each.has_text]
        for each in (each for each in lost if each.pictures[0].is_named or not kept):
            is_scan = each.pictures[0].page is not None
            raise self.refusal(f"{each.name} is a scan" if is_scan else f"{each.name} is a picture", is_scan=is_scan)
        if lost:
            _log.warning("skipped %s, since the model cannot see", read.first_few([each.name for each in lost]))
        for each in (each for each in documents if each.pictures and each.has_text):
            pages = layout.pages([picture.page or 1 for picture in each.pictures])
            _log.warning("%s has a picture and no text on %s; if that is a scan, run OCR on it", each.name, pages)
        return kept

    def refusal(self, what: str, *, is_scan: bool = False) -> InputError:
        able = next((each.name for each in local_models() if _can_see(each.name)), None)
        way_out = f"use one that can, such as {able}" if able else "use one that can, or give its projector as --mmproj"
        way_out += ", or run OCR on it first, as ocrmypdf does" * is_scan
        return InputError(f"{what}, and {self._name} cannot see; {way_out}")

    def show(self, messages: list[Message], documents: Iterable[Document]) -> tuple[list[Message], dict[str, Shown]]:
        """The messages for a template, and their pictures by digest.

        A model that cannot see refuses only a new picture. An older one becomes a note, so that the chat can go on.
        """
        texts = [plain(message)["content"] for message in messages]
        if not (digests := dict.fromkeys(digest for text in texts for digest in MARK.findall(text))):
            return messages, {}
        if not self.file:
            if messages[-1]["role"] == "user" and MARK.search(texts[-1]):
                raise self.refusal("the message has a picture")
            return [each | {"content": MARK.sub(UNSEEN, text)} for each, text in zip(messages, texts, strict=True)], {}
        known = {picture.digest: picture for each in documents for picture in each.pictures}
        known |= {picture.digest: picture for picture in pictures_in(messages)}
        if not known.keys() >= digests.keys():
            raise InputError("a message has the mark of a picture that is not there; give its file as `documents`")
        return messages, {digest: self._shown(known[digest], self.file) for digest in digests}

    def count_tokens(self, document: Document) -> int:
        """Of its pictures."""
        return sum(len(self._shown(each, self.file).tokens) for each in document.pictures) if self.file else 0

    def close(self) -> None:
        if self._projector:
            self._projector.close()

    def _shown(self, picture: Picture, file: ProjectorFile) -> Shown:
        if not self._projector:
            from sfi_gguf.runtime.projector import Projector

            config = self._slots.config
            on_gpu = config.on_gpu and max((gpu.free for gpu in backend.gpus()), default=0) > 2 * file.n_bytes
            self._slots.before_taking(file.n_bytes)
            self._projector = Projector(
                file.path, self._weights.model, n_threads=config.n_threads, on_gpu=on_gpu, most_rows=file.n_whole
            )
            self._key = fingerprint(file.path)
            self._outline: Callable[[tuple[int, int]], list[Chunk]] = functools.lru_cache(256)(self._projector.cut)
        return Shown(picture, self._projector, self._outline(picture.size), self._key)


def _can_see(name: str) -> bool:
    with suppress(ModelError):
        return projector_of(name) is not None
    return False
