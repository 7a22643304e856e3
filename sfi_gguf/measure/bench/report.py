"""A benchmark's report as a table and as a plot."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tabulate import tabulate

_HOW_DEEP = {
    "none": "Caches were filled in place with random rows; no long prompt was read.",
    "ours": "The prompt was really read, except by stock with flash attention off, whose cache holds random rows.",
    "all": "The prompt was really read.",
}


def _optional(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _device(report: dict[str, Any]) -> str:
    if "gpu" in report:
        return f"{report['gpu']}, {'all' if report['gpu_layers'] < 0 else report['gpu_layers']} layers"
    return f"{report['cpu']}, {report['threads']} threads"


def render(report: dict[str, Any]) -> str:
    lines = [
        f"{report['model']} on {_device(report)}, {report['kernel']} kernel, "
        f"{report['bandwidth'] / 1e9:.1f} GB/s. {_HOW_DEEP[report['read']]}",
        f"On a short context, stock writes {1 / report['base_seconds']:.2f} tok/s.",
    ]
    if report["peak_operations"]:
        lines.append(
            f"At {report['peak_operations'] / 1e9:.0f} billion operations a second, the weights alone limit reading to "
            f"{report['depths'][0]['engines'][0]['reading_limit']:.1f} tok/s."
        )
    heading = ["tok/s", "spread", "x stock", "limit", "of limit", "slow", "median ms", "p99 ms", "peak GB"]
    for depth in report["depths"]:
        rows = [[f"{depth['depth']:,} tokens", *heading, "prompt tok/s (batch, x stock)"]]
        rows += [
            [
                row["engine"],
                f"{row['tokens_per_second']:.2f}",
                "{:.2f}-{:.2f}".format(*row["spread"]),
                f"{row['ratio']:.2f}",
                _optional(row["limit_tokens_per_second"], ".2f"),
                _optional(row["share_of_limit"], ".0%"),
                _optional(row["slow_share"] or None, ".1%"),
                f"{row['median_ms']:.1f}",
                f"{row['p99_ms']:.1f}",
                f"{row['peak_memory'] / 1e9:.2f}",
                "  ".join("{tokens_per_second:.1f} ({batch}, {ratio:.2f})".format(**batch) for batch in row["prompt"]),
            ]
            for row in depth["engines"]
        ]
        lines += ["", tabulate(rows, "firstrow", stralign="right", colalign=["left"], disable_numparse=True)]
        for row in depth["engines"]:
            if row["python_share"] is not None:
                lines.append(
                    f"{row['engine']}: steps read {row['rows_read_share']:.1%} of the rows. "
                    f"A slow step takes {row['slow_step_ms']:.1f} ms, Python "
                    f"{row['python_share']:.1%} of a fast step, SFI's memory {row['sfi_memory_share']:.1%} of the KV."
                )
            if row["read_seconds"] is not None:
                lines.append(f"{row['engine']}: reading the whole prompt took {row['read_seconds']:.1f} s.")
    return "\n".join(lines)


def render_replies(report: dict[str, Any]) -> str:
    lines = [
        f"{report['model']} on {report['cpu']}, {report['threads']} threads. Speeds are in tokens a second, and leave "
        "out replies that loop or end at once."
    ]
    heading = ["temp", "loop", "same", "tokens", "copied", "accepted", "drafts", "draft=0", "ratio"]
    for depth in report["depths"]:
        rows = [[f"{depth['depth']:,} tokens", *heading]]
        rows += [
            [
                row["task"],
                f"{row['temperature']:g}",
                f"{row['loops']} of {row['replies']}",
                f"{row['same']} of {row['replies']}",
                str(row["tokens"]),
                _optional(row["copied"], ".0%"),
                f"{row['accepted']} of {row['drafted']}",
                _optional(row["tokens_per_second"], ".1f"),
                _optional(row["without_drafts"], ".1f"),
                _optional(row["ratio"], ".2f"),
            ]
            for row in depth["tasks"]
        ]
        lines += ["", tabulate(rows, "firstrow", stralign="right", colalign=["left"], disable_numparse=True)]
    return "\n".join(lines)


def plot(report: dict[str, Any], path: Path) -> None:
    """Decoding speed against context length."""
    from matplotlib.figure import Figure

    depths = [depth["depth"] for depth in report["depths"]]
    lines: dict[str, list[float]] = {}
    for depth in report["depths"]:
        stock = [row for row in depth["engines"] if row["engine"].startswith("stock")]
        for row in depth["engines"]:
            if row not in stock:
                lines.setdefault(row["engine"], []).append(row["tokens_per_second"])
        lines.setdefault("stock llama.cpp, best setting", []).append(max(row["tokens_per_second"] for row in stock))

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, speeds in lines.items():
        axes.plot(depths, speeds, marker="o", label=name)
    limits = [depth["engines"][0]["limit_tokens_per_second"] for depth in report["depths"]]
    axes.plot(depths, limits, linestyle=":", color="grey", label="memory limit for sfi")
    axes.set_xscale("log", base=2)
    axes.set_xticks(depths, [f"{depth // 1024}k" if depth % 1024 == 0 else str(depth) for depth in depths])
    axes.set_ylim(bottom=0)
    axes.set(xlabel="tokens in the context", ylabel="tokens per second")
    axes.set_title(f"{Path(report['model']).stem}, {_device(report)}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)
