"""A model that the server can load, and what is known of it before that."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sfi_gguf.chat.model import Model
from sfi_gguf.chat.options import Options
from sfi_gguf.engine.memory import least_bytes
from sfi_gguf.errors import ModelError
from sfi_gguf.models import Header, check_model
from sfi_gguf.models.ollama_only import naming_another_copy
from sfi_gguf.runtime.weights import Weights
from sfi_gguf.server.errors import ApiError
from sfi_gguf.server.settings import Settings


@dataclass(frozen=True, eq=False)
class Offer:
    """`is_plain`: its name adds nothing to its file, as a preset's or a Modelfile's system message would."""

    name: str
    path: Path
    open: Callable[[], Model]
    close: Callable[[Model], object] = Model.close
    is_plain: bool = True
    n_ctx: int | None = None  # if it is given one
    defaults: Options | None = None  # for replies, in place of the server's
    can_see: bool = False

    @classmethod
    def of(cls, model: Model) -> Offer:
        """One that is loaded, and stays its caller's to close."""
        return cls(name_of(model.name, model.path), model.path, lambda: model, lambda _: None, can_see=model.can_see)

    @property
    def is_sound(self) -> bool:
        with suppress(ApiError):
            return bool(self.header())
        return False

    @property
    def embeds(self) -> bool:
        return self.is_sound and self.header().embeds

    def header(self) -> Header:
        try:
            return _header(self.path, *self._stamp())
        except ModelError as error:
            raise ApiError(500, "model_error", f"{self.name} cannot be loaded: {error}", cause=str(error)) from None

    def least_bytes(self) -> int:
        """Raises ModelError where llama.cpp would not load it."""
        return _least_bytes(self.path, *self._stamp())

    def _stamp(self) -> tuple[int, ...]:
        with suppress(OSError):
            return (stat := self.path.stat()).st_mtime_ns, stat.st_size
        return ()

    def settings(self, servers: Settings) -> Settings:
        return servers if self.defaults is None else replace(servers, defaults=self.defaults)

    def is_same_as(self, other: Offer) -> bool:
        return key_of(self.name) == key_of(other.name) or (self.is_plain and other.is_plain and self.path == other.path)


def key_of(name: str) -> str:
    return name.lower().removesuffix(":latest")


def name_of(name: str, path: Path) -> str:
    """Clients are not told where a file is."""
    return path.stem if Path(name).is_absolute() else name


@functools.lru_cache(256)
def _header(path: Path, *_: int) -> Header:
    return replace(check_model(path), tokens=())


@functools.lru_cache(256)
def _least_bytes(path: Path, *stamp: int) -> int:
    with naming_another_copy(path, header := _header(path, *stamp)):
        Weights(path, no_alloc=True).close()
    return least_bytes(header)
