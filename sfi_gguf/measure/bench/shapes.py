"""Random-weight Q4_0 models with the shapes of real ones. Speed does not depend on what the weights hold."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np


@dataclass(frozen=True, kw_only=True)
class Shape:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 151_936
    tied: bool = True  # the output matrix is the embedding matrix
    sharpness: float = 1.3  # the spread of attention's logits. With this, the scout reads as much as in a real model


SHAPES = {
    "qwen3-0.6b": Shape(architecture="qwen3", layers=28, width=1024, feed_forward=3072, heads=16),
    "qwen3-4b": Shape(architecture="qwen3", layers=36, width=2560, feed_forward=9728, heads=32),
    "llama-8b": Shape(
        architecture="llama", layers=32, width=4096, feed_forward=14336, heads=32, vocabulary=128_256, tied=False
    ),
}
_Q4_0 = gguf.GGMLQuantizationType.Q4_0
_BLOCK_VALUES, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[_Q4_0]
_NIBBLE_SPREAD = 4.6  # the standard deviation of a uniform nibble


def write_model(path: Path, shape: Shape, text: str) -> Path:
    """Its vocabulary is made from `text`, which then has about as many tokens a sentence as under a real one."""
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_context_length(1 << 20)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    _add_vocabulary(writer, text, shape.vocabulary)

    tensors = _tensor_shapes(shape)
    for name, dims in tensors.items():
        if len(dims) == 1:
            writer.add_tensor_info(name, dims, np.dtype(np.float32), 4 * dims[0])
        else:
            row_bytes = dims[1] // _BLOCK_VALUES * _BLOCK_BYTES
            writer.add_tensor_info(name, (dims[0], row_bytes), np.dtype(np.uint8), dims[0] * row_bytes, _Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for name, dims in tensors.items():
        gain = shape.sharpness if "attn_q" in name else 1.0  # a query norm undoes its matrix's gain, and has its own
        data = np.full(dims, gain, np.float32) if len(dims) == 1 else _random_matrix(rng, gain, *dims)
        writer.write_tensor_data(data)
    writer.close()
    return path


def _tensor_shapes(s: Shape) -> dict[str, tuple[int, ...]]:
    q, kv = s.heads * s.head_size, s.kv_heads * s.head_size
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (s.width,),
        "attn_q": (q, s.width),
        "attn_k": (kv, s.width),
        "attn_v": (kv, s.width),
        "attn_output": (s.width, q),
        "ffn_norm": (s.width,),
        "ffn_gate": (s.feed_forward, s.width),
        "ffn_up": (s.feed_forward, s.width),
        "ffn_down": (s.width, s.feed_forward),
    }
    if s.architecture == "qwen3":
        layer |= {"attn_q_norm": (s.head_size,), "attn_k_norm": (s.head_size,)}
    tensors: dict[str, tuple[int, ...]] = {"token_embd": (s.vocabulary, s.width), "output_norm": (s.width,)}
    if not s.tied:
        tensors["output"] = (s.vocabulary, s.width)
    tensors |= {f"blk.{i}.{name}": dims for i in range(s.layers) for name, dims in layer.items()}
    return {f"{name}.weight": dims for name, dims in tensors.items()}


def _random_matrix(rng: np.random.Generator, gain: float, rows: int, columns: int) -> np.ndarray:
    """Scaled to keep activations near `gain`, with scales of both signs because nibbles average -0.5."""
    blocks = rng.integers(0, 256, (rows * columns // _BLOCK_VALUES, _BLOCK_BYTES), np.uint8)
    scales = rng.choice(np.array([-1, 1], np.float16), len(blocks)) * np.float16(gain * columns**-0.5 / _NIBBLE_SPREAD)
    blocks[:, :2] = scales[:, None].view(np.uint8)
    return blocks.reshape(rows, -1)


def _add_vocabulary(writer: gguf.GGUFWriter, text: str, size: int) -> None:
    """SentencePiece merges pairs, so a word is reached through its prefixes. Those that start a word merge first."""
    special = ["<unk>", "<s>", "</s>"]
    byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    words = dict.fromkeys(re.findall(r"▁?[^\W\d_]{1,20}|[^\w\s]", text.replace(" ", "▁")))
    prefixes = dict.fromkeys(word[:end] for word in words for end in range(1, len(word) + 1))
    pieces = [*special, *byte_pieces, *prefixes][:size]
    pieces += [f"<unused{i}>" for i in range(size - len(pieces))]

    kinds = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.CONTROL, *[gguf.TokenType.BYTE] * 256]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_scores([0.0 if piece.startswith("▁") else -1.0 for piece in pieces])
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (size - len(kinds)))
