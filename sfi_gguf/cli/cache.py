"""`sfi-gguf cache`: what is kept on disk, and how to be rid of it."""

import argparse
import shutil
import time
from contextlib import suppress

from sfi_gguf.cli import options
from sfi_gguf.cli.model_options import eval_cache_folder, prompt_cache_folder
from sfi_gguf.cli.terminal import print_table, printable, size


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "cache",
        help="list or clear the prompt cache and the chats",
        description="List or clear the prompt cache and the chats. Models are left alone.",
    )
    action = options.one_of("list", "clear")
    parser.add_argument("action", nargs="?", type=action, metavar="ACTION", help="list (default) or clear")
    parser.add_argument("--chats", action="store_true", help="also delete all chats, and what was typed")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.action == "clear":
        _clear(with_chats=args.chats)
    else:
        _list_prompts()
        print()
        _list_chats()
        _list_leftovers()


def _list_prompts() -> None:
    from sfi_gguf.engine.prompt_cache import PromptCache

    entries = PromptCache(prompt_cache_folder()).entries() + PromptCache(eval_cache_folder()).entries()
    print(printable(f"Prompt cache: {size(sum(entry.n_bytes for entry in entries))} in {prompt_cache_folder()}"))
    if entries:
        rows = [(_date(e.used), f"{e.n_tokens:,}", size(e.n_bytes), e.model or "(damaged)") for e in entries]
        print_table([("USED", "TOKENS", "SIZE", "MODEL"), *rows], right={1, 2})


def _list_chats() -> None:
    from sfi_gguf.cli.leftovers import bytes_in
    from sfi_gguf.cli.repl import recent

    print(printable(f"Chats: {size(bytes_in(recent.folders()))} in {recent.folder()}"))
    rows = []
    for path in recent.chats():
        with suppress(OSError):
            rows.append((recent.last_used(path), path.parent.name, recent.title(path)))
    if rows:
        print_table([("USED", "NAME FOR --load AND rm", "TITLE"), *rows])


def _list_leftovers() -> None:
    from sfi_gguf.cli import leftovers

    if sizes := leftovers.sizes():
        print(f"\nUnfinished files of killed runs: {len(sizes):,}, {size(sum(sizes))}; `cache clear` removes them")


def _clear(*, with_chats: bool) -> None:
    from sfi_gguf.chat.storage import kv_path
    from sfi_gguf.cli import leftovers
    from sfi_gguf.cli.repl import recent
    from sfi_gguf.engine.prompt_cache import PromptCache

    folders, freed = [prompt_cache_folder(), *recent.folders()], sum(leftovers.sizes())
    leftovers.remove()
    freed += leftovers.bytes_in(folders)
    for folder in (prompt_cache_folder(), eval_cache_folder()):
        PromptCache(folder).clear()
    for path in recent.chats():
        kv_path(path).unlink(missing_ok=True)
    for folder in recent.folders():
        if with_chats and folder.exists():
            with recent.lock():
                shutil.rmtree(folder)
    kept = " The messages of chats are kept; --chats clears those too." if recent.chats() else ""
    print(f"Freed {size(max(freed - leftovers.bytes_in(folders), 0))}.{kept}")


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
