"""`sfi-gguf chat`: a streaming chat, or one answer."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sfi_gguf.cli import options, stdin
from sfi_gguf.cli.model_options import add_model_options, add_reply_options, model_name, reply_options, system_message
from sfi_gguf.cli.terminal import encodable, note
from sfi_gguf.errors import InputError, ModelError

if TYPE_CHECKING:
    from sfi_gguf.chat.events import Result


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "chat",
        help="chat with a model, or ask about a file",
        description="Chat with a model, or get one answer. In a chat, /? lists the commands.",
    )
    add_model_options(parser)
    add, text = parser.add_argument, options.non_blank
    add("words", nargs="*", metavar="QUESTION", help="answer this once and exit; piped input is attached")
    add("-p", "--prompt", type=text, metavar="TEXT", help="QUESTION, as in llama.cpp")
    add("-i", "--interactive", action="store_true", help="go on chatting after that answer")
    add("--once", action="store_true", help="answer once with no QUESTION: all piped input is the message")
    add("-f", "--file", "--image", type=lambda names: text(names).split("\0"), action="append", default=[],
        metavar="PATH", help="attach files, pictures, folders or patterns; - is stdin")  # fmt: skip
    add("--exclude", type=text, action="append", default=[], metavar="PATTERN",
        help="leave files out of folders and patterns, as a line of .gitignore does")  # fmt: skip
    way = parser.add_mutually_exclusive_group().add_argument
    way("--skim", dest="overflow", action="store_const", const="skim",
        help="answer soon, from the passages of long files that a search finds")  # fmt: skip
    way("--whole", dest="overflow", action="store_const", const="parts",
        help="read files that do not fit in parts, and answer from notes")  # fmt: skip
    add("--skim-tokens", type=options.int_between(100, 2**31 - 1), metavar="N",
        help="of passages for each question (default: 2000)")  # fmt: skip
    add("--encoding", type=text, metavar="NAME", help="of attached plain text, such as cp1250 (default: a guess)")
    add(
        "--schema", type=text, metavar="JSON", help="replies are JSON that follows this schema, or the one in this file"
    )
    system = parser.add_mutually_exclusive_group().add_argument
    system("-sys", "--system-prompt", "--system", metavar="TEXT", help="the system message")
    system("-sysf", "--system-prompt-file", type=text, metavar="FILE", help="the same, from a file")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier("--continue", dest="resume", action="store_true", help="reopen the last chat")
    earlier("--load", type=text, metavar="FILE", help="reopen a saved chat")
    add("--no-history", action="store_true", help="write nothing of this chat to disk")
    add("--plain", action="store_true", help="show Markdown as it is written")
    add("--json", action="store_true", help="print one answer as JSON, with its reasoning, sources and counts")
    implied = ("-cnv", "--conversation", "-st", "--single-turn", "--verbose")
    add(*implied, action="store_true", help=argparse.SUPPRESS)
    add_reply_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from sfi_gguf.chat import storage
    from sfi_gguf.chat.document import Matches, read_files
    from sfi_gguf.cli.repl import recent
    from sfi_gguf.cli.repl.keeper import Keeper
    from sfi_gguf.cli.repl.models import Models, in_full
    from sfi_gguf.files.read import STDIN

    # Everything that a typo can spoil comes before a download, and before the model is loaded.
    question = _question(args)
    if not args.no_history:
        recent.move_out_of_cache()
    earlier = recent.last() if args.resume else args.load and recent.saved_path(args.load)
    name, names_preset = model_name(args), bool(args.preset)
    name = name and in_full(name, args.settings.presets)
    if earlier and (saved := storage.read(earlier)).model and (name is None or _is_same_model(name, saved.model)):
        name = name or saved.model
        recent.restore_flags(Path(earlier), args)
    if name is None and args.default_model:
        name = in_full(args.settings.take(args.default_model, args, args.given), args.settings.presets)
    if name is None and (name := recent.last_model()):
        note(f"using {name}, as last time")
    keeps_system = earlier and args.given.isdisjoint(("system_prompt", "system_prompt_file")) and not names_preset
    system = None if keeps_system else system_message(args)
    schema = args.schema and _schema(args.schema)
    documents = read_files(map(Matches, args.file), encoding=args.encoding, exclude=args.exclude)
    if ["-"] not in args.file and (args.words or ((args.prompt or args.once) and not args.file)):
        documents += stdin.piped_document(args.encoding, wait=not args.prompt)
    if args.once and not (question or documents):
        raise InputError("--once has nothing to answer; pipe a text in, or give -f or a QUESTION")
    once = (bool(question) or args.once) and not args.interactive
    if args.json and not once and "json" in args.given:
        raise InputError("--json is for one answer; give a QUESTION or --once, and no -i")
    if not once and any(document.name == STDIN for document in documents):
        stdin.return_to_terminal()

    from sfi_gguf.cli.repl.loop import converse
    from sfi_gguf.cli.repl.session import Session

    defaults = reply_options(args)
    defaults.update({"dense": args.attention == "dense", "json_schema": schema})
    defaults.update({"overflow": args.overflow or "drop", "skim_tokens": args.skim_tokens})
    keeper = None if args.no_history else Keeper(args, once=once)
    settings = {"plain": args.plain or bool(args.schema), "stock": args.attention == "stock", "encoding": args.encoding}
    with (
        _leaving_on_signals(),
        closing(Models(args, name)) as models,
        closing(
            Session(models, defaults, keeper, exclude=args.exclude, quiet=once and args.json, **settings)
        ) as session,
    ):
        if earlier:
            session.load(earlier, reply_options(args, args.given))
        if system is not None:
            session.set_system(encodable(system))
        session.documents = session.readable(documents)
        if once:
            result = session.ask(question)
            if args.json:
                print(json.dumps(_as_json(result, session.conversation.model.name), indent=1))
            return 130 if result.finish_reason == "cancelled" else 0
        converse(session, question)
    return 0


def _as_json(result: Result, model: str) -> dict[str, Any]:
    said = ("text", "reasoning", "finish_reason", "sources", "coverage")
    counts = ("prompt_tokens", "cached_tokens", "reply_tokens", "reasoning_tokens", "prompt_seconds", "reply_seconds")
    fields = dataclasses.asdict(result)
    return {"format_version": 1, "model": model} | {name: fields[name] for name in (*said, *counts)}


def _question(args: argparse.Namespace) -> str:
    if args.model and (args.model_flag or _is_sentence(args.model)):
        args.model, args.words = None, [args.model, *args.words]
    if args.words and args.prompt:
        raise InputError(f"there is a question besides -p, {' '.join(args.words)!r:.60}; a file goes after -f")
    first = "".join(args.words[:1])
    if (args.file or "." in first) and os.path.isfile(first):  # noqa: PTH113  pathlib raises for a long name
        raise InputError(f"{first} is a file, not a question; put it after -f")
    if args.words and not "".join(args.words).strip():
        raise InputError("the question is empty")
    return encodable(args.prompt or " ".join(args.words))


def _schema(given: str) -> dict[str, Any]:
    from sfi_gguf.files.read import read_document

    try:
        schema = json.loads(given if given.lstrip().startswith("{") else read_document(given))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"--schema is not valid JSON ({error}); give a JSON schema, or a file with one") from None
    if not isinstance(schema, dict):
        raise InputError('--schema must be a JSON object, such as {"type": "array"}')
    return schema


def _is_same_model(name: str, other: str) -> bool:
    from sfi_gguf.models import find_local

    with suppress(ModelError):
        path, other_path = find_local(name), find_local(other)
        if path and other_path:
            return path.samefile(other_path)
    return name == other


def _is_sentence(text: str) -> bool:
    """With -m, --continue or the default model, the question comes where MODEL would."""
    is_no_name = not text.isascii() or bool(re.search(r"[\s?]", text))  # Chinese has no spaces
    return is_no_name and not re.search(r"\.gguf$|^\S*[/\\]", text, re.I) and not os.path.lexists(text)


@contextmanager
def _leaving_on_signals() -> Iterator[None]:
    """A closed window or a shutdown ends the chat as /exit does, with its KV saved."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

    def leave(number: int, _: object) -> None:
        for other in numbers:  # a terminal and its shell each send one
            signal.signal(other, signal.SIG_IGN)
        sys.exit(128 + number)

    previous = {n: signal.signal(n, leave) for n in numbers if signal.getsignal(n) == signal.SIG_DFL}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
