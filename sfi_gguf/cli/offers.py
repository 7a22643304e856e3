"""The models that `serve` offers: those of its command line, the presets, and what `sfi-gguf list` has."""

from __future__ import annotations

import argparse
import copy
import functools
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sfi_gguf.chat.model import Model, responder_of
from sfi_gguf.cli import model_options
from sfi_gguf.cli.model_options import OWN_FLAGS, open_model, reply_options, system_message
from sfi_gguf.cli.terminal import download_bar
from sfi_gguf.engine.prompt_cache import PromptCache
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.models import find_local, local_models, resolve
from sfi_gguf.models.locate import fetch, presets_of, projector_of
from sfi_gguf.models.presets import Presets
from sfi_gguf.server.offers import Offer, name_of


class Offers:
    """The command line's models are downloaded now, if need be. No other ever is."""

    def __init__(self, args: argparse.Namespace) -> None:
        own = copy.copy(args)
        if not (name := model_options.model_name(args)) and args.default_model:
            name = args.settings.take(args.default_model, own, args.given)
        if not name and (flags := [flag for flag in OWN_FLAGS if flag in args.given]):
            raise InputError(f"--{flags[0].replace('_', '-')} is for one model; name that as MODEL, or make a preset")
        # What another model starts from: the flags and the settings, but not those of this one's preset.
        self._shared = argparse.Namespace(**args.before_preset | dict.fromkeys(OWN_FLAGS))
        self._given = args.given - set(OWN_FLAGS)
        self.cache = None if args.no_cache else PromptCache(model_options.prompt_cache_folder())
        self.chat = self._fetched(name, own) if name else None
        self.embedding = None
        if args.embedding_model:
            plain = argparse.Namespace(**vars(self._shared) | {"gpu_layers": 0, "ctx_size": None, "no_cache": True})
            offer = self._fetched(args.settings.take(args.embedding_model, plain), plain)
            if not offer.embeds:
                raise ModelError(f"{offer.name} is not an embedding model; give one, such as nomic-embed-text")
            self.embedding = offer

    def listed(self) -> list[Offer]:
        presets, offers = self._shared.settings.presets, []
        for name in [*presets, *(each.name for each in local_models() if each.name != str(each.path))]:
            args = copy.copy(self._shared)
            with suppress(ModelError):  # it is not on disk
                offers.append(self._offer(args.settings.take(name, args, self._given), args))
        return offers

    def _fetched(self, name: str, args: argparse.Namespace) -> Offer:
        with download_bar() as on_download:
            resolve(name, on_download)
            for other in filter(None, (args.lora, args.draft_model)):
                fetch(other, on_download)
        return self._offer(name, args)

    def _offer(self, name: str, args: argparse.Namespace) -> Offer:
        path = _on_disk(name)
        return Offer(
            args.preset or name_of(str(path.absolute()) if os.path.exists(os.path.expanduser(name)) else name, path),  # noqa: PTH110, PTH111
            path.absolute(),
            functools.partial(_open, name, args),
            is_plain=not (args.preset or args.lora) and presets_of(name) == Presets(),
            n_ctx=args.ctx_size,
            defaults=reply_options(args),
            can_see=not args.no_mmproj and bool(args.mmproj or projector_of(name)),
        )


def _on_disk(name: str) -> Path:
    if not (path := find_local(name)):
        raise ModelError(f"{name} is not on disk; get it with `sfi-gguf pull`")
    return path


def _open(name: str, args: argparse.Namespace) -> Model:
    for each in filter(None, (name, args.lora, args.draft_model)):
        _on_disk(each)
    system, model = system_message(args), open_model(args, name)
    if system is not None:
        responder_of(model).presets = replace(responder_of(model).presets, system=system)
    return model
