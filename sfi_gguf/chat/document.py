"""Documents, and the one way to them from files, folders, patterns and bytes."""

import logging
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from sfi_gguf.errors import InputError
from sfi_gguf.files import credentials, folders, layout, pictures, plain, read
from sfi_gguf.files.pictures import MARK, Picture
from sfi_gguf.files.reading import NoText

MAX_CHARACTERS = 32 << 20  # of all the files of a message
MAX_PICTURE_BYTES = 256 << 20  # of those files that have pictures
N_LARGEST = 5  # files that an error lists

_log = logging.getLogger("sfi_gguf")
_PICTURES = "image (a pattern such as *.png takes those)"
_SCANNED_PAGE = re.compile(rf"^--- Page \d+ ---\n{MARK.pattern}(?:\n\n|\Z)|{MARK.pattern}\n?", re.MULTILINE)
_SECRET = "a key or credentials, read only if you name it alone"


class Origin(NamedTuple):
    """A file on disk, as it was when it was read."""

    path: str  # absolute
    n_bytes: int
    modified: int  # in nanoseconds

    @classmethod
    def of(cls, name: str) -> "Origin | None":
        """None for what cannot be read twice, such as a pipe."""
        with suppress(OSError, ValueError):
            found, path = os.stat(name), os.path.abspath(name)  # noqa: PTH100, PTH116
            if (
                name != "-"
                and stat.S_ISREG(found.st_mode)
                and not path.startswith(("/dev/fd/", "/dev/stdin", "/proc/"))
            ):
                return cls(path, found.st_size, found.st_mtime_ns)
        return None


@dataclass(frozen=True)
class Document:
    """Text to attach to a message, and what to call it. `first_line` is where the text starts in its file.

    One that was read from a file has its `origin`. Attached again, it takes the place of that file's earlier text.
    The text has a mark in the place of each of its `pictures`.
    """

    name: str
    text: str
    first_line: int = field(default=1, kw_only=True, compare=False, repr=False)
    origin: Origin | None = field(default=None, kw_only=True, compare=False, repr=False)
    pictures: tuple[Picture, ...] = field(default=(), kw_only=True, compare=False, repr=False)

    @classmethod
    def of(cls, name: str, found: read.Extracted, origin: Origin | None = None) -> "Document":
        return cls(name, found.text, first_line=found.first_line, origin=origin, pictures=found.pictures)

    @property
    def is_picture(self) -> bool:
        return bool(MARK.fullmatch(self.text))

    @property
    def has_text(self) -> bool:
        """False for a picture, and where all pages are scans."""
        return not self.pictures or len(layout.PAGE.findall(self.text)) > len(self.pictures)

    def without_pictures(self) -> "Document":
        return replace(self, text=_SCANNED_PAGE.sub("", self.text).rstrip(), pictures=()) if self.pictures else self


File: TypeAlias = str | os.PathLike[str] | bytes | Document


@dataclass(frozen=True)
class Matches:
    """Paths that a shell may have made of a pattern. As with a pattern, keys and what has no text are skipped."""

    names: Sequence[str]


def read_files(
    files: File | Iterable[File | Matches], *, encoding: str | None = None, exclude: str | Iterable[str] = ()
) -> list[Document]:
    """The text of files, folders and patterns such as `docs/**/*.md`, each file once. Bytes are a file's.

    A file that is named has to have text or be a picture. Of a folder's or a pattern's, those without are skipped,
    with one warning, and so are private keys, credentials, and pictures that it does not name as `*.png` does.
    `encoding` is that of plain text, in place of a guess. `exclude` leaves files out of folders and patterns, as lines
    of a .gitignore do.

    Raises:
        InputError: A file cannot be read, or there is too much text.
    """
    if encoding is not None:
        plain.check_encoding(encoding)
    reader = _Reader(encoding, folders.Excluded(exclude))
    for file in files if isinstance(files, Iterable) and not isinstance(files, str | bytes) else [files]:
        reader.add(file)
    read.tell(reader.found)
    return reader.documents


def from_bytes(name: str, data: bytes) -> Document:
    """An uploaded file. `name` is only a label."""
    found = read.extract(data, name := read.label(name), sees=True)
    read.tell({name: found})
    return Document.of(name, found)


def checked_documents(documents: Iterable[Document]) -> list[Document]:
    if not isinstance(documents, Iterable):
        raise InputError(f"documents must be a list, not {documents!r:.60}")
    for each in (listed := list(documents)):
        if not (isinstance(each, Document) and isinstance(each.name, str) and isinstance(each.text, str)):
            raise InputError(f"{each!r:.60} is not a Document of two strings; `read_files` makes one from a path")
        if not isinstance(each.first_line, int):
            raise InputError(f"first_line must be an integer, not {each.first_line!r:.60}")
        if not isinstance(each.origin, Origin | None):
            raise InputError(f"origin is for `read_files` to give, not {each.origin!r:.60}")
        if not (isinstance(each.pictures, tuple) and all(isinstance(one, Picture) for one in each.pictures)):
            raise InputError(f"pictures are for `read_files` to give, not {each.pictures!r:.60}")
    return listed


def _secrets(names: Sequence[str]) -> str:
    return f"{read.first_few([*map(read.label, names)], 20)} ({_SECRET})" if names else ""


