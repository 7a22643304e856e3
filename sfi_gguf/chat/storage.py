"""The file of a saved conversation. docs/formats.md describes it."""

from __future__ import annotations

import datetime
import json
import os
from pathlib import Path
from typing import NamedTuple

from sfi_gguf.atomic import write_atomic
from sfi_gguf.chat.events import Message
from sfi_gguf.chat.messages import checked_messages
from sfi_gguf.errors import InputError, StateError

FORMAT = "sfi-gguf-conversation"
FORMAT_VERSION = 1
MAX_BYTES = 512 << 20


class Saved(NamedTuple):
    messages: list[Message]
    model: str | None
    date: datetime.date | None = None  # that the chat template sees


def kv_path(path: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(path)}.kv").expanduser().absolute()


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    checked_messages(saved.messages)  # what is saved must open
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, "model": saved.model}
    content |= {"date": saved.date.isoformat()} if saved.date else {}
    content |= {"messages": saved.messages}
    try:
        # A lone surrogate, as from an undecodable file name, becomes its own JSON escape.
        write_atomic(
            Path(path).expanduser(), json.dumps(content, ensure_ascii=False, indent=1).encode(errors="backslashreplace")
        )
    except OSError as error:
        raise StateError(f"cannot save {path}: {error.strerror}; an earlier file there is unchanged") from error
    except (TypeError, ValueError) as error:
        raise StateError(f"cannot save {path}: {error}; messages may hold only what JSON can") from error


def read(path: str | os.PathLike[str]) -> Saved:
    try:
        with Path(path).expanduser().open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
            content = None if too_large else json.loads(file.read(MAX_BYTES))
    except OSError as error:
        raise StateError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StateError(f"{path} is not a saved conversation, or is damaged ({error})") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise StateError(f"{path} is not a saved conversation; give a file that `save` wrote")
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise StateError(
            f"{path} has format {version!r:.20}, and this release reads {FORMAT_VERSION}; upgrade sfi-gguf"
        )
    try:
        checked_messages(content.get("messages"))
    except InputError as error:
        raise StateError(f"{path} is damaged: {error}") from error
    model = content.get("model")
    return Saved(content["messages"], model if isinstance(model, str) else None, _date(content.get("date")))


def _date(text: object) -> datetime.date | None:
    try:
        day = datetime.date.fromisoformat(str(text))
    except ValueError:
        return None
    return day if 1970 < day.year < 3000 else None  # as far as every platform's clock goes
