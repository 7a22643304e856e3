"""Folders and patterns."""

import os
from pathlib import Path

import pytest

from sfi_gguf import InputError, read_files
from sfi_gguf.chat import document
from sfi_gguf.chat.inputs import folders

PNG = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names, **contents):
    for name, content in ({name: name.encode() for name in names} | contents).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def names(*files, **options):
    return [Path(each.name).as_posix() for each in read_files(files, **options)]


@pytest.mark.skipif(os.name == "nt", reason="needs links and a named pipe")
def test_a_folder_skips_what_is_not_its_text_in_one_line(caplog):
    make("secret", "p/b.py", "p/a/z.md", "p/.env", "p/out/x", **{"p/.gitignore": b"out/", "p/e": b"\n", "p/i": PNG})
    make(**{"p/bad.pdf": b"%PDF-1.7"})
    Path("p/key").symlink_to("../secret")
    Path("p/a/up").symlink_to("../..")
    os.mkfifo("p/pipe")
    assert names("p") == ["p/a/z.md", "p/b.py"]
    (line,) = (record.message for record in caplog.records if record.name == "sfi_gguf")
    assert line.startswith(
        "p: took 2 files, and skipped 2 binary, 1 empty, 2 hidden, 1 in .gitignore, 2 linked, 1 unreadable (p/bad.pdf"
    )
    assert names("p", encoding="cp1250") == ["p/a/z.md", "p/b.py"]


def test_every_gitignore_of_the_repository_counts():
    make("r/src/a.py", "r/src/a.log", "r/src/keep.log", "r/src/top", "r/src/sub/top", "r/src/mine", "r/build/x.c")
    rules = {".gitignore": b"*.py", "r/.gitignore": b"\xef\xbb\xbf*.log\r\nbuild/\r\n!\r\n[z-a]\r\n"}
    make(**rules, **{"r/src/.gitignore": b"!keep.log\n/top", "r/.git/info/exclude": b"mine"})
    assert names("r") == names("r/src/") == ["r/src/a.py", "r/src/keep.log", "r/src/sub/top"]
    assert names("r/build") == ["r/build/x.c"]  # it was asked for


def test_patterns_and_repeats():
    make("n/b.md", "n/a.md", "n/c.txt", "n/deep/d.md", "[x].md", "-")
    assert names("n/*.md") == ["n/a.md", "n/b.md"]
    assert names("n/b.md", "n/**/*.md", Path("n/a.md").absolute()) == ["n/b.md", "n/a.md", "n/deep/d.md"]
    assert names("n/*") == names("n")
    assert names("[x].md") == ["[x].md"]
    assert len(names(".")) == 6  # and none is standard input


def test_nothing_to_read():
    make(**{"p/i.png": PNG})
    with pytest.raises(InputError, match="no text in p: 1 binary"):
        names("p")
    with pytest.raises(InputError, match=r"no text in \*.md: it has no files"):
        names("*.md")


def test_limits(monkeypatch):
    make("p/a", "p/b/c/d", **{"p/big": b"x" * 99})
    for module, limit, cause in [
        (folders, "MAX_FILES", "over 1 files"),
        (folders, "MAX_DEPTH", "over 1 folders deep"),
        (document, "MAX_CHARACTERS", r"largest so far: p.a \(3\)"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(InputError, match=cause):
            patch.setattr(module, limit, 1)
            names("p")
