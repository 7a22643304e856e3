"""`sfi-gguf bench`: speed against stock llama.cpp and against the memory limit."""

import argparse
import importlib.util
import json
import tempfile
from pathlib import Path

from sfi_gguf.cli import options
from sfi_gguf.cli.model_options import add_draft_model
from sfi_gguf.cli.terminal import printable, progress_bar
from sfi_gguf.errors import InputError

SHAPES = ("qwen3-0.6b", "qwen3-4b", "llama-8b", "qwen3.5-4b", "gemma3-4b", "granite-3b-a800m")
TASKS = ("quote", "edit", "json", "summary", "story")


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time SFI against stock llama.cpp",
        description="Time stock llama.cpp, our dense kernel and SFI, in turns, at each depth. Use an idle machine.",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("model", nargs="?", metavar="MODEL", help=options.MODEL_HELP)
    source.add_argument("--shape", choices=SHAPES, help=f"random Q4_0 weights in this shape (default: {SHAPES[0]})")
    add = parser.add_argument
    counts = options.list_of(options.positive_int)
    add("--depth", dest="depths", type=counts, default=(8192, 32768), metavar="N,...", help="default: 8192,32768")
    add("--kv", dest="kv_types", type=options.list_of(options.one_of(*options.KV_TYPES)), default=("f16",),
        metavar="TYPE,...", help="our KV: f16 (default), q8_0, q4_0")  # fmt: skip
    add("--policies", type=options.list_of(options.one_of("fast", "no-scout")), default=(), metavar="NAME,...",
        help="also time fast or no-scout, as in eval")  # fmt: skip
    add("--batch", type=options.list_of(options.int_between(0, 512)), default=(64,), metavar="N,...",
        help="prompt batches to time; 0 for none (default: 64)")  # fmt: skip
    add("--read", choices=("none", "ours", "all"), default="none", help="who really reads the prompt (default: none)")
    add("--tasks", type=options.list_of(options.one_of(*TASKS)), default=(), metavar="NAME,...",
        help=f"instead, let MODEL write freely, with drafts and without: {', '.join(TASKS)}")  # fmt: skip
    add_draft_model(add)
    add("--seed", type=options.seed, default=0, metavar="N", help="of the tasks (default: 0)")
    add("--text", metavar="FILE", help="the text to decode (default: Python's documentation)")
    add("-n", "--tokens", type=options.positive_int, default=500, metavar="N", help="steps in a turn (default: 500)")
    add("--rounds", type=options.positive_int, default=2, metavar="N", help="turns for each engine (default: 2)")
    add("-t", "--threads", type=options.thread_count, metavar="N", help="default: the performance cores")
    options.add_measured_gpu_layers(parser)
    add("--json", action="store_true", help="print JSON, not a table")
    add("--plot", type=_plot_path, metavar="FILE", help="also draw speed against depth (.png, .svg or .pdf)")
    parser.set_defaults(run=run)


def _plot_path(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a .png, .svg or .pdf file in a folder that exists")
    return path


def run(args: argparse.Namespace) -> None:
    if args.draft_model and not args.tasks:
        args.tasks = ("summary", "story")  # forced text has no guesses to accept
    if args.tasks and (args.model is None or args.plot or args.gpu_layers):
        raise InputError(
            "--tasks and -md need a real MODEL and the CPU, since a GPU makes no drafts, and draw no --plot"
        )
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib: pip install matplotlib")

    from sfi_gguf.measure import corpus
    from sfi_gguf.measure.bench import replies, shapes
    from sfi_gguf.measure.bench import report as bench_report
    from sfi_gguf.measure.bench import run as bench
    from sfi_gguf.models import resolve
    from sfi_gguf.runtime.host import default_threads

    text = corpus.prose_from(args.text)
    batches, threads = tuple(filter(None, args.batch)), args.threads or default_threads()
    benchmark = options.filled(bench.Benchmark, args, batches=batches, threads=threads)
    with tempfile.TemporaryDirectory(prefix="sfi-gguf-") as folder:
        if args.model is None:
            shape = args.shape or SHAPES[0]
            model = shapes.write_model(Path(folder) / f"{shape}-shape.gguf", shapes.SHAPES[shape], text)
        else:
            model = resolve(args.model)
        with progress_bar() as progress:
            if args.tasks:
                writing = options.filled(replies.Writing, args, threads=threads)
                report = replies.run(model, text, writing, Path(folder), progress)
            else:
                report = bench.run(model, text, benchmark, Path(folder), progress)

    render = bench_report.render_replies if args.tasks else bench_report.render
    print(json.dumps(report, indent=1) if args.json else printable(render(report)))
    if args.plot:
        bench_report.plot(report, args.plot)
