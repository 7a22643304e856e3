"""The model of a chat, which /model can change."""

import argparse
import copy
import os
import re

from sfi_gguf.cli.model_options import OWN_FLAGS, open_model
from sfi_gguf.cli.repl.recent import MODEL_FLAGS
from sfi_gguf.cli.terminal import download_bar, note
from sfi_gguf.models import find_local, local_models, resolve
from sfi_gguf.policy import SfiConfig


def in_full(name: str) -> str:
    """`granite` is enough where it opens nothing else, and just one model's name starts so."""
    if not re.fullmatch(r"[\w.-]{4,100}", name) or os.path.lexists(name) or find_local(name):
        return name
    found = [each.name for each in local_models() if each.name.rpartition("/")[2].lower().startswith(name.lower())]
    if len(found) != 1:
        return name
    note(f"using {found[0]}")
    return found[0]


class Models:
    def __init__(self, args: argparse.Namespace, name: str | None) -> None:
        self.args = args
        self._sfi = SfiConfig() if args.attention == "dense" else None  # so that /attention can switch
        self.current = open_model(args, name, sfi=self._sfi)

    def switch(self, name: str) -> argparse.Namespace:
        """The old one goes first, since the new one's context is sized by the free memory. So do its flags.

        Returns the flags as they were.
        """
        args, before = self.args, copy.copy(self.args)
        defaults = args.settings.by_command.get(args.command, {})
        new = argparse.Namespace(**vars(args) | args.before_preset)
        vars(new).update({flag: defaults.get(flag) for flag in MODEL_FLAGS} | dict.fromkeys(OWN_FLAGS))
        name = in_full(args.settings.take(name, new))
        with download_bar() as on_download:
            resolve(name, on_download)
        self.current.close()
        try:
            self.current = open_model(new, name, sfi=self._sfi)
        except BaseException:
            self.current = open_model(args, self.current.name, sfi=self._sfi)
            raise
        vars(args).update(vars(new))
        return before

    def close(self) -> None:
        self.current.close()
