"""Loads a model for a measurement, refusing a depth that cannot fit before anything large is allocated."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType
from jinja2 import TemplateError

from sfi_gguf.engine import Llama, backend
from sfi_gguf.errors import InputError, ModelError, SfiError
from sfi_gguf.kv.footprint import kv_bytes_per_token, n_heads, ram
from sfi_gguf.models import Header

_WITH_PACKED_ROWS = 1.1
_HEADROOM = 1 << 30  # bytes for compute buffers and Python


def load(path: Path, *, threads: int | None = None, kv_type: str = "f16", **options: Any) -> Llama:
    """A quiet `Llama`, or a ModelError with the cause."""
    kv = GGMLQuantizationType[kv_type.upper()]
    backend.start()
    with backend.logged() as errors, _unannounced():
        try:
            return Llama(
                str(path), verbose=False, n_threads=threads, n_threads_batch=threads, type_k=kv, type_v=kv, **options
            )
        except SfiError:
            raise
        except TemplateError as error:
            raise ModelError(f"the chat template in {path} is not valid Jinja ({error}); get another copy") from error
        except ValueError as error:
            cause = backend.cause(errors or [str(error)])
            raise ModelError(
                f"llama.cpp cannot load {path} ({cause}); try another model or a smaller --depth"
            ) from error


@contextmanager
def _unannounced() -> Iterator[None]:
    """A measurement refuses a model that SFI does not cover, and gives the reason then."""
    log = logging.getLogger("sfi_gguf")
    was, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was


def check_memory(header: Header, depth: int, *, n_contexts: int = 1, stock_batch: int = 0) -> None:
    """Raises InputError where the caches would not fit.

    Stock without flash attention also holds a logit for each row, head and token of a batch of `stock_batch`.
    """
    logits = 4 * stock_batch * n_heads(header)
    per_token = max(_WITH_PACKED_ROWS * n_contexts * kv_bytes_per_token(header), kv_bytes_per_token(header) + logits)
    available = ram().available
    # Weights are mapped, so a model larger than memory runs.
    free = max(available - header.n_bytes - _HEADROOM, available // 8 - _HEADROOM, 0)
    if depth * per_token > free:
        raise InputError(
            f"{depth:,} tokens need {depth * per_token / 1e9:,.1f} GB beside the model, and {free / 1e9:,.1f} GB is "
            f"free, enough for {int(free / per_token):,}; use a smaller --depth"
        )
