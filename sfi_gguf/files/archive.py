"""The formats that are ZIP files: which one a file is, and how large it may be once unpacked."""

import io
from collections.abc import Iterator
from zipfile import ZipFile, ZipInfo

from sfi_gguf.errors import InputError
from sfi_gguf.files import office, web
from sfi_gguf.files.errors import NoText

MAX_UNPACKED = 512 << 20
MAX_MARKUP = 64 << 20  # of XML and HTML, which take many times their size once parsed

_BY_FOLDER = {"word": office.docx, "xl": office.xlsx, "ppt": office.pptx}
_ODT = b"application/vnd.oasis.opendocument.text"


def is_archive(data: bytes) -> bool:
    return data.startswith(b"PK\x03\x04")


def extract(data: bytes, name: str) -> tuple[Iterator[str], str]:
    """The parts of its text, and what goes between them."""
    archive = ZipFile(io.BytesIO(data))
    members = set(archive.namelist())
    folders = {member.partition("/")[0] for member in members} if "[Content_Types].xml" in members else set()
    reader = next((reader for folder, reader in _BY_FOLDER.items() if folder in folders), None)
    if "mimetype" in members:
        with archive.open("mimetype") as file:
            reader = office.odt if file.read(len(_ODT)) == _ODT else reader
    if not reader and "META-INF/container.xml" not in members:
        raise NoText(f"{name} is a ZIP file, but no DOCX, XLSX, PPTX, ODT or EPUB; unpack it, or save it as one")
    _check_size(archive, name)
    if not reader:
        return web.epub(archive, name), "\n\n"
    return reader(io.BytesIO(data), name), "\n" if reader is office.xlsx else "\n\n"


def _check_size(archive: ZipFile, name: str) -> None:
    def is_markup(member: ZipInfo) -> bool:
        with archive.open(member) as file:
            return file.read(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"<", b"")

    members = archive.infolist()
    if sum(member.file_size for member in members) > MAX_UNPACKED:
        raise InputError(f"{name} unpacks to over {MAX_UNPACKED >> 20} MiB; give a part of it")
    if sum(member.file_size for member in members if is_markup(member)) > MAX_MARKUP:
        raise InputError(f"{name} unpacks to over {MAX_MARKUP >> 20} MiB of markup; give a part of it")
