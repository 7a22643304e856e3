"""`sfi-gguf info`: what this machine runs with, and what a model needs on it."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from sfi_gguf import __version__
from sfi_gguf.cli import options
from sfi_gguf.cli.model_options import add_model_name, model_name
from sfi_gguf.cli.terminal import print_table, size
from sfi_gguf.errors import ModelError

if TYPE_CHECKING:
    from sfi_gguf.models import Header


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "info",
        help="show the kernel and device, and what a model needs",
        description="Show the kernel and device. For a model on disk, also whether SFI applies and the memory needed.",
    )
    add_model_name(parser, "none")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from sfi_gguf.engine import backend, native
    from sfi_gguf.kv import footprint as sizing
    from sfi_gguf.models import cache_folder

    gpus, ram = backend.gpus(), sizing.ram()
    facts = [
        ("sfi-gguf", __version__),
        ("CPU", f"{native.kernel_name().decode()} kernel, {sizing.default_threads()} threads"),
        *([("GPU", f"{gpu.name}, {size(gpu.free)} free") for gpu in gpus] or [("GPU", "none that this build can use")]),
        ("memory", f"{size(ram.available)} free of {size(ram.total)}"),
        ("cache", str(cache_folder())),
    ]
    if (name := model_name(args)) is None:
        print_table(facts)
        return 0
    header, model_facts = _about(name)
    print_table([*facts, ("", ""), *model_facts])
    print("\nMemory by context length, with the weights:")
    print_table(_memory_rows(header), right=range(4))
    return 0


def _about(name: str) -> tuple[Header, list[tuple[str, str]]]:
    from sfi_gguf.chat.model import Model
    from sfi_gguf.kv import footprint as sizing
    from sfi_gguf.models import check_model, needs_download
    from sfi_gguf.policy import SfiConfig

    if needs_download(name):
        raise ModelError(f"{name} is not on disk; get it first with `sfi-gguf pull {name}`")
    with Model(name) as model:
        status = model.sfi_status()
    header = check_model(model.path)
    n_layers, trained = sizing.n_layers(header), sizing.trained_length(header)
    on_gpu = min(max(model.n_gpu_layers - 1, 0), n_layers)  # llama.cpp counts the output layer
    applies = f"applies, with the {status.kernel} kernel, beyond {SfiConfig().budget(0):,} tokens"
    return header, [
        ("model", str(model.path)),
        ("weights", f"{size(header.n_bytes)}, {header.metadata['general.architecture']}, {n_layers} layers"),
        ("device", f"GPU, for {on_gpu} of {n_layers} layers" if model.n_gpu_layers else "CPU"),
        ("SFI", f"does not apply: {status.reason}" if status.reason else applies),
        (
            "context",
            f"trained on {trained:,} tokens; {'all' if model.n_ctx >= trained else f'{model.n_ctx:,}'} fit now",
        ),
    ]


def _memory_rows(header: Header) -> list[tuple[str, ...]]:
    from sfi_gguf.kv import footprint as sizing

    trained = sizing.trained_length(header)
    lengths = [n for n in (2**power for power in range(11, 24)) if n < trained] + [trained]
    types = options.KV_TYPES if sizing.is_quantizable(header) else options.KV_TYPES[:1]
    rows = [(f"{n:,}", *(size(header.n_bytes + sizing.kv_bytes(header, n, kind)) for kind in types)) for n in lengths]
    return [("TOKENS", *(f"{kind} KV" for kind in types)), *rows]
