"""`sfi-gguf list`: the models that are on this machine."""

import argparse
import json

from sfi_gguf.cli import options
from sfi_gguf.cli.terminal import print_table, size, tell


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

    models = local_models()
    if args.json:
        entries = [{"name": m.name, "store": m.store, "path": str(m.path), "bytes": m.n_bytes} for m in models]
        print(json.dumps({"format_version": 1, "models": entries}, indent=1))
    elif models:
        print_table([("NAME", "SIZE", "FROM"), *((m.name, size(m.n_bytes), m.store) for m in models)], right={1})
    else:
        tell(f"No models in {', '.join(map(str, store_folders()))}. `sfi-gguf pull user/repo` downloads one.")
