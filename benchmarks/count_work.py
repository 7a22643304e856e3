"""Counts the bytes of KV that a step's graph reads and the ops in it, for stock and for the portable form.

    python benchmarks/count_work.py MODEL.gguf [ROWS]

It runs on a GPU if there is one, and otherwise on the CPU. A back end may fuse ops, or split one into two dispatches.
On a GPU it also counts what crosses the bus with the KV in RAM.
"""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path

from tabulate import tabulate

from sfi_gguf import SfiConfig
from sfi_gguf.runtime import backend


def main(model: str, rows: str = "32768") -> None:
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "support"))
    tools = importlib.import_module("portable_tools")
    for n_rows in (4096, int(rows)) if backend.gpus() else ():
        n_bytes, n_waits = tools.count_traffic(model, n_rows)
        print(f"With the KV of {n_rows:,} rows in RAM, a fast step moves {n_bytes:,} bytes, and waits {n_waits} times")
    os.environ["SFI_GGUF_OP"] = "portable"
    table = [
        (name, kind, n_ops, f"{n_bytes / 1e6:.0f}")
        for name, config in (("stock", None), ("default", SfiConfig()), ("scout=0", SfiConfig(scout=0)))
        for kind, (n_ops, n_bytes) in tools.count_steps(model, config, int(rows), n_gpu_layers=-1).items()
    ]
    print(tabulate(table, ["", "step", "ops", "MB of KV and codes read"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
