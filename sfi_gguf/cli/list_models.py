"""`sfi-gguf list`: the models that are on this machine."""

from __future__ import annotations

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sfi_gguf.cli import options
from sfi_gguf.cli.terminal import print_table, size, tell
from sfi_gguf.errors import ModelError

if TYPE_CHECKING:
    from sfi_gguf.models import Header


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "list",
        help="list the models on this machine",
        description="List the GGUF models of Hugging Face, Ollama and LM Studio, each under a name that opens it.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with each file's path")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from sfi_gguf.models import local_models, store_folders

    models, presets = local_models(), {name: flags["model_flag"] for name, flags in args.settings.presets.items()}
    headers = {model: _header_of(model.path) for model in models}
    facts = {m: (h.quantization or None, h.key("context_length")) if h else (None, None) for m, h in headers.items()}
    if args.json:
        entries = [
            {"name": m.name, "store": m.store, "path": str(m.path), "bytes": m.n_bytes}
            | {"quantization": quantization, "trained_context": length}
            for m, (quantization, length) in facts.items()
        ]
        print(json.dumps({"format_version": 1, "models": entries, "presets": presets}, indent=1))
    elif models or presets:
        rows = [(m.name, size(m.n_bytes), q or "?", f"{n:,}" if n else "?", m.store) for m, (q, n) in facts.items()]
        rows += [(name, "", "", "", f"a preset of {model}") for name, model in presets.items()]
        print_table([("NAME", "SIZE", "QUANT", "CONTEXT", "FROM"), *rows], right={1, 3})
    else:
        tell(f"No models in {', '.join(map(str, store_folders()))}. `sfi-gguf pull user/repo` downloads one.")


def _header_of(path: Path) -> Header | None:
    from sfi_gguf.models import check_model

    with suppress(ModelError):
        return check_model(path)
    return None
