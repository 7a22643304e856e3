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

    @classmethod
    def of(cls, model: Model) -> Offer:
        """One that is loaded, and stays its caller's to close."""
        return cls(name_of(model.name, model.path), model.path, lambda: model, lambda _: None)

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
            stat = self.path.stat()
            return _header(self.path, stat.st_mtime_ns, stat.st_size)
        except (ModelError, OSError) as error:
            raise ApiError(500, "model_error", f"{self.name} cannot be loaded: {error}", cause=str(error)) from None

    def least_bytes(self) -> int:
        return least_bytes(self.header())

    def settings(self, servers: Settings) -> Settings:
        return servers if self.defaults is None else replace(servers, defaults=self.defaults)

    def answers_to(self, name: str) -> bool:
        """A tag may be left out, or be Ollama's `latest`."""
        return name.lower().removesuffix(":latest") in (own := self.name.lower(), own.partition(":")[0])

    def is_same_as(self, other: Offer) -> bool:
        return self.name == other.name or (self.is_plain and other.is_plain and self.path == other.path)


def name_of(name: str, path: Path) -> str:
    """Clients are not told where a file is."""
    return path.stem if Path(name).is_absolute() else name


@functools.lru_cache(256)
def _header(path: Path, *_: int) -> Header:
    return replace(check_model(path), tokens=())
