"""`sfi-gguf cache`: what is kept on disk, and how to be rid of it."""

import argparse
import shutil
import time
from contextlib import suppress
from pathlib import Path

from sfi_gguf.cli import options
from sfi_gguf.cli.model_options import eval_cache_folder, prompt_cache_folder
from sfi_gguf.cli.terminal import print_table, printable, shortened, size
from sfi_gguf.errors import StateError


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "cache",
        help="list or clear the prompt cache and recent chats",
        description="List or clear the prompt cache and the recent chats. Models are left alone.",
    )
    action = options.one_of("list", "clear")
    parser.add_argument("action", nargs="?", type=action, metavar="ACTION", help="list (default) or clear")
    parser.add_argument("--chats", action="store_true", help="also clear the recent chats and what was typed")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.action == "clear":
        _clear(with_chats=args.chats)
    else:
        _list_prompts()
        print()
        _list_chats()


def _list_prompts() -> None:
    from sfi_gguf.kv.prompt_cache import PromptCache

    entries = PromptCache(prompt_cache_folder()).entries() + PromptCache(eval_cache_folder()).entries()
    print(printable(f"Prompt cache: {size(sum(entry.n_bytes for entry in entries))} in {prompt_cache_folder()}"))
    if entries:
        rows = [(_date(e.used), f"{e.n_tokens:,}", size(e.n_bytes), e.model or "(damaged)") for e in entries]
        print_table([("USED", "TOKENS", "SIZE", "MODEL"), *rows], right={1, 2})


def _list_chats() -> None:
    from sfi_gguf.chat import storage
    from sfi_gguf.cli.repl import recent
    from sfi_gguf.cli.repl.slash import last_question

    print(printable(f"Recent chats: {size(_bytes_in(recent.folder()))} in {recent.folder()}"))
    rows = []
    for path in recent.chats():
        with suppress(OSError, StateError):
            asked = [str(m.get("content")) for m in storage.read(path).messages if m["role"] == "user"]
            first = shortened(last_question("".join(asked[:1])), 40)
            rows.append((_date(path.stat().st_mtime), path.parent.name, first))
    if rows:
        print_table([("USED", "NAME FOR --load", "FIRST QUESTION"), *rows])


def _clear(*, with_chats: bool) -> None:
    from sfi_gguf.chat.storage import kv_path
    from sfi_gguf.cli.repl import recent
    from sfi_gguf.kv.prompt_cache import PromptCache

    freed = PromptCache(prompt_cache_folder()).clear() + PromptCache(eval_cache_folder()).clear()
    freed += _bytes_in(recent.folder())
    for path in recent.chats():
        kv_path(path).unlink(missing_ok=True)
    if with_chats and recent.folder().exists():
        shutil.rmtree(recent.folder())
    kept = " The messages of recent chats are kept; --chats clears those too." if recent.chats() else ""
    print(f"Freed {size(freed - _bytes_in(recent.folder()))}.{kept}")


def _bytes_in(folder: Path) -> int:
    sizes = {}
    for path in folder.rglob("*"):
        with suppress(OSError):
            if path.is_file():
                sizes[path.stat().st_ino or path] = path.stat().st_size  # chats can share a KV file
    return sum(sizes.values())


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
