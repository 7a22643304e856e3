"""Pictures as people have them give the pixels that a viewer shows."""

import logging
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from sample_files import make_pdf, picture
from tiny_projectors import png, saved

from sfi_gguf import InputError, read_files
from sfi_gguf.files import pictures
from sfi_gguf.files.read import read_document

RED, BLUE = (200, 30, 30), (20, 20, 180)


def flag():
    """Red in its upper left quarter."""
    image = Image.new("RGB", (64, 32), BLUE)
    image.paste(RED, (0, 0, 32, 16))
    return image


def shown(data):
    (found,) = read_files(data)[0].pictures
    return np.frombuffer(found.pixels(), np.uint8).reshape(found.size[1], found.size[0], 3).astype(int)


def turned(kind, orientation=6):
    (exif := Image.Exif())[0x0112] = orientation
    undone = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}
    return saved(flag().transpose(undone[orientation]), kind, exif=exif, **{"lossless": True} if kind == "WEBP" else {})


@pytest.mark.parametrize(
    "make",
    [
        *(lambda kind=kind: saved(flag(), kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")),
        *(lambda kind=kind: saved(flag().convert("CMYK"), kind) for kind in ("JPEG", "TIFF")),
        *(lambda kind=kind, o=o: turned(kind, o) for kind in ("JPEG", "PNG", "WEBP", "TIFF") for o in (3, 6, 8)),
        lambda: saved(flag(), "GIF", save_all=True, append_images=[Image.new("RGB", (64, 32))]),
        lambda: saved(flag(), "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]),
        lambda: saved(flag().convert("RGBA")),
    ],
)
def test_each_format_and_orientation_looks_the_same(make):
    assert np.abs(shown(make()) - np.array(flag())).mean() < 6


@pytest.mark.parametrize(("kind", "order"), [("PNG", "<"), ("TIFF", "<"), ("TIFF", ">")])
def test_sixteen_bits_keep_their_greys(kind, order):
    greys = np.tile(np.arange(0, 256, 4), (8, 1))
    assert np.abs(shown(saved(Image.fromarray((greys * 257).astype(f"{order}u2")), kind))[..., 0] - greys).max() <= 1


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "TIFF")])
def test_ink_on_a_transparent_ground_can_be_read(ink, paper, mode, kind):
    image = Image.new("RGBA", (16, 16), (ink, ink, ink, 0))
    image.paste((ink, ink, ink, 255), (0, 0, 8, 8))
    pixels = shown(saved(image.convert(mode), kind))
    assert (pixels[0, 0, 0], pixels[15, 15, 0]) == (ink, paper)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_huge_picture_is_scaled_down(monkeypatch, kind):
    monkeypatch.setattr(pictures, "MAX_SHOWN", 512)
    pixels = shown(saved(flag().resize((256, 128)), kind))
    assert pixels.shape == (16, 32, 3) and np.abs(pixels[2, 2] - RED).max() < 8


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_damaged_picture_is_refused_when_it_is_attached(tmp_path, kind):
    data = saved(Image.effect_noise((200, 200), 60), kind)
    (tmp_path / "a.img").write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError, match=r"a\.img is a damaged picture.*another copy"):
        read_files(tmp_path / "a.img")


@pytest.mark.parametrize(
    ("size", "cause"), [((13000, 13000), "150 million pixels"), ((90000, 90000), "150 million"), ((1, 900), "crop it")]
)
def test_a_picture_past_the_limits_is_not_decoded(monkeypatch, size, cause):
    head = b"IHDR" + struct.pack(">II", *size) + (data := png())[24:29]
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(InputError, match=cause):
        read_files(data[:12] + head + struct.pack(">I", zlib.crc32(head)) + data[33:])


@pytest.mark.parametrize("text", ["BMW sales rose in the spring of that year.", "II* a note"])
def test_text_that_starts_like_a_picture_is_text(text):
    assert read_files(text.encode())[0].text == text


def test_a_folder_gives_its_pictures_only_to_a_pattern_that_names_them(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("Words")
    (tmp_path / "b.png").write_bytes(png())
    for whole in (tmp_path, tmp_path / "*", tmp_path / "**/*.*"):
        with caplog.at_level(logging.WARNING):
            assert [each.text for each in read_files(whole)] == ["Words"]
    assert "1 image (a pattern such as *.png takes those)" in caplog.text
    assert [each.is_picture for each in read_files(tmp_path / "*.png")] == [True]


def test_scanned_pages_stand_among_the_pages_of_text(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(make_pdf("First words", picture(), "Last words"))
    (document,) = read_files(path)
    (page,) = document.pictures
    assert document.text == f"--- Page 1 ---\nFirst words\n\n--- Page 2 ---\n{page.mark}\n\n--- Page 3 ---\nLast words"
    assert (page.page, page.size, len(page.pixels())) == (2, (1131, 1600), 1131 * 1600 * 3)
    assert document.without_pictures().text == read_document(path)


def test_each_page_of_a_tiff_file_is_a_picture():
    (document,) = read_files(saved(flag(), "TIFF", save_all=True, append_images=[Image.new("RGB", (8, 4), BLUE)]))
    assert [(each.page, each.size) for each in document.pictures] == [(1, (64, 32)), (2, (8, 4))]
    assert document.pictures[1].pixels() == bytes(BLUE) * 32 and not document.has_text


def test_a_text_file_cannot_hold_a_pictures_mark():
    assert read_files(f"a{read_files(png())[0].text}b".encode())[0].text == "ab"


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG"])
def test_bad_exif_is_passed_over(kind):
    assert np.abs(shown(saved(flag(), kind, exif=b"Exif\0\0nonsense")) - np.array(flag())).mean() < 6


@pytest.mark.parametrize("greys", [np.int32([[0, 255]]), np.int32([[0, 1 << 30]]), np.float32([[0, 1]])])
def test_32_bits_are_scaled_to_their_lightest(greys):
    assert shown(saved(Image.fromarray(greys), "TIFF"))[0, :, 0].tolist() == pytest.approx([0, 255], abs=1)


def test_past_the_limit_a_pdf_still_gives_its_text(monkeypatch, caplog):
    monkeypatch.setattr("sfi_gguf.chat.document.MAX_PICTURE_BYTES", 100)
    assert read_files(make_pdf(picture(), "Words"))[0].text == "--- Page 2 ---\nWords"
    assert "scanned pages, past the limit" in caplog.text
    with pytest.raises(InputError, match="past the limit"):
        read_files(png())
