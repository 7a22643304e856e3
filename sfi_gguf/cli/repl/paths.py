"""File names as they are typed, pasted or dragged into a chat, where no shell has read them first."""

# pathlib raises for an unknown ~user and for a name that is too long.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH117, PTH118, PTH207

import glob
import os
import re
import shlex
from urllib.parse import urlparse
from urllib.request import url2pathname

_MENTION = re.compile(r'(?<![^\s(])@(?:"(?P<quoted>[^"\n]+)"|(?P<bare>(?:\\ |\S)+))')
_WORD = re.compile(r"""'[^'\n]+'|"[^"\n]+"|(?:\\ |\S)+""")
_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_PUNCTUATION = ".,;:!?)'\"。，？"
_LONGEST_DROP = 8192  # characters


def one(text: str) -> str:
    words = _words(text)
    return words[0] if len(words) == 1 else text


def several(text: str) -> list[str]:
    """Names with spaces between them. None is standard input, which is the keyboard."""
    return [os.path.join(os.curdir, word) if word == "-" else word for word in _words(text)]


def mentioned(text: str) -> tuple[str, list[str], list[str]]:
    """The message without the @ before each path, those paths, and the mentions that only look like one."""
    found, missing = [], []

    def plain_name(mention: re.Match[str]) -> str:
        name: str = mention["quoted"] or mention["bare"].replace("\\ ", " ")
        for each in (name, name.rstrip(_PUNCTUATION)):
            path = os.path.expanduser(each)
            is_pattern = "*" in each and each == name.rstrip(_PUNCTUATION) and "\0" not in each
            if not each.strip("./\\*~"):  # Git's @~ is not the home folder
                continue
            if os.path.exists(path) or (is_pattern and any(glob.iglob(path, recursive=True))):
                found.extend(several(path) if path == "-" else [path])
                return name
        if re.search(r"[/\\]|\.\w{1,4}$", name.rstrip(_PUNCTUATION)):
            missing.append(mention[0])
        return mention[0]

    return _MENTION.sub(plain_name, text), found, missing


def dropped(text: str) -> list[str]:
    """The files, if `text` is nothing but their whole paths."""
    words = _words(text) if len(text) <= _LONGEST_DROP else []
    return words if all(os.path.isabs(word) and os.path.isfile(word) for word in words) else []


def dropped_into(text: str) -> tuple[str, list[str], list[str]]:
    """For a line with words beside whole paths: the message, the files to attach, and those that it only names.

    Files at its start were dragged in, and so were pictures anywhere. Any other may just be what it talks about.
    """
    start, taken, named = 0, list[str](), list[str]()
    for word in _WORD.finditer(text if len(text) <= _LONGEST_DROP and "\n" not in text else ""):
        for path in dropped(word[0]) or dropped(word[0].rstrip(_PUNCTUATION)):
            if is_first := not text[start : word.start()].strip():
                start = word.end()
            (taken if is_first or path.lower().endswith(_PICTURES) else named).append(path)
    return text[start:].lstrip() if start else text, taken, named


def _words(text: str) -> list[str]:
    if os.path.exists(whole := _at_home(text)):
        return [whole]
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = "" if os.name == "nt" else "\\"
    try:
        return [url2pathname(urlparse(w).path) if w.startswith("file:///") else _at_home(w) for w in lexer]
    except ValueError:  # an apostrophe
        return [whole]


def _at_home(name: str) -> str:
    """As it is for a user such as nobody, whose home folder /save must not make."""
    user = re.split(r"[/\\]", name)[0]
    return os.path.expanduser(name) if "\0" not in user and os.path.isdir(os.path.expanduser(user)) else name
