"""`sfi-gguf pull`: get a model, and print where it is."""

import argparse
import os
import sys

from sfi_gguf.cli import options
from sfi_gguf.cli.terminal import download_bar, printable


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "pull",
        help="download a model and print its path",
        description="Download a model, and print its path as the last line. A repository without GGUF files is "
        "converted to the type after the colon, such as Q4_K_M, or else to Q8_0.",
    )
    parser.add_argument("name", metavar="NAME", help=options.MODEL_HELP)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from sfi_gguf.models import resolve
    from sfi_gguf.models.locate import fetch_projector, needs_download

    with download_bar() as on_download:
        was_here = not needs_download(args.name)
        path = str(resolve(args.name, on_download).absolute())
        if was_here:
            fetch_projector(args.name, on_download)
    if sys.stdout.isatty():
        print(printable(path))
    else:  # a script needs the exact name
        sys.stdout.buffer.write(os.fsencode(path + os.linesep))
