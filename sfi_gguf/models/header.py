"""Reads a GGUF header. `gguf.GGUFReader` builds an array for every token, which takes seconds; this does not."""

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, LlamaFileType

_STRING, _ARRAY = 8, 9
_TOKENS = "tokenizer.ggml.tokens"
_POSITIONS = "position_embd.weight"
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LONGEST_KEPT_ARRAY = 1024  # keeps per-layer lists, drops per-token ones
_LONGEST_TOKEN = 1 << 16  # bytes that are kept of one, whose length may be damaged
_BLOCKS = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}  # (values, bytes) in a block
_WITH_HEADS = (
    "cohere2moe", "glm4moe", "hy_v3", "mellum", "mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next",
    "qwen4exp", "step35",
)  # fmt: skip


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # without lists of strings and per-token lists
    n_tensors: int
    n_bytes: int  # the size of the complete file; for `check_model`'s result, of all parts
    n_parameters: int = 0
    tokens: Sequence[bytes] = field(default=(), repr=False)
    has_position_weights: bool = False  # as BERT has; it then cannot read past its trained length
    has_draft_head: bool = False  # layers for multi-token prediction

    @property
    def drafts_for_itself(self) -> bool:
        """Other architectures' heads are in their files too, but llama.cpp cannot run them."""
        is_known = self.metadata["general.architecture"] in _WITH_HEADS
        return is_known and self.has_draft_head and bool(self.key("nextn_predict_layers"))

    @property
    def embeds(self) -> bool:
        """Whether it gives one vector for a text: by the mean, the first token or the last."""
        return self.key("pooling_type") in (1, 2, 3)

    @property
    def quantization(self) -> str:
        """Such as Q4_K_M, or empty if the file does not say."""
        kind = self.metadata.get("general.file_type")
        return next((each.name.partition("_")[2] for each in LlamaFileType if each == kind), "")

    @property
    def n_layers(self) -> int:
        return int(self.key("block_count") or 0)

    @property
    def trained_length(self) -> int:
        return int(self.key("context_length") or 4096)

    def key(self, name: str) -> Any:
        """One of the architecture's own keys, or None."""
        return self.metadata.get(f"{self.metadata['general.architecture']}.{name}")


def read_header(path: Path) -> Header:
    """Raises EOFError where the file ends inside its header, and ValueError where the header makes no sense."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(data)
        cursor.skip(8)  # magic and version
        n_tensors, n_keys = cursor.numbers("Q", 2)
        metadata = {}
        tokens: list[bytes] = []
        for _ in range(n_keys):
            key = cursor.string()
            if not key:
                raise ValueError("a key has no name")
            if (value := cursor.value(cursor.number("I"), tokens if key == _TOKENS else None)) is not None:
                metadata[key] = value
        named = [(cursor.string(), cursor.tensor()) for _ in range(n_tensors)]
        tensors, has_positions = [each for _, each in named], any(name == _POSITIONS for name, _ in named)
        has_head = any(name.endswith(".nextn.eh_proj.weight") for name, _ in named)
        data_bytes = max((end for _, end in tensors), default=0)
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment <= 0:
            raise ValueError(f"the alignment is {alignment!r}")
        padding = -cursor.at % alignment if n_tensors else 0
        n_bytes = cursor.at + padding + data_bytes
        return Header(metadata, n_tensors, n_bytes, sum(n for n, _ in tensors), tokens, has_positions, has_head)


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.at = 0

    def skip(self, n_bytes: int) -> int:
        start, self.at = self.at, self.at + n_bytes
        if self.at > len(self.data):
            raise EOFError
        return start

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{count}{code}", self.data, self.skip(count * struct.calcsize(code)))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def string(self) -> str:
        start = self.skip(self.number("Q"))
        return self.data[start : self.at].decode(errors="replace")

    def value(self, kind: int, strings: list[bytes] | None) -> Any:
        """None for a long list, or one of strings. Those are added to `strings`."""
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(_scalar(kind))
        kind, count = self.number("I"), self.number("Q")
        if kind == _STRING:
            self._strings(count, strings)
        elif count > _LONGEST_KEPT_ARRAY:
            self.skip(count * struct.calcsize(_scalar(kind)))
        else:
            return list(self.numbers(_scalar(kind), count))
        return None

    def tensor(self) -> tuple[int, int]:
        """Reads a tensor's entry after its name. Returns its number of values, and where they end in the data."""
        n_dims = self.number("I")
        if not 1 <= n_dims <= 4:
            raise ValueError(f"a tensor has {n_dims} dimensions")
        n_values = math.prod(self.numbers("Q", n_dims))
        block_values, block_bytes = _BLOCKS.get(self.number("I"), (1, 0))  # llama.cpp may know newer types
        return n_values, int(self.number("Q") + n_values // block_values * block_bytes)

    def _strings(self, count: int, kept: list[bytes] | None) -> None:
        # Half a million turns for a large vocabulary, so no method calls in the loop.
        length, data, at = struct.Struct("<Q").unpack_from, self.data, self.at
        try:
            for _ in range(count):
                start, at = at + 8, at + 8 + length(data, at)[0]
                if kept is not None:
                    kept.append(data[start : min(at, start + _LONGEST_TOKEN)])
        except (struct.error, OverflowError):
            raise EOFError from None
        self.skip(at - self.at)


def _scalar(kind: int) -> str:
    if kind not in _SCALARS:
        raise ValueError(f"a value has the unknown type {kind}")
    return _SCALARS[kind]
