"""Pictures: what stands for one in a text, and its pixels as a viewer shows them."""

from __future__ import annotations

import base64
import binascii
import hashlib
import io
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sfi_gguf.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 150_000_000
MAX_SHOWN = 1 << 24  # pixels; no model takes more
MAX_RATIO = 200  # of its sides
MAX_PAGES = 1000  # of a TIFF file
MARK = re.compile("\ufdd4([0-9a-f]{32})")  # a noncharacter and a digest
START = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|II[*+]\0|MM\0[*+]|BM.{12}[\x0c(48@l|]\0\0\0", re.S
)

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)
_N_REMEMBERED = 4096
_sizes: dict[str, tuple[int, int]] = {}  # of those that were found sound, since clients send them with each request


@dataclass(frozen=True)
class Picture:
    """A picture file, or one `page` of a PDF or a TIFF file. Unless it `is_named`, it came with a pattern."""

    digest: str
    size: tuple[int, int]  # as it is shown to a model
    data: bytes = field(compare=False, repr=False)
    page: int | None = None
    is_named: bool = field(default=True, compare=False)

    @property
    def mark(self) -> str:
        return mark_of(self.digest)

    def pixels(self) -> bytes:
        """RGB, line by line."""
        from PIL import Image, ImageOps

        if not START.match(self.data):
            from sfi_gguf.files import pdf

            return pdf.render(self.data, self.page or 1).convert("RGB").resize(self.size).tobytes()
        with _opened(self.data, "a picture") as image:
            image.seek((self.page or 1) - 1)
            if image.width * image.height > MAX_SHOWN:
                image.draft(None, (min(self.size),) * 2)
            image.load()
            with suppress(Exception):  # a viewer passes over bad EXIF
                ImageOps.exif_transpose(image, in_place=True)
            return _opaque(image).resize(self.size, Image.Resampling.LANCZOS).tobytes()


def mark_of(digest: str) -> str:
    return f"\ufdd4{digest}"


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def page_digest(of_file: str, page: int) -> str:
    return digest_of(f"page {page} of {of_file}".encode())


def read(data: bytes, name: str) -> list[Picture]:
    """One, or each page of a TIFF file that has several. Of an animation, the first frame."""
    if not START.match(data):
        raise InputError(f"{name} is no PNG, JPEG, WebP, GIF, BMP or TIFF file; save it as one of those")
    if size := _sizes.get(digest := digest_of(data)):
        return [Picture(digest, size, data)]
    with _opened(data, name) as image:
        if (n_pages := getattr(image, "n_frames", 1) if image.format == "TIFF" else 1) > MAX_PAGES:
            raise InputError(f"{name} has {n_pages:,} pages, and the limit is {MAX_PAGES:,}; give a part")
        sizes = [_checked_size(image, frame, name) for frame in range(n_pages)]
    if n_pages > 1:
        return [Picture(page_digest(digest, page), size, data, page) for page, size in enumerate(sizes, 1)]
    if len(_sizes) >= _N_REMEMBERED:
        _sizes.clear()
    _sizes[digest] = sizes[0]
    return [Picture(digest, sizes[0], data)]


def decoded(text: object) -> bytes | None:
    """From base64, or a data: URL."""
    if not isinstance(text, str) or re.match(r"(?!data:)\w+:", text):
        return None
    try:
        return base64.b64decode("".join(text.rpartition(",")[2].split()), validate=True)
    except (binascii.Error, ValueError):
        return None


def joined(parts: Iterable[str]) -> str:
    """Texts on lines of their own. As in llama.cpp, nothing comes between a picture and its neighbours."""
    pieces: list[str] = []
    for part in parts:
        is_apart = pieces and not (MARK.fullmatch(part) or MARK.fullmatch(pieces[-1]))
        pieces += ["\n", part] if is_apart else [part]
    return "".join(pieces)


def _checked_size(image: Image, frame: int, name: str) -> tuple[int, int]:
    """Only decoding finds a file that is cut short. A JPEG file is decoded small for that."""
    image.seek(frame)
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise _too_large(name)
    if max(width, height) > MAX_RATIO * min(width, height):
        raise InputError(f"{name} is {width:,} x {height:,} pixels, over {MAX_RATIO} times as long as wide; crop it")
    image.draft(None, (1, 1))
    image.load()
    if image.format == "TIFF":  # loading has turned it
        width, height = image.size
    with suppress(Exception):
        if image.getexif().get(_ORIENTATION) in _ON_ITS_SIDE:
            width, height = height, width
    scale = min(math.sqrt(MAX_SHOWN / (width * height)), 1)
    return int(width * scale), int(height * scale)


def _opaque(image: Image) -> Image:
    """In 8 bits of RGB. What is transparent is white, unless all else is light too."""
    import numpy as np
    from PIL import Image

    if image.mode[0] in "IF":  # only 16 bits have a usual white
        white = 65535 if ";16" in image.mode else np.asarray(image).max() or 1
        image = image.convert("F").point(lambda value: value * (255 / float(white)))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    on_white, on_black = (Image.alpha_composite(Image.new("RGBA", image.size, c), image) for c in ("white", "black"))
    is_light = not any(on_white.convert("L").histogram()[:192])
    return (on_black if is_light else on_white).convert("RGB")


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image]:
    """A damaged file can raise nearly anything in a decoder."""
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
                yield image
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except Exception as error:
        cause = "" if isinstance(error, UnidentifiedImageError) else f" ({error!s:.80})"
        raise InputError(f"{name} is a damaged picture{cause}; get another copy") from error


def _too_large(name: str) -> InputError:
    return InputError(f"{name} has over {MAX_PIXELS // 1_000_000} million pixels; make it smaller")
