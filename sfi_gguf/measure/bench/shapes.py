"""Random-weight Q4_0 models with the shapes of real ones. Speed does not depend on what the weights hold."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

Dims = dict[str, tuple[int, ...]]  # by tensor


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
    window: int = 0  # of the layers that are not global
    global_every: int = 1  # layers; the others have a window or a delta net
    delta_heads: int = 0
    experts: int = 0
    experts_used: int = 0

    def is_delta(self, layer: int) -> bool:
        return self.delta_heads > 0 and (layer + 1) % self.global_every != 0


SHAPES = {
    "qwen3-0.6b": Shape(architecture="qwen3", layers=28, width=1024, feed_forward=3072, heads=16),
    "qwen3-4b": Shape(architecture="qwen3", layers=36, width=2560, feed_forward=9728, heads=32),
    "llama-8b": Shape(
        architecture="llama", layers=32, width=4096, feed_forward=14336, heads=32, vocabulary=128_256, tied=False
    ),
    "qwen3.5-4b": Shape(architecture="qwen35", layers=32, width=2560, feed_forward=9216, heads=16, kv_heads=4,
                        head_size=256, vocabulary=248_320, global_every=4, delta_heads=32),
    "gemma3-4b": Shape(architecture="gemma3", layers=34, width=2560, feed_forward=10240, heads=8, kv_heads=4,
                       head_size=256, vocabulary=262_208, global_every=6, window=1024),
    "granite-3b-a800m": Shape(architecture="granitemoe", layers=32, width=1536, feed_forward=512, heads=24,
                              head_size=64, vocabulary=49_152, experts=40, experts_used=8),
}  # fmt: skip
_DELTA_SIZE, _DELTA_CONV = 128, 4  # a delta net's head, and its convolution; it has half as many heads for keys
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
    _add_family(writer, shape)
    _add_vocabulary(writer, text, shape.vocabulary)

    tensors = _tensor_shapes(shape)
    for name, dims in tensors.items():
        if _is_f32(name, dims):
            writer.add_tensor_info(name, dims, np.dtype(np.float32), 4 * math.prod(dims))
        else:
            in_bytes = (*dims[:-1], dims[-1] // _BLOCK_VALUES * _BLOCK_BYTES)
            writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), _Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for name, dims in tensors.items():
        writer.write_tensor_data(_random_tensor(rng, shape, name, dims))
    writer.close()
    return path


def _add_family(writer: gguf.GGUFWriter, s: Shape) -> None:
    if s.window:
        writer.add_sliding_window(s.window)
        writer.add_uint32(f"{s.architecture}.attention.sliding_window_pattern", s.global_every)
    if s.experts:
        writer.add_expert_count(s.experts)
        writer.add_expert_used_count(s.experts_used)
        writer.add_logit_scale(1.0)
    if s.delta_heads:
        writer.add_uint32(f"{s.architecture}.full_attention_interval", s.global_every)
        writer.add_rope_dimension_count(s.head_size // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(_DELTA_CONV)
        writer.add_ssm_state_size(_DELTA_SIZE)
        writer.add_ssm_time_step_rank(s.delta_heads)
        writer.add_ssm_group_count(s.delta_heads // 2)
        writer.add_ssm_inner_size(s.delta_heads * _DELTA_SIZE)


def _tensor_shapes(s: Shape) -> Dims:
    tensors: Dims = {"token_embd": (s.vocabulary, s.width), "output_norm": (s.width,)}
    if not s.tied:
        tensors["output"] = (s.vocabulary, s.width)
    for i in range(s.layers):
        layer = {"attn_norm": (s.width,), **(_delta(s) if s.is_delta(i) else _attention(s)), **_feed_forward(s)}
        tensors |= {f"blk.{i}.{name}": dims for name, dims in layer.items()}
    return {name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight": dims for name, dims in tensors.items()}


def _attention(s: Shape) -> Dims:
    q, kv = s.heads * s.head_size, s.kv_heads * s.head_size
    layer: Dims = {
        "attn_q": (2 * q if s.delta_heads else q, s.width),  # with a gate
        "attn_k": (kv, s.width),
        "attn_v": (kv, s.width),
        "attn_output": (s.width, q),
    }
    if s.architecture in ("qwen3", "qwen35", "gemma3"):
        layer |= {"attn_q_norm": (s.head_size,), "attn_k_norm": (s.head_size,)}
    return layer


def _delta(s: Shape) -> Dims:
    values = s.delta_heads * _DELTA_SIZE
    return {
        "attn_qkv": (2 * values, s.width),
        "attn_gate": (values, s.width),
        "ssm_conv1d": (2 * values, _DELTA_CONV),
        "ssm_alpha": (s.delta_heads, s.width),
        "ssm_beta": (s.delta_heads, s.width),
        "ssm_dt.bias": (s.delta_heads,),
        "ssm_a": (s.delta_heads,),
        "ssm_norm": (_DELTA_SIZE,),
        "ssm_out": (s.width, values),
    }


def _feed_forward(s: Shape) -> Dims:
    suffix, each = ("_exps", (s.experts,)) if s.experts else ("", ())
    layer: Dims = {
        "post_attention_norm" if s.delta_heads else "ffn_norm": (s.width,),
        f"ffn_gate{suffix}": (*each, s.feed_forward, s.width),
        f"ffn_up{suffix}": (*each, s.feed_forward, s.width),
        f"ffn_down{suffix}": (*each, s.width, s.feed_forward),
    }
    if s.experts:
        layer["ffn_gate_inp"] = (s.experts, s.width)
    if s.architecture == "gemma3":
        layer |= {"post_attention_norm": (s.width,), "post_ffw_norm": (s.width,)}
    return layer


def _is_f32(name: str, dims: tuple[int, ...]) -> bool:
    """As in real files."""
    return len(dims) == 1 or "ffn_gate_inp" in name or "ssm_conv1d" in name


def _random_tensor(rng: np.random.Generator, shape: Shape, name: str, dims: tuple[int, ...]) -> np.ndarray:
    gain = shape.sharpness if re.search(r"attn_q(_norm)?\.", name) else 1.0  # a query norm undoes its matrix's gain
    if len(dims) == 1:
        return np.full(dims, -0.1 if name.endswith("ssm_a") else gain, np.float32)
    if _is_f32(name, dims):
        return rng.standard_normal(dims, np.float32) * np.float32(dims[-1] ** -0.5)
    return _random_matrix(rng, gain, math.prod(dims[:-1]), dims[-1])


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
