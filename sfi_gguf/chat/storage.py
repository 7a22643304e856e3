"""The file of a saved conversation. docs/formats.md describes it."""

from __future__ import annotations

import base64
import datetime
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sfi_gguf.atomic import write_atomic
from sfi_gguf.chat.attachments import Attachments
from sfi_gguf.chat.document import Document, Origin
from sfi_gguf.chat.events import Coverage, Message
from sfi_gguf.chat.messages import checked_messages, plain
from sfi_gguf.chat.task import Picked
from sfi_gguf.errors import InputError, StateError
from sfi_gguf.files import pictures
from sfi_gguf.files.read import extract

FORMAT = "sfi-gguf-conversation"
FORMAT_VERSION = 2  # of a chat with pictures; any other has 1
MAX_BYTES = 512 << 20


class Saved(NamedTuple):
    messages: list[Message]
    model: str | None
    date: datetime.date | None = None  # that the chat template sees
    documents: Sequence[Document] = ()  # that are attached to the messages
    tools: Sequence[Any] = ()
    overflow: Literal["skim", "parts"] | None = None  # if the last reply did not see its files whole
    picked: Mapping[str, Picked] = {}
    coverage: Mapping[str, Coverage] = {}


def kv_path(path: str | os.PathLike[str]) -> Path:
    return Path(f"{expanded(path)}.kv").absolute()


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    messages = checked_messages(saved.messages)  # what is saved must open
    version = FORMAT_VERSION if any(pictures.MARK.search(plain(each)["content"]) for each in messages) else 1
    content: dict[str, Any] = {"format": FORMAT, "format_version": version, "model": saved.model}
    content |= {"date": saved.date.isoformat()} if saved.date else {}
    content |= {"tools": saved.tools} if saved.tools else {}
    content |= {"attachments": places} if (places := _places(saved)) else {}
    content |= {"overflow": saved.overflow} if saved.overflow else {}
    content |= {"skimmed": {key: each._asdict() for key, each in saved.picked.items()}} if saved.picked else {}
    content |= {"coverage": {key: asdict(each) for key, each in saved.coverage.items()}} if saved.coverage else {}
    content |= {"messages": saved.messages}
    content |= {"pictures": files} if (files := _picture_files(saved.documents)) else {}
    try:
        text = json.dumps(content, ensure_ascii=False, indent=1)
    except (TypeError, ValueError) as error:
        raise StateError(f"cannot save {path}: {error}; messages and tools may hold only what JSON can") from error
    if len(text) > MAX_BYTES:
        raise StateError(f"cannot save {path}: it would be over {MAX_BYTES >> 20} MiB; remove some of its pictures")
    write_text(path, text)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    try:
        # A lone surrogate, as from an undecodable file name, becomes its own JSON escape.
        write_atomic(expanded(path), text.encode(errors="backslashreplace"))
    except OSError as error:
        raise StateError(f"cannot save {path!s:.200}: {error.strerror}; an earlier file there is unchanged") from error


