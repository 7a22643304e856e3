"""The model of a chat, which /model can change."""

import argparse
import copy
import difflib
import os
import re
from collections.abc import Iterable

from sfi_gguf.chat.model import Model
from sfi_gguf.cli.model_options import OWN_FLAGS, open_model
from sfi_gguf.cli.repl.recent import MODEL_FLAGS
from sfi_gguf.cli.terminal import download_bar, note
from sfi_gguf.errors import InputError
from sfi_gguf.models import find_local, local_models, resolve
from sfi_gguf.policy import SfiConfig


def in_full(name: str, presets: Iterable[str]) -> str:
    """`granite` is enough where it opens nothing else, and just one model's name starts so."""
    if not re.fullmatch(r"[\w.-]{4,100}", name) or os.path.lexists(name) or find_local(name):
        return name
    found = [each.name for each in local_models() if each.name.rpartition("/")[2].lower().startswith(name.lower())]
    if not found and (close := difflib.get_close_matches(name, presets, n=1, cutoff=0.8)) and close != [name]:
        raise InputError(f"there is no model or preset {name}; did you mean {close[0]}?")
    if len(found) != 1:
        return name
    note(f"using {found[0]}")
    return found[0]


def _open(args: argparse.Namespace, name: str | None) -> Model:
    return open_model(
        args, name, sfi=SfiConfig() if args.attention == "dense" else None
    )  # so that /attention can switch


class Models:
    def __init__(self, args: argparse.Namespace, name: str | None) -> None:
        self.args = args
        self.current = _open(args, name)

    def switch(self, name: str) -> argparse.Namespace:
        """The old one goes first, since the new one's context is sized by the free memory. So do its flags.

        Returns the flags as they were.
        """
        args, before = self.args, copy.copy(self.args)
        defaults = args.settings.by_command.get(args.command, {})
        new = argparse.Namespace(**vars(args) | args.before_preset)
        vars(new).update({flag: defaults.get(flag) for flag in MODEL_FLAGS} | dict.fromkeys(OWN_FLAGS))
        name = in_full(args.settings.take(name, new, args.given - {*MODEL_FLAGS, *OWN_FLAGS}), args.settings.presets)
        if new.no_history and not args.no_history:
            raise InputError(f"{new.preset} keeps no history, and this chat does; start `sfi-gguf chat {new.preset}`")
        new.no_history, new.no_cache = args.no_history, args.no_cache or new.no_cache
        with download_bar() as on_download:
            resolve(name, on_download)
        self.current.close()
        try:
            self.current = _open(new, name)
        except BaseException:
            self.current = _open(args, self.current.name)
            raise
        vars(args).update(vars(new))
        return before

    def close(self) -> None:
        self.current.close()
