"""An EPUB. Its chapters go through the reader of web pages, which keeps more than anydoc's."""

from collections.abc import Iterator

from sfi_gguf.errors import InputError
from sfi_gguf.files.package import Package, resolve
from sfi_gguf.files.reading import Reading
from sfi_gguf.files.web import page, styles

_LOCKS = "META-INF/encryption.xml"  # in a book that anyone may read, it lists only fonts


def chapters(package: Package, reading: Reading) -> Iterator[str]:
    """In the order in which they are read."""
    package.check_size()
    path = package.root("META-INF/container.xml").find(".//{*}rootfile").attrib["full-path"]
    files = {item.get("id"): resolve(path, item.get("href", "")) for item in package.root(path).iter("{*}item")}
    locks = package.root(_LOCKS).iter("{*}CipherReference") if _LOCKS in package else ()
    locked = {resolve("", item.get("URI", "")) for item in locks}
    sheets = (package.read(file).decode(errors="replace") for file in package.paths if file.endswith(".css"))
    rules = styles.rules(reading.joined(sheets, "\n"))
    for member in dict.fromkeys(files[item.get("idref")] for item in package.root(path).iter("{*}itemref")):
        if member in locked:
            raise InputError(f"{reading.name} is locked with DRM; give a copy without it")
        yield page.markdown(package.read(member), reading, rules)
