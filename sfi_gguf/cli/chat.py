"""`sfi-gguf chat`: a streaming chat, or one answer."""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sfi_gguf.cli import options, stdin
from sfi_gguf.cli.model_options import add_model_options, add_reply_options, model_name, open_model, reply_options
from sfi_gguf.cli.terminal import encodable
from sfi_gguf.errors import InputError, ModelError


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
    add(
        "-f", "--file", type=text, action="append", default=[], help="attach text or a PDF; - is stdin; may be repeated"
    )
    system = parser.add_mutually_exclusive_group().add_argument
    system("-sys", "--system-prompt", "--system", metavar="TEXT", help="the system message")
    system("-sysf", "--system-prompt-file", type=text, metavar="FILE", help="the same, from a file")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier("--continue", dest="resume", action="store_true", help="reopen the last chat")
    earlier("--load", type=text, metavar="FILE", help="reopen a saved chat")
    add("--no-history", action="store_true", help="keep neither this chat nor what is typed")
    add("--plain", action="store_true", help="show Markdown as it is written")
    implied = ("-cnv", "--conversation", "-st", "--single-turn", "--verbose")
    add(*implied, action="store_true", help=argparse.SUPPRESS)
    add_reply_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from sfi_gguf.chat import storage
    from sfi_gguf.chat.document import as_document
    from sfi_gguf.chat.inputs.read import read_document
    from sfi_gguf.cli.repl import recent

    # Everything that a typo can spoil comes before a download, and before the model is loaded.
    question = _question(args)
    documents = [as_document(name) for name in dict.fromkeys(args.file)]
    if "-" not in args.file and (args.words or (args.prompt and not args.file)):
        documents += stdin.piped_document(wait=bool(args.words))
    once = bool(question) and not args.interactive
    if not once and any(document.name == stdin.NAME for document in documents):
        stdin.return_to_terminal()
    system = read_document(args.system_prompt_file) if args.system_prompt_file else args.system_prompt
    earlier = recent.last() if args.resume else args.load and recent.saved_path(args.load)
    name = model_name(args)
    if earlier and (saved := storage.read(earlier)).model and (name is None or _is_same_model(name, saved.model)):
        name = name or saved.model
        recent.restore_flags(Path(earlier), args)

    from sfi_gguf.cli.repl.loop import converse
    from sfi_gguf.cli.repl.session import Session
    from sfi_gguf.policy import SfiConfig

    defaults = reply_options(args)
    defaults.update({"overflow": "drop", "dense": args.attention == "dense"})
    keeper = None if args.no_history else recent.Keeper(args, once=once)
    sfi = SfiConfig() if args.attention == "dense" else None  # so that /attention can switch
    with (
        _leaving_on_signals(),
        open_model(args, name, sfi=sfi) as model,
        closing(Session(model, defaults, keeper, plain=args.plain, stock=args.attention == "stock")) as session,
    ):
        if earlier:
            session.load(earlier)
        if system is not None:
            session.set_system(encodable(system))
        session.documents = documents
        if once:
            return 130 if session.ask(question).finish_reason == "cancelled" else 0
        converse(session, question, history=None if args.no_history else recent.folder() / "typed")
    return 0


def _question(args: argparse.Namespace) -> str:
    if args.model and (args.model_flag or _is_sentence(args.model)):
        args.model, args.words = None, [args.model, *args.words]
    if args.words and args.prompt:
        raise InputError(f"there is a question besides -p, {' '.join(args.words)!r:.60}; each file needs its own -f")
    first = "".join(args.words[:1])
    if (args.file or "." in first) and os.path.isfile(first):  # noqa: PTH113  pathlib raises for a long name
        raise InputError(f"{first} is a file, not a question; each file needs its own -f")
    if args.words and not "".join(args.words).strip():
        raise InputError("the question is empty")
    return encodable(args.prompt or " ".join(args.words))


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