class _Reader:
    def __init__(self, encoding: str | None, excluded: folders.Excluded) -> None:
        self.documents: list[Document] = []
        self.found: dict[str, read.Extracted] = {}
        self._encoding, self._excluded = encoding, excluded
        self._seen: set[str] = set()
        self._n_characters = self._n_picture_bytes = 0

    def add(self, file: object, *, is_named: bool = True) -> None:
        if isinstance(file, Document):
            self.documents += checked_documents([file])
            return
        if isinstance(file, Matches):
            self._add_matches(file.names)
            return
        if isinstance(file, bytes):
            label = f"{'picture' if pictures.START.match(file) else 'file'} {len(self.documents) + 1}"
            self._take(label, read.extract(file, label, self._encoding, sees=True), None)
            self._check_size()
            return
        if not isinstance(file, str | os.PathLike):
            raise InputError(f"a file must be a path, bytes or a Document, not {file!r:.60}")
        if "\0" in (name := os.fspath(file)):
            raise InputError(f"there is a NUL character in {name!r:.60}; leave it out")
        name = name if os.path.lexists(name) else os.path.expanduser(name)  # noqa: PTH111  pathlib raises for ~nobody
        skipped: Counter[str] = Counter()
        if (found := folders.files_of(name, skipped, self._excluded)) is None:
            self._read(name, is_named=is_named)
        else:
            names_pictures = not os.path.isdir(name) and bool(os.path.basename(name).strip("*."))  # noqa: PTH112, PTH119
            self._read_all(read.label(name), found, skipped, takes_pictures=names_pictures)
        self._check_size()

    def _add_matches(self, names: Sequence[str]) -> None:
        skipped = {}
        for name in names:
            try:
                if len(names) > 1 and self._excluded.has(name, os.path.isdir(name)):  # noqa: PTH112
                    raise NoText(f"{read.label(name)} is excluded", "excluded")
                self.add(name, is_named=len(names) == 1)
            except NoText as error:
                skipped[name] = error
        if skipped.keys() == set(names):
            raise skipped[names[0]]
        secrets = [name for name, error in skipped.items() if error.kind == _SECRET]
        others = [f"{read.label(name)} ({error.kind})" for name, error in skipped.items() if error.kind != _SECRET]
        if skipped:
            _log.warning("skipped %s", ", ".join(filter(None, [_secrets(secrets), read.first_few(others)])))

    def _read_all(self, name: str, files: list[str], skipped: Counter[str], *, takes_pictures: bool) -> None:
        n_read, failures, secrets = 0, [], []
        for file in files:
            try:
                self._read(file, is_named=False, may_be_binary=True, takes_pictures=takes_pictures)
                n_read += 1
            except NoText as error:
                if error.kind == _SECRET:
                    secrets.append(file)
                else:
                    skipped[error.kind] += 1
            except InputError as error:
                failures.append(str(error))
            self._check_size()
        skipped["unreadable"] += len(failures)
        counts = [f"{n:,} {kind}" for kind, n in sorted(skipped.items()) if n]
        kinds = ", ".join(filter(None, [_secrets(secrets), *counts]))
        causes = f" ({'. '.join(failures[:3])})" if failures else ""
        if not n_read:
            message = f"there is no text in {name}: " + (f"{kinds}{causes}" if kinds else "it has no files")
            raise InputError(message) if failures else NoText(message, "no text")
        if kinds:
            _log.warning("%s: took %s file%s, and skipped %s%s", name, f"{n_read:,}", "s" * (n_read > 1), kinds, causes)

    def _read(self, name: str, *, is_named: bool, may_be_binary: bool = False, takes_pictures: bool = True) -> None:
        if (real := os.path.realpath(name)) in self._seen:
            return
        label = read.label(name)
        if not is_named and credentials.is_named_so(name):
            raise NoText(f"{label} is {_SECRET}", _SECRET)
        origin = Origin.of(name)  # first, so that a change meanwhile shows
        if pictures.START.match(data := read.read_bytes(name)) and not takes_pictures:
            raise NoText(f"{label} is a picture", _PICTURES)
        found = read.extract(data, label, self._encoding, may_be_binary=may_be_binary, sees=True)
        if not is_named and credentials.are_in(found.text):
            raise NoText(f"{label} holds {_SECRET}", _SECRET)
        self._seen.add(real)
        found = found._replace(pictures=tuple(replace(each, is_named=is_named) for each in found.pictures))
        self._take(label, found, origin)

    def _take(self, label: str, found: read.Extracted, origin: Origin | None) -> None:
        document, n_bytes = Document.of(label, found, origin), sum(len(each.data) for each in found.pictures[:1])
        if self._n_picture_bytes + n_bytes > MAX_PICTURE_BYTES:
            limit = f"the limit of {MAX_PICTURE_BYTES >> 20} MiB for files with pictures"
            if not document.has_text:
                raise NoText(f"{label} is past {limit}; give fewer or smaller ones", f"past {limit}")
            found.left_out.append(f"scanned pages, past {limit}")
            document, n_bytes = document.without_pictures(), 0
        self.documents.append(document)
        self._n_picture_bytes += n_bytes
        self.found[label] = found
        self._n_characters += len(found.text)

    def _check_size(self) -> None:
        if self._n_characters > MAX_CHARACTERS:
            largest = sorted(self.documents, key=lambda document: -len(document.text))[:N_LARGEST]
            raise InputError(
                f"the files have over {MAX_CHARACTERS:,} characters, more than can be attached; give fewer. "
                f"The largest so far: {', '.join(f'{each.name} ({len(each.text):,})' for each in largest)}"
            )
