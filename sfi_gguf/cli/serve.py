"""`sfi-gguf serve`: OpenAI's API, for assistants, editors and agents."""

import argparse
import importlib.util
import logging
import os
import signal
import sys

from sfi_gguf.cli import options
from sfi_gguf.cli.model_options import add_model_options, add_reply_options, open_model, reply_options
from sfi_gguf.cli.terminal import tell
from sfi_gguf.errors import InputError


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="serve a model with OpenAI's API",
        description="Serve one model with OpenAI's API. The options for replies apply where a request gives none.",
    )
    add = parser.add_argument_group("the server").add_argument
    add("--host", type=options.non_blank, default="127.0.0.1", metavar="H",
        help="where to listen (default: 127.0.0.1, this machine only)")  # fmt: skip
    add("--port", type=options.int_between(0, 65535), default=8080, metavar="P", help="0 picks one (default: 8080)")
    add("--api-key", metavar="KEY", help="what clients must send; needed beyond loopback (default: $SFI_GGUF_API_KEY)")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help="a web origin that may use the server")
    add("--allow-host", action="append", default=[], metavar="NAME", help="another name by which clients call it")
    add("--ignore-field", action="append", default=[], metavar="NAME", help="a request field to drop, not refuse")
    add("--queue", type=options.int_between(0, 1024), default=16, metavar="N",
        help="requests that may wait for the model (default: 16)")  # fmt: skip
    add_model_options(parser)
    add_reply_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise InputError('serve needs the server extra: pip install "sfi-gguf[server]", or ".[server]" in a clone')

    from sfi_gguf.server import Server, Settings, listen

    settings = Settings(
        host=args.host,
        port=args.port,
        api_key=(os.environ.get("SFI_GGUF_API_KEY") or None) if args.api_key is None else args.api_key,
        hosts=args.allow_host,
        origins=[origin.lower().removesuffix("/") for origin in args.allow_origin],
        ignored=args.ignore_field,
        queue=args.queue,
        defaults=reply_options(args),
    )
    logging.getLogger("sfi_gguf.server").setLevel(logging.INFO)
    with listen(settings) as listener, open_model(args) as model:
        server = Server(model, listener, settings)
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the model is closed
        try:
            tell(f"Serving {model.name} at {server.url}/v1, with a context of {model.n_ctx:,} tokens. Ctrl-C stops.")
            server.run()
        finally:
            signal.signal(signal.SIGTERM, previous)
