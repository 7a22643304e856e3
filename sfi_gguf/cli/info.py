"""`sfi-gguf info`: what this machine runs with, and what a model needs on it."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sfi_gguf import __version__
from sfi_gguf.cli import options
from sfi_gguf.cli.check import pays_from
from sfi_gguf.cli.model_options import add_model_name, model_name
from sfi_gguf.cli.settings import UserSettings
from sfi_gguf.cli.terminal import print_table, shortened, size
from sfi_gguf.errors import ModelError

if TYPE_CHECKING:
    from sfi_gguf.engine.slots import Slots


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "info",
        help="show the kernel and device, and what a model needs",
        description="Show the kernel and device. For a model on disk, also whether SFI applies and the memory needed.",
    )
    add_model_name(parser, "none")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from sfi_gguf.models import cache_folder
    from sfi_gguf.runtime import backend, host, native

    ram = host.ram()
    devices = [f"{gpu.name}, {size(gpu.free)} free{' in shared RAM' * gpu.integrated}" for gpu in backend.gpus()]
    facts = [
        ("sfi-gguf", __version__),
        ("CPU", f"{native.kernel_name().decode()} kernel, {host.default_threads()} threads"),
        *(("GPU", text) for text in devices or ["none that this build can use"]),
        ("memory", f"{size(ram.available)} free of {size(ram.total)}"),
        ("cache", str(cache_folder())),
        *_settings(args.settings),
    ]
    if (name := model_name(args)) is None:
        print_table(facts)
        return
    path, trained, model_facts = _about(name)
    print_table([*facts, ("", ""), *model_facts])
    print("\nMemory by context length, with the weights:")
    print_table(_memory_rows(path, trained), right=range(4))


def _settings(found: UserSettings) -> Iterator[tuple[str, str]]:
    def lines(table: Mapping[str, Any], where: str = "") -> Iterator[str]:
        for key, value in table.items():
            if isinstance(value, dict):
                yield from lines(value, f"{where}{key}.")
            else:  # this output goes into bug reports
                shown = "(hidden)" if key.endswith("key") else shortened(json.dumps(value, ensure_ascii=False), 70)
                yield f"{where}{key} = {shown}"

    if found.path:
        yield "settings", f"{found.path}{'' if found.path.exists() else ', which does not exist yet'}"
        yield from (("", line) for line in lines(found.written))


def _about(name: str) -> tuple[Path, int, list[tuple[str, str]]]:
    from sfi_gguf.chat.model import Model, responder_of
    from sfi_gguf.engine.memory import Shape
    from sfi_gguf.models import check_model, needs_download
    from sfi_gguf.policy import SfiConfig
    from sfi_gguf.runtime import backend

    if needs_download(name):
        raise ModelError(f"{name} is not on disk; get it first with `sfi-gguf pull {name}`")
    with Model(name) as model:
        status, responder = model.sfi_status(), responder_of(model)
        break_even, capacity = (
            responder.scheduler.call(partial(_break_even, responder.pool.slots)),
            responder.pool.capacity,
        )
    header = check_model(model.path)
    n_layers, trained = header.n_layers, header.trained_length
    on_gpu = min(max(model.n_gpu_layers - 1, 0), n_layers)  # llama.cpp counts the output layer
    applies = f"applies, with the {status.kernel} kernel, beyond {SfiConfig().budget(0):,} tokens"
    applies += f"; on the GPU {pays_from(break_even)}" if break_even else ""
    fitting = "all fit now" if model.n_ctx >= trained else f"now {capacity.summary}"
    device = f"GPU, for {on_gpu} of {n_layers} layers" if model.n_gpu_layers else "CPU"
    if not model.n_gpu_layers and any(gpu.integrated for gpu in backend.gpus()):
        device += ", which is faster than the GPU here or has more room; -ngl all uses the GPU"
    elif in_ram := capacity.placement_of(Shape(model.n_ctx, capacity.types_for(model.n_ctx))).n_in_ram:
        device += f"; at full length, the KV of {min(in_ram, on_gpu)} is in RAM"
    copied = "copied from the context"
    no_drafts = status.reason or status.draft_reason
    guesser = "its own head" if header.drafts_for_itself else "a draft model, if you give one with -md"
    facts = [
        ("model", str(model.path)),
        ("weights", f"{size(header.n_bytes)}, {header.metadata['general.architecture']}, {n_layers} layers"),
        ("device", device),
        ("SFI", f"does not apply: {status.reason}" if status.reason else applies),
        (
            "drafts",
            f"none: {no_drafts}"
            if no_drafts
            else copied
            if model.n_gpu_layers
            else f"{copied}, and guessed by {guesser}",
        ),
        ("pictures", f"seen with {responder.sight.file.path}" if responder.sight.file else "no: it has no projector"),
        ("context", f"trained on {trained:,} tokens; {fitting}"),
    ]
    return model.path, trained, facts


def _break_even(slots: Slots) -> int:
    with slots.blank() as context:
        return context.break_even()


def _memory_rows(path: Path, trained: int) -> list[tuple[str, ...]]:
    from sfi_gguf.engine.config import KV_TYPES, ContextConfig, KvTypes
    from sfi_gguf.engine.footprint import Footprints
    from sfi_gguf.policy import SfiConfig

    found = {}
    with closing(Footprints(path, ContextConfig(sfi=SfiConfig(), n_threads=1))) as footprints:
        for name in KV_TYPES:
            with suppress(ModelError):  # the model cannot have this type
                found[f"{name} KV"] = footprints.measure(KvTypes(name, name))
    lengths = [n for n in (2**power for power in range(11, 24)) if n < trained] + [trained]
    rows = [(f"{n:,}", *(size(f.weights.host + f.of_context(n).host) for f in found.values())) for n in lengths]
    return [("TOKENS", *found), *rows]
