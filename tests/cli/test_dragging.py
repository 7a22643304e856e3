"""Files that a terminal types into a message, as each kind of terminal quotes them."""

import os

import pytest

from sfi_gguf.cli.repl.paths import dropped_into

QUOTINGS = [lambda path: f"'{path}'", lambda path: f'"{path}"', lambda path: path.as_uri()]
QUOTINGS += [lambda path: str(path).replace(" ", "\\ ")] * (os.name != "nt")


@pytest.mark.parametrize("quoted", QUOTINGS)
def test_files_before_the_words_and_pictures_anywhere_are_attached(tmp_path, quoted):
    (shot := tmp_path / "a shot.PNG").touch()
    (notes := tmp_path / "my notes.txt").touch()
    both = f"{quoted(notes)} {quoted(shot)} What's this?"
    assert dropped_into(both) == ("What's this?", [str(notes), str(shot)], [])
    inside = f"What's in {quoted(shot)}, and isn't {quoted(notes)} wrong?"
    assert dropped_into(inside) == (inside, [str(shot)], [str(notes)])


def test_other_text_is_left_alone(tmp_path):
    (shot := tmp_path / "a.png").touch()
    for text in (
        f"{shot}\npasted",
        f"{tmp_path} is full",
        f"{shot}.old is gone",
        "  'tis a.png / \0 ''",
        f"@{shot} Hi",
    ):
        assert dropped_into(text) == (text, [], [])
