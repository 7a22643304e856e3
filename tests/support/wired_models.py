"""One-layer models with weights set by construction, so that a test knows what a correct server must answer."""

import gguf
import numpy as np
from tiny_models import CHAT_TEMPLATE

MARKERS = [chr(0x4E00 + i) for i in range(250)]
MIXED, NO_MARKER = "✗", "∅"

_CONTROL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_BASE = [*_CONTROL, *(f"<0x{byte:02X}>" for byte in range(256))]
_WIDTH, _HEADS, _N_FF = 256, 4, 32


def write_marker_model(path, keys=()):
    """Greedily and without end, it repeats the one marker in its KV cache. With two there, it writes MIXED.

    Each marker has a dimension of its own, and attention averages over all rows, so a single foreign row shows.
    `keys` are further whole numbers for its metadata.
    """
    n = len(MARKERS)
    embedding, output = np.zeros((2, len(_BASE) + n + 2, _WIDTH), np.float32)
    embedding[:, -1] = 1
    embedding[len(_BASE) : -2, :n] = output[len(_BASE) : -2, :n] = np.eye(n)
    output[-2, :n] = 0.99  # below the only marker's logit, and above either one's where there are two
    output[-1, -1] = 1e-7
    return _write(path, [*MARKERS, MIXED, NO_MARKER], embedding, output, np.eye(_WIDTH), CHAT_TEMPLATE, keys)


def write_script_model(path, pieces, template):
    """To any prompt it answers with `pieces`, a token each, and stops. They must be distinct."""
    n = len(pieces)
    embedding, output = np.zeros((2, len(_BASE) + n, _WIDTH), np.float32)
    embedding[: len(_BASE), 0] = 1
    embedding[len(_BASE) :, 1 : n + 1] = np.eye(n)
    output[len(_BASE) :, :n] = 4 * np.eye(n) + 2 * np.eye(n, k=-1)  # it skips a piece that a grammar refuses
    output[_BASE.index("<|im_end|>"), n] = 4
    return _write(path, pieces, embedding, output, np.zeros((_WIDTH, _WIDTH)), template)


def _write(path, pieces, embedding, output, values, template, keys=()):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(1 << 17)
    writer.add_block_count(1)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_N_FF)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    kind = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*_BASE, *(piece.replace(" ", "▁") for piece in pieces)])
    writer.add_token_types([kind.UNKNOWN, *[kind.CONTROL] * 4, *[kind.BYTE] * 256, *[kind.NORMAL] * len(pieces)])
    writer.add_token_scores([0.0] * len(embedding))
    writer.add_add_space_prefix(False)
    writer.add_eos_token_id(_BASE.index("<|im_end|>"))
    writer.add_chat_template(template)
    for key, value in dict(keys).items():
        writer.add_uint32(key, value)
    tensors = {"token_embd": embedding, "output": output, "blk.0.attn_v": values, "blk.0.attn_output": np.eye(_WIDTH)}
    tensors |= {name: np.ones(_WIDTH) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    tensors |= {f"blk.0.attn_{name}": np.zeros((_WIDTH, _WIDTH)) for name in "qk"}
    tensors |= {f"blk.0.ffn_{name}": np.zeros((_N_FF, _WIDTH)) for name in ("gate", "up")}
    tensors["blk.0.ffn_down"] = np.zeros((_WIDTH, _N_FF))
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
