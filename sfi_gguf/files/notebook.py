"""A Jupyter notebook: its cells and what they printed, without pictures or metadata."""

import json
from collections.abc import Iterator
from typing import Any


def extract(text: str) -> Iterator[str]:
    notebook = json.loads(text)
    language = notebook.get("metadata", {}).get("language_info", {}).get("name", "")
    for cell in notebook["cells"]:
        source = _joined(cell.get("source", ""))
        yield f"```{language}\n{source}\n```" if source and cell["cell_type"] == "code" else source
        if printed := "\n".join(filter(None, map(_printed, cell.get("outputs", ())))):
            yield f"Output:\n{printed}"


def _printed(output: dict[str, Any]) -> str:
    if output["output_type"] == "error":
        return f"{output['ename']}: {output['evalue']}"
    forms = output.get("data", {})  # the plain form of Markdown is only the name of its class
    return _joined(output.get("text") or forms.get("text/markdown") or forms.get("text/plain", ""))


def _joined(lines: str | list[str]) -> str:
    return "".join(lines).rstrip()
