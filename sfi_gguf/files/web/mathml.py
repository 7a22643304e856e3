"""MathML as LaTeX, which models know best."""

from bs4 import Tag

_FORMS = {
    "mfrac": r"\frac{{{}}}{{{}}}",
    "mroot": r"\sqrt[{1}]{{{0}}}",
    **dict.fromkeys(("msup", "mover"), "{}^{{{}}}"),
    **dict.fromkeys(("msub", "munder"), "{}_{{{}}}"),
    **dict.fromkeys(("msubsup", "munderover"), "{}_{{{}}}^{{{}}}"),
}
_ROWS = {
    "msqrt": (r"\sqrt{", "", "}"),
    "mtable": (r"\begin{matrix}", r" \\ ", r"\end{matrix}"),
    "mtr": ("", " & ", ""),
    "mmultiscripts": ("", " ", ""),
}


def latex(tag: Tag) -> str:
    name = tag.name.rpartition(":")[2]
    if name == "math" and (source := tag.find("annotation", encoding="application/x-tex")):
        return source.get_text().strip()
    if name in ("annotation", "annotation-xml", "mphantom"):
        return ""
    if not (parts := [latex(child) for child in tag.children if isinstance(child, Tag)]):
        text = tag.get_text().strip().strip("\u2061\u2062\u2063")  # operators that are not printed
        return f" {text} " if name == "mspace" or (len(text) > 1 and name != "mn") else text
    if name in _FORMS:
        base = f"{{{parts[0]}}}" if len(parts[0]) > 1 and name not in ("mfrac", "mroot") else parts[0]
        return _FORMS[name].format(base, *parts[1:], "", "")
    start, between, end = _ROWS.get(name, ("", "", ""))
    if name == "mfenced":
        start, between, end = str(tag.get("open", "(")), str(tag.get("separators", ","))[:1], str(tag.get("close", ")"))
    return start + between.join(parts) + end