def read(path: str | os.PathLike[str], *, with_pictures: bool = False) -> Saved:
    try:
        with expanded(path).open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
            content = None if too_large else json.loads(file.read(MAX_BYTES))
    except OSError as error:
        raise StateError(f"cannot read {path!s:.200}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StateError(f"{path} is not a saved conversation, or is damaged ({error})") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise StateError(f"{path} is not a saved conversation; give a file that `save` wrote")
    if (version := content.get("format_version")) not in (1, FORMAT_VERSION):
        raise StateError(
            f"{path} has format {version!r:.20}, and this release reads up to {FORMAT_VERSION}; upgrade sfi-gguf"
        )
    try:
        checked_messages(content.get("messages"))
        loose = list(_pictures(content.get("pictures", []))) if with_pictures else []
    except InputError as error:
        raise StateError(f"{path} is damaged: {error}") from error
    messages, model, tools = content["messages"], content.get("model"), content.get("tools")
    documents = _with_pictures(_documents(content.get("attachments"), messages), loose)
    model, tools = model if isinstance(model, str) else None, tools if isinstance(tools, list) else ()
    overflow = content.get("overflow") if content.get("overflow") in ("skim", "parts") else None
    day = _date(content.get("date"))
    return Saved(messages, model, day, documents, tools, overflow, _picked(content), _coverage(content))


def expanded(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not isinstance(name := os.fspath(path), str):
        raise StateError(f"{path!r:.60} is not a path; give a file's name")
    try:
        if b"\0" in os.fsencode(name):
            raise ValueError(name)
    except ValueError:
        raise StateError(f"{name!r:.60} has a NUL or another character that no path may have; leave it out") from None
    user, *rest = Path(name).parts or [""]
    if not user.startswith("~") or not (rest or user == "~") or name.startswith("."):
        return Path(name)
    if not os.path.isdir(home := os.path.expanduser(user)):  # noqa: PTH111, PTH112  pathlib raises for an unknown user
        raise StateError(f"{user:.60} has no home folder; give the whole path")
    return Path(home, *rest)


def _places(saved: Saved) -> list[dict[str, Any]]:
    """Where each document lies in the messages, so that its text is in the file only once."""
    known = Attachments(saved.documents)
    return [
        {"name": each.name, "message": index, "start": start, "length": len(each.text), "first_line": each.first_line}
        | ({"origin": each.origin._asdict()} if each.origin else {})
        for index, message in enumerate(saved.messages)
        for each, start in known.split(message)[0]
    ]


def _documents(places: object, messages: list[Message]) -> Iterator[Document]:
    """Those that still fit. A program that edits the messages in the file need not know of them."""
    for place in places if isinstance(places, list) else ():
        with suppress(LookupError, TypeError):
            text = messages[place["message"]]["content"][place["start"] : place["start"] + place["length"]]
            if isinstance(text, str) and isinstance(place["name"], str) and isinstance(place["first_line"], int):
                yield Document(place["name"], text, first_line=place["first_line"], origin=_origin(place))


def _picture_files(documents: Sequence[Document]) -> list[dict[str, str]]:
    files = {picture.data: each.name for each in documents for picture in each.pictures}
    return [{"name": name, "data": base64.b64encode(data).decode()} for data, name in files.items()]


def _pictures(files: Any) -> Iterator[Document]:
    """One for each. They are hashed again, so that a chat from someone else cannot pass one off as another."""
    try:
        found = [(str(each["name"]), base64.b64decode(each["data"])) for each in files]
    except (LookupError, TypeError, ValueError):
        raise InputError("its pictures cannot be read") from None
    for name, data in found:
        yield from (Document(name, one.mark, pictures=(one,)) for one in extract(data, name, sees=True).pictures)


def _with_pictures(documents: Iterator[Document], loose: list[Document]) -> list[Document]:
    """Each with its own, and then the pictures that none of them has."""
    known = {each.pictures[0].digest: each.pictures[0] for each in loose}
    placed = [
        replace(each, pictures=tuple(filter(None, map(known.get, pictures.MARK.findall(each.text)))))
        for each in documents
    ]
    taken = {picture for each in placed for picture in each.pictures}
    return [*placed, *(each for each in loose if each.pictures[0] not in taken)]


def _origin(place: dict[str, Any]) -> Origin | None:
    """Only of a file with the name that is shown, so that a chat from someone else cannot have another one read."""
    with suppress(LookupError, TypeError, ValueError):
        origin = Origin(**place["origin"])
        if Path(origin.path).is_absolute() and Path(origin.path).name == Path(place["name"]).name:
            return origin
    return None


def _picked(content: dict[str, Any]) -> dict[str, Picked]:
    """Without them, the next skim only has more to read."""
    try:
        picked = {key: Picked(**each) for key, each in content["skimmed"].items()}
        return {key: each._replace(passages=[*map(int, each.passages)]) for key, each in picked.items()}
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        return {}


def _coverage(content: dict[str, Any]) -> dict[str, Coverage]:
    try:
        return {key: Coverage(e["way"], int(e["used"]), int(e["total"])) for key, e in content["coverage"].items()}
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        return {}


def _date(text: object) -> datetime.date | None:
    try:
        day = datetime.date.fromisoformat(str(text))
    except ValueError:
        return None
    return day if 1970 < day.year < 3000 else None  # as far as every platform's clock goes
