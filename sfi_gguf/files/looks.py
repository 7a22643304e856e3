"""Formatting that changes what a run of text means: it is hidden, raised, lowered, or in a font of symbols."""

import re

from sfi_gguf.files.reading import Reading

# "hidden" is what to call the text if it is not shown, "shift" is ^ or _, and "font" a name. An empty value is off.
Look = dict[str, str]
HIDDEN, DELETED = "hidden text", "deleted text"

# Noncharacters, which no text has, stand round a shifted run until its neighbours are known.
_BRACKETS = {"^": ("\ufdd0", "\ufdd1"), "_": ("\ufdd2", "\ufdd3")}
_SHIFTED = re.compile(r"([\ufdd0\ufdd2])([^\ufdd0-\ufdd3]*)[\ufdd1\ufdd3](?=(\d?))")
_CLEAR = re.compile(r"st|nd|rd|th|[®™©°*†‡]*|\[.*\]")  # these read well on the line

_SYMBOL = {
    0x20: " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼",
    0xA1: "ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑⎛⎜⎝⎡⎢⎣⎧⎨⎩⎪ ⟩∫⌠⎮⌡⎞⎟⎠⎤⎥⎦⎫⎬⎭",
}
_WINGDINGS = {
    0x28: "☎✆✉✉",
    0x41: "✌👌👍👎☜☞☝☟✋☺😐☹",
    0x6C: "●❍■□□❑❒⬧⧫◆❖⬥⌧",
    0x80: "⓪①②③④⑤⑥⑦⑧⑨⑩⓿❶❷❸❹❺❻❼❽❾❿",
    0x9E: "·•▪○○○◉◎○▪☐",
    0xAB: "★",
    0xD8: "➢",
    0xDF: "←→↑↓↖↗↙↘←→↑↓↖↗↙↘⇦⇨⇧⇩⬄⇳",
    0xFB: "✗✓☒☑",
}
_RUNS = {
    "symbol": _SYMBOL,
    "wingdings": _WINGDINGS,
    "wingdings 2": {0x4F: "✗✓☒☑☒☒", 0xA3: "☐"},
    "wingdings 3": {0x66: "←→↑↓", 0x70: "▲▼△▽◀▶◁▷"},
    "webdings": {0x61: "✓", 0x63: "☐", 0x72: "✗"},
}
PRIVATE = 0xF000  # programs store a symbol as its code in the font, with or without this added


def _table(runs: dict[int, str]) -> dict[int, str]:
    """A picture that is not listed is unknown, and no letter."""
    known = {0x20: " "} | {code: symbol for first, run in runs.items() for code, symbol in enumerate(run, first)}
    return {base + code: known.get(code, "\ufffd") for base in (0, PRIVATE) for code in range(0x20, 0x100)} | {160: " "}


_FONTS = {name: _table(runs) for name, runs in _RUNS.items()}
# LibreOffice's stand-in for them all. Symbol has the letters, and Wingdings the ticks.
_FONTS["opensymbol"] = {
    code: _FONTS["symbol" if code < 0xF0FB else "wingdings"][code] for code in range(0xF020, 0xF0FF)
}


def symbols(font: str) -> dict[int, str]:
    """A table for `str.translate`, which is empty for a font of letters."""
    return _FONTS.get(font.strip("'\" ").lower().removesuffix("mt").removesuffix("-regular"), {})


def shown(text: str, look: Look, reading: Reading) -> str:
    """To be `settled` once it has joined its neighbours."""
    if look.get("hidden"):
        if text.strip():
            reading.leave_out(look["hidden"])
        return ""
    if table := symbols(look.get("font", "")):
        text = text.translate(table)
    return text and text.join(brackets(look.get("shift", "")))


def brackets(shift: str) -> tuple[str, str]:
    return _BRACKETS.get(shift, ("", ""))


def shift_of(position: str) -> str:
    """From a word such as "superscript" or "sub", or from a height above the line, such as "-4" or "33% 58%"."""
    if height := re.match(r"-?\d*\.?\d+", position):
        return "^" if float(height[0]) > 0 else "_" if float(height[0]) < 0 else ""
    return {"sup": "^", "sub": "_"}.get(position[:3], "")


def settled(text: str) -> str:
    """As in 10^6, 10^{-3} and CO_2."""

    def written(match: re.Match[str]) -> str:
        if _CLEAR.fullmatch(body := match[2].strip()):
            return match[2]
        sign = "^" if match[1] == _BRACKETS["^"][0] else "_"
        return match[2].replace(body, sign + (body if body.isdecimal() and not match[3] else f"{{{body}}}"), 1)

    if text.isascii():
        return text
    for start, end in _BRACKETS.values():
        text = text.replace(end + start, "")
    for _ in range(3):  # a power may have a power
        text = _SHIFTED.sub(written, text)
    return re.sub(r"[\ufdd0-\ufdd3]", "", text)
