"""`sfi-gguf serve`: a model over HTTP, for assistants, editors and agents."""

from __future__ import annotations

import argparse
import importlib.util
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from sfi_gguf.cli import options
from sfi_gguf.cli.model_options import add_model_options, add_reply_options, open_model, reply_options
from sfi_gguf.cli.terminal import download_bar, tell
from sfi_gguf.errors import InputError

if TYPE_CHECKING:
    from sfi_gguf.engine.embedding import Embedder


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="serve a model to OpenAI's, Anthropic's and Ollama's clients",
        description="Serve one model with the APIs of OpenAI, Anthropic, Ollama and llama-server. "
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
    add("--embedding-model", type=options.non_blank, metavar="MODEL", help="a second model, for embeddings")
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
    log = logging.getLogger("sfi_gguf.server")
    log.setLevel(logging.INFO)
    # The embedding model first, so that the other's context is sized for the memory that it leaves.
    with listen(settings) as listener, _open_embedder(args) as embedder, open_model(args) as model:
        server = Server(model, listener, settings, embedder=embedder)
        log.addFilter(_with_time)
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the model is closed
        try:
            tell(f"Serving {model.name} at {server.url}/v1, with a context of {model.n_ctx:,} tokens. Ctrl-C stops.")
            server.run()
        finally:
            signal.signal(signal.SIGTERM, previous)
            log.removeFilter(_with_time)


@contextmanager
def _open_embedder(args: argparse.Namespace) -> Iterator[Embedder | None]:
    from sfi_gguf.engine.embedding import Embedder
    from sfi_gguf.models import check_model, resolve
    from sfi_gguf.runtime.host import default_threads

    if args.embedding_model is None:
        yield None
        return
    with download_bar() as on_download:
        path = resolve(args.embedding_model, on_download)
    check_model(path)
    with closing(Embedder(path, args.threads or default_threads())) as embedder:
        yield embedder


def _with_time(record: logging.LogRecord) -> bool:
    record.msg = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {record.msg}"
    return True
