"""`sfi-gguf serve`: models over HTTP, for assistants, editors and agents."""

from __future__ import annotations

import argparse
import importlib.util
import logging
import os
import signal
import sys
import time
from contextlib import closing

from sfi_gguf.cli import options
from sfi_gguf.cli.model_options import add_model_options, add_reply_options, reply_options
from sfi_gguf.cli.terminal import tell
from sfi_gguf.errors import InputError


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="serve models to OpenAI's, Anthropic's and Ollama's clients",
        description="Serve the models of `sfi-gguf list` with the APIs of OpenAI, Anthropic, Ollama and llama-server. "
        "MODEL is loaded at once, and takes the requests that name none of those. "
        "The options for replies apply where a request gives none.",
    )
    add = parser.add_argument_group("the server").add_argument
    add("--host", type=options.non_blank, default="127.0.0.1", metavar="H",
        help="where to listen (default: 127.0.0.1, this machine only)")  # fmt: skip
    add("--port", type=options.int_between(0, 65535), default=8080, metavar="P", help="0 picks one (default: 8080)")
    add("--api-key", metavar="KEY", help="what clients must send; needed beyond loopback (default: $SFI_GGUF_API_KEY)")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help="a web origin that may use the server")
    add("--allow-host", action="append", default=[], metavar="NAME", help="another name by which clients call it")
    add("--ignore-field", action="append", default=[], metavar="NAME", help="a request field to drop, not refuse")
    add("-np", "--parallel", type=options.or_default(options.int_between(1, 64), "-1"), metavar="N",
        help="requests that run at once, each with the whole context (default: 4)")  # fmt: skip
    add("--queue", type=options.int_between(0, 1024), default=16, metavar="N",
        help="requests that may wait for the model (default: 16)")  # fmt: skip
    add("--embedding-model", type=options.non_blank, metavar="MODEL", help="for embeddings, where a request names none")
    add("--keep-alive", type=options.duration, metavar="TIME",
        help="unload a model that has been idle for so long; -1 is never (default: 30m, but MODEL stays)")  # fmt: skip
    add_model_options(parser, "none")
    add_reply_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise InputError('serve needs the server extra: pip install "sfi-gguf[server]", or ".[server]" in a clone')

    from sfi_gguf.cli.offers import Offers
    from sfi_gguf.runtime import host
    from sfi_gguf.server import Models, Server, Settings, listen

    settings = Settings(
        host=args.host,
        port=args.port,
        api_key=(os.environ.get("SFI_GGUF_API_KEY") or None) if args.api_key is None else args.api_key,
        hosts=args.allow_host,
        origins=[origin.lower().removesuffix("/") for origin in args.allow_origin],
        ignored=args.ignore_field,
        queue=args.queue,
        keep_alive=args.keep_alive,
        defaults=reply_options(args),
    )
    log = logging.getLogger("sfi_gguf.server")
    host.map_large_blocks()
    with listen(settings) as listener:  # a port in use is known before a model is loaded
        offers = Offers(args)
        with closing(Models(settings, offers.chat, offers.embedding, offers.listed, offers.cache)) as models:
            # The embedding model first, so that the other's context is sized for the memory that it leaves.
            services = [models.load(offer) for offer in (offers.embedding, offers.chat) if offer]
            server = Server(models, listener)
            log.setLevel(logging.INFO)
            log.addFilter(_with_time)
            previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the models are closed
            try:
                if offers.chat:
                    name, n_ctx = offers.chat.name, services[-1].model.n_ctx
                    tell(f"Serving {name} at {server.url}/v1, with a context of {n_ctx:,} tokens. Ctrl-C stops.")
                else:
                    tell(f"Serving at {server.url}/v1. A request names a model from `sfi-gguf list`. Ctrl-C stops.")
                    if not offers.listed():
                        tell("There is none yet: `sfi-gguf pull` gets one, and the server need not be started again.")
                server.run()
            finally:
                signal.signal(signal.SIGTERM, previous)
                log.removeFilter(_with_time)


def _with_time(record: logging.LogRecord) -> bool:
    record.msg = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {record.msg}"
    return True
