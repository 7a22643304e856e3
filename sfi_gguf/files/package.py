"""A ZIP file of XML parts, as Office files and books are."""

from __future__ import annotations

import io
import posixpath
from typing import Any, TypeAlias
from urllib.parse import unquote
from zipfile import ZipFile, ZipInfo

from lxml import etree

from sfi_gguf.errors import InputError

MAX_UNPACKED = 512 << 20
MAX_MARKUP = 64 << 20  # of XML and HTML, which take many times their size once parsed

Element: TypeAlias = Any  # lxml's, which has no types


def local(element: Element) -> str:
    """Names go without their namespaces, which differ between the versions of a format."""
    return str(element.tag.rpartition("}")[2])


def attributes(element: Element | None) -> dict[str, str]:
    return {} if element is None else {name.rpartition("}")[2]: value for name, value in element.items()}


def add(parent: Element, path: str, text: str | None = None, **values: str) -> Element:
    """Appends a line of descendants such as "p/r/t" in the parent's namespace, and returns the last."""
    for name in path.split("/"):
        parent = etree.SubElement(parent, parent.tag.removesuffix(local(parent)) + name)
    parent.text = text
    parent.attrib.update(values)
    return parent


class Package:
    """Parts that are parsed may be changed, and `packed` has those changes."""

    def __init__(self, data: bytes, name: str) -> None:
        self._zip = ZipFile(io.BytesIO(data))
        self._name = name
        self._parsed: dict[str, Element] = {}
        self.paths = {path.lower(): path for path in self._zip.namelist()}

    def __contains__(self, path: str) -> bool:
        return path.lower() in self.paths

    def check_size(self) -> None:
        members = self._zip.infolist()
        if sum(member.file_size for member in members) > MAX_UNPACKED:
            raise InputError(f"{self._name} unpacks to over {MAX_UNPACKED >> 20} MiB; give a part of it")
        if sum(member.file_size for member in members if self._is_markup(member)) > MAX_MARKUP:
            raise InputError(f"{self._name} unpacks to over {MAX_MARKUP >> 20} MiB of markup; give a part of it")

    def read(self, path: str) -> bytes:
        member = self._zip.getinfo(self.paths[path.lower()])
        with self._zip.open(member) as file:
            return file.read(member.file_size)  # which may be a lie

    def root(self, path: str) -> Element:
        if path.lower() not in self._parsed:
            parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True, huge_tree=True)
            self._parsed[path.lower()] = root = etree.fromstring(self.read(path), parser)
            etree.strip_tags(root, etree.Entity)
        return self._parsed[path.lower()]

    def links(self, path: str) -> Element:
        folder, name = posixpath.split(path)
        return self.root(listing) if (listing := posixpath.join(folder, "_rels", name + ".rels")) in self else ()

    def related(self, path: str, *kinds: str) -> dict[str, str]:
        """The parts of these kinds that a part refers to, by their ids."""
        links = [link for link in self.links(path) if link.get("Type", "").rpartition("/")[2] in kinds]
        found = {link.get("Id"): resolve(path, link.get("Target", "")) for link in links}
        return {key: target for key, target in found.items() if target in self}

    def packed(self) -> bytes:
        """Without pictures, which have no text and can be most of the file."""
        with ZipFile(out := io.BytesIO(), "w") as new:
            for key, path in self.paths.items():
                if key in self._parsed:
                    new.writestr(path, etree.tostring(self._parsed.pop(key), encoding="utf-8"))
                elif path == "mimetype" or self._is_markup(self._zip.getinfo(path)):
                    new.writestr(path, self.read(path))
        return out.getvalue()

    def _is_markup(self, member: ZipInfo) -> bool:
        with self._zip.open(member) as file:
            return file.read(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"<", b"")


def resolve(part: str, address: str) -> str:
    return posixpath.normpath(posixpath.join("/", posixpath.dirname(part), unquote(address))).lstrip("/")
