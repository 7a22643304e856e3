"""`sfi-gguf eval`: how close SFI's answers are to dense attention's, on your model."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from sfi_gguf.cli import options
from sfi_gguf.cli.model_options import eval_cache_folder
from sfi_gguf.cli.terminal import printable, progress_bar
from sfi_gguf.errors import InputError

if TYPE_CHECKING:
    from sfi_gguf.measure.eval.policies import Policy

TASKS = (
    "prose", "code", "quote", "rename", "needle", "multi-key", "multi-value", "similar", "json", "paraphrase",
    "later-turn", "commonest", "chain", "sources", "long-reply",
)  # fmt: skip
BOOK_TASKS = ("book", "book-answers", "book-parts")
LONG_TASKS = ("reasoning", "agent", "given-reply")
POLICIES = ("paper", "default", "fast", "paper-matched", "no-sparse-reading", "no-scout", "q8_0", "q4_0")


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "eval",
        help="measure SFI's fidelity on a model",
        description="Run dense attention, the published method and our default side by side.",
        epilog="fast is --attention fast. paper-matched gives the published method the most rows that the default "
        "reads. no-sparse-reading is the default after a dense reading. no-scout is SfiConfig(scout=0), which also "
        "reads densely. q8_0 and q4_0 are the default over a quantized KV cache. "
        "Ctrl-C prints what has been measured so far.",
    )
    add_arguments(parser, POLICIES)
    parser.set_defaults(run=run)


def add_arguments(parser: argparse.ArgumentParser, policies: tuple[str, ...]) -> None:
    add = parser.add_argument
    number = options.positive_int
    add("model", metavar="MODEL", help=options.MODEL_HELP)
    add("--depth", type=number, default=4000, metavar="N", help="tokens in a document, reply or chat (default: 4000)")
    add("--text", metavar="FILE", help="the prose to use (default: Python's documentation)")
    add(
        "--questions", metavar="FILE", help="for the book tasks: labelled questions about --text, which may be a folder"
    )
    add("--seed", type=options.seed, default=0, metavar="N", help="default: 0")
    task = options.one_of(*TASKS, *LONG_TASKS, *BOOK_TASKS)
    add("--tasks", type=options.list_of(task), default=TASKS, metavar="NAME,...",
        help=f"default: {', '.join(TASKS)}. Or, for long replies and chats: {', '.join(LONG_TASKS)}. "
        f"Or, for --skim and --whole: {', '.join(BOOK_TASKS)}")  # fmt: skip
    add("--policies", type=options.list_of(options.one_of(*policies)), default=policies[:2], metavar="NAME,...",
        help=f"beside dense, from {', '.join(policies)} (default: the first two)")  # fmt: skip
    add("--documents", type=number, default=1, metavar="N", help="or long replies, problems or chats (default: 1)")
    add("--cases", type=options.int_between(0, 2**31 - 1), default=3, metavar="N",
        help="for a task in a document, up to 28; or forks of a trace, where 0 is KL alone (default: 3)")  # fmt: skip
    add("--enough", type=number, metavar="N", help="end a task once dense has N cases right (default: ask them all)")
    add("--tokens", type=options.int_between(1, 1000), default=200, metavar="N", help="to continue (default: 200)")
    add("--reply", type=options.int_between(200, 65536), metavar="N",
        help="tokens in a long reply (default: 2600), or at most in reasoning (twice the depth)")  # fmt: skip
    add("-t", "--threads", type=options.thread_count, metavar="N", help="default: the performance cores")
    options.add_measured_gpu_layers(parser)
    add("--no-cache", action="store_true", help="do not keep the documents' KV on disk (up to 10 GB)")
    add("--json", action="store_true", help="print JSON, not a table")


def run(args: argparse.Namespace) -> int:
    from sfi_gguf.measure.eval.policies import named

    return compare(args, tuple(policy for name in args.policies for policy in named(name)))


def compare(args: argparse.Namespace, policies: tuple[Policy, ...]) -> int:
    from sfi_gguf.measure import corpus
    from sfi_gguf.measure.eval import book, long_runs, scorecard
    from sfi_gguf.measure.eval import run as fidelity
    from sfi_gguf.models import resolve
    from sfi_gguf.runtime.host import default_threads

    wanted = set(args.tasks)
    if not any(wanted <= set(group) for group in (TASKS, LONG_TASKS, BOOK_TASKS)):
        apart = ", ".join(BOOK_TASKS if wanted & set(BOOK_TASKS) else LONG_TASKS)
        raise InputError(f"the tasks {apart} run by themselves; give the other --tasks in another run")
    if not args.cases and not wanted <= set(LONG_TASKS):
        raise InputError("each task needs at least one case; give --cases 1 or more")
    is_book = wanted <= set(BOOK_TASKS)
    prose = "" if is_book else corpus.prose_from(args.text)
    model, cache = resolve(args.model), None if args.no_cache else eval_cache_folder()
    threads = args.threads or default_threads()
    evaluation = options.filled(fidelity.Evaluation, args, policies=policies, threads=threads, cache=cache)
    with progress_bar() as progress:
        if is_book:
            report = book.run(model, args.text, args.questions, evaluation, progress)
        else:
            report = (long_runs if wanted <= set(LONG_TASKS) else fidelity).run(model, prose, evaluation, progress)
    print(json.dumps(report, indent=1) if args.json else printable(scorecard.render(report)))
    return 0 if report["complete"] else 130
