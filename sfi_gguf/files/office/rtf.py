"""What anydoc misses in an RTF file."""

import re

from sfi_gguf.errors import InputError
from sfi_gguf.files import looks
from sfi_gguf.files.reading import Reading

MAX_COMMANDS = 16_000_000
MAX_DEPTH = 256
FIELD = "\ufdd4\ufdd5"  # noncharacters, which stand round a field's instruction

_UNICODE = r"\\u(-?\d+) ?(?:\\'..|[^\\{}])?"
_TOKEN = re.compile(
    r"(?P<text>(?:[^\\{}]+|\\'..|\\u-?\d+ ?|\\[\\{}~_-]"
    r"|\\(?:tab|e[mn]dash|[lr](?:dbl)?quote|bullet)(?![a-z]) ?){1,999})"
    r"|(?:\\\*\s*)?\\(?P<word>[a-zA-Z]+)(?P<number>-?\d{1,10})? ?|\\.|.",
    re.DOTALL,
)
_CHARACTER = re.compile(rf"{_UNICODE}|\\'([0-9a-fA-F]{{2}})|\\[a-z]+ ?|\\?([^\r\n])")
_NOT_TEXT = {"fonttbl", "stylesheet", "listtable", "pict", "objdata", "xe", "tc", "bkmkstart"}
_LEFT_OUT = {"annotation": "comments"} | {a + b: a + "s" for a in ("header", "footer") for b in ("", "l", "r", "f")}
_LISTS = ("listtext", "pntext", "ls", "pnlvlblt", "pnlvlbody", "pndec")
_SHIFTS = {"super": "^", "up": "^", "sub": "_", "dn": "_", "nosupersub": ""}


def mended(data: bytes, reading: Reading) -> bytes:
    if data.count(b"\\") + data.count(b"{") > MAX_COMMANDS:
        raise InputError(f"{reading.name} has over {MAX_COMMANDS:,} RTF commands; give a part of it")
    source, at = data.decode("latin-1"), 0
    out: list[str] = []
    stack: list[looks.Look] = [{}]
    fonts: dict[str, str] = {}
    # Without these, an instruction and the number that was saved with a list's item are plain text.
    dropped = {"fldinst", *(_LISTS if "\\listtext" in source or "\\pntext" in source else ())}
    while token := _TOKEN.match(source, at):
        piece, at, look = token[0], token.end(), stack[-1]
        if token["word"] == "bin":
            piece, at = "", at + max(int(token["number"] or 0), 0)
        elif token["word"]:
            stack[-1] = look | _change(token["word"], token["number"], fonts)
            piece = "{}" if token["word"] in dropped else piece
        elif piece == "{":
            stack.append(look)
            if len(stack) > MAX_DEPTH:
                raise RecursionError
        elif piece == "}" and len(stack) > 1:
            stack.pop()
        elif token["text"] and look.get("part") == "fonttbl":
            fonts.setdefault(look.get("number", ""), piece.strip().partition(";")[0])
        elif token["text"] and piece.strip("\r\n"):
            piece = _shown(piece, look, reading)
        out.append(piece)
    return "".join(out).encode("latin-1")


def _change(word: str, number: str | None, fonts: dict[str, str]) -> looks.Look:
    if word in ("v", "deleted"):
        return {"hidden": "" if number == "0" else looks.HIDDEN if word == "v" else looks.DELETED}
    if word in _SHIFTS:
        is_slight = word in ("up", "dn") and int(number or 6) < 5  # in half points
        return {"shift": "" if number == "0" or is_slight else _SHIFTS[word]}
    if word == "f":
        return {"font": fonts.get(number or "", ""), "number": number or ""}
    if word in ("plain", "footnote"):
        return {"hidden": "", "shift": "", "font": ""}
    return {"part": word} if word in _NOT_TEXT or word in _LEFT_OUT or word == "fldinst" else {}


def _shown(piece: str, look: looks.Look, reading: Reading) -> str:
    if (part := look.get("part")) == "fldinst":
        return _escaped(FIELD[0]) + piece + _escaped(FIELD[1])
    if part in _LEFT_OUT and any(map(str.isalpha, piece)):
        reading.leave_out(_LEFT_OUT[part])
    if part:
        return "" if part in ("pict", "objdata", "xe", "tc") else piece
    if look.get("hidden") or looks.symbols(look.get("font", "")):
        codes = _CHARACTER.findall(piece)
        text = "".join(chr(int(wide) % 65536) if wide else chr(int(byte, 16)) if byte else c for wide, byte, c in codes)
        return _escaped(looks.shown(text, look, reading))
    start, end = looks.brackets(look.get("shift", ""))
    return _escaped(start) + piece + _escaped(end) if start else piece


def _escaped(text: str) -> str:
    units = memoryview(text.encode("utf-16", "surrogatepass")).cast("h")[1:]
    return "{\\uc0" + "".join(f"\\u{unit}" for unit in units) + "}"


def with_fields(text: str) -> str:
    """A symbol and a ruby are fields without a result: their instructions say what they show."""

    def result(field: re.Match[str]) -> str:
        if symbol := re.match(r'\s*SYMBOL (\d{1,4}) .{0,40}\\f "([^"]*)"', field[1]):
            return chr(int(symbol[1])).translate(looks.symbols(symbol[2]))
        ruby = re.match(r"\s*EQ .{0,200}\\s\\up ?\d+\([^)]*\)[,;](.*)\)", field[1])
        return ruby[1] if ruby else ""

    return re.sub("{0}([^{0}{1}]*){1}".format(*FIELD), result, text.replace(FIELD[::-1], ""))
