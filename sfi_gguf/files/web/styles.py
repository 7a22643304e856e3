"""The little of CSS that changes what a page says."""

import re

from bs4 import Tag

Rules = dict[str, dict[str, str]]  # the declarations of each selector such as ".note", "span.note" or "#top"

_SIMPLE = re.compile(r"[a-z\d]*[.#][\w-]+")
_DECLARATION = re.compile(
    r"(?<![\w-])(display|visibility|vertical-align|position|top|font-family|text-decoration(?:-line)?|list-style-type)"
    r"\s*:([^;!]*)"
)


def rules(css: str) -> Rules:
    """Text that some rule shows, as on a chosen tab or a wide screen, is not hidden by another."""
    found: Rules = {}
    shown: set[str] = set()
    depth = 0
    pieces = re.split(r"([{}])", re.sub(r"(?s)/\*.*?(?:\*/|\Z)", "", css))
    for before, bracket, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
        depth = max(depth + (1 if bracket == "{" else -1), 0)
        if bracket == "{" and (declared := _declarations(after)):
            if declared.get("display", "none") != "none" or declared.get("visibility") == "visible":
                shown.update(re.findall(r"[.#][\w-]+", before))
            for selector in map(str.strip, before.rpartition(";")[2].split(",")):
                if depth == 1 and _SIMPLE.fullmatch(selector):
                    found.setdefault(selector, {}).update(declared)
    for selector in shown:
        found.setdefault(selector, {})["shown"] = "yes"
    return found


def style_of(tag: Tag, rules: Rules) -> dict[str, str]:
    style = {"font-family": str(tag["face"])} if tag.get("face") else {}
    for name in [*(f".{each}" for each in tag.get_attribute_list("class")), f"#{tag.get('id')}"]:
        style |= rules.get(name, {}) | rules.get(tag.name + name, {})
    if "shown" in style:
        style["display"] = style["visibility"] = ""
    return style | _declarations(str(tag.get("style", "")))


def height_of(tag: Tag, style: dict[str, str]) -> str:
    """Above the line: a word such as "super", or a length. Only those in ems move with the text."""
    if tag.name in ("sup", "sub"):
        return tag.name
    height = style.get("vertical-align", "")
    if style.get("position") == "relative" and (top := style.get("top")):
        height = top[1:] if top.startswith("-") else f"-{top}"
    return height if height.isalpha() or (tag.name == "span" and re.fullmatch(r"-?0?\.[2-9]\d*em", height)) else ""


def _declarations(text: str) -> dict[str, str]:
    return {name.removesuffix("-line"): value.strip() for name, value in _DECLARATION.findall(text.lower())}
