"""Tiny random projectors for the tiny models, and pictures to show them."""

import base64
import io

import gguf
import numpy as np
import tiny_models
from PIL import Image

_WIDTH, _PATCH, _OUTPUTS = 32, 4, 256
# A model's family, and its projector's. The first two have M-RoPE, and gemma3 reads a picture without a causal mask.
KINDS = {"qwen2vl": "qwen2vl_merger", "qwen35": "qwen2vl_merger", "gemma3": "gemma3", "llama": "idefics3"}
_QWEN2VL = {"arch": "qwen2vl", "keys": {"rope.dimension_sections": [8, 12, 12, 0]}, "n_head": 4}


def seeing_model(folder, family, **options):
    """A model with its projector beside it."""
    folder.mkdir(parents=True)
    write_projector(folder / "mmproj-F32.gguf", KINDS.get(family, KINDS["qwen35"]))
    overrides = _QWEN2VL if family == "qwen2vl" else {}
    return tiny_models.write_model(folder / "tiny.gguf", "qwen2" if overrides else family, **overrides, **options)


def write_projector(path, kind, seed=0, n_outputs=_OUTPUTS):
    tensors = tiny_models._Tensors(tiny_models.Spec("clip", n_embd=_WIDTH, traits="layer_norm"), seed)
    side = {"gemma3": 128, "idefics3": 32}.get(kind, 64)  # which gives Gemma its 256 rows
    tensors.put("v.patch_embd.weight", _WIDTH, 3, _PATCH, _PATCH, std=0.3)
    for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
        tensors.linear(f"v.blk.0.{name}", _WIDTH, _WIDTH, bias=True)
    tensors.linear("v.blk.0.ffn_up", 2 * _WIDTH, _WIDTH, bias=True)
    tensors.linear("v.blk.0.ffn_down", _WIDTH, 2 * _WIDTH, bias=True)
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"):
        tensors.norm(name)
    if kind == "qwen2vl_merger":
        tensors.put("v.patch_embd.weight.1", _WIDTH, 3, _PATCH, _PATCH, std=0.3)
        tensors.linear("mm.0", 4 * _WIDTH, 4 * _WIDTH, bias=True)
        tensors.linear("mm.2", n_outputs, 4 * _WIDTH, gain=2, bias=True)
    else:
        tensors.put("v.position_embd.weight", (side // _PATCH) ** 2, _WIDTH)
    if kind == "gemma3":
        tensors.put("mm.soft_emb_norm.weight", _WIDTH, mean=1.0)
        tensors.put("mm.input_projection.weight", _WIDTH, n_outputs, std=_WIDTH**-0.5)
    elif kind == "idefics3":
        tensors.linear("mm.model.fc", n_outputs, 4 * _WIDTH)
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", kind)
    sizes = {"embedding_length": _WIDTH, "feed_forward_length": 2 * _WIDTH, "block_count": 1, "patch_size": _PATCH}
    sizes |= {"attention.head_count": 2, "image_size": side, "projection_dim": n_outputs, "projector.scale_factor": 2}
    for key, value in (sizes | {"preproc_image_size": 2 * side}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    return tiny_models._finish(writer, tensors, path)


def noise(seed=0, size=(128, 96)):
    """For Qwen, a grid of 16 by 12: more rows than a batch has."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(seed=0, size=(128, 96)):
    return saved(noise(seed, size))


def url_of(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(data):
    return {"type": "image_url", "image_url": {"url": url_of(data)}}


def count_encodings(monkeypatch):
    """A list that gets the rows of each chunk that is encoded."""
    from sfi_gguf.runtime import projector

    rows, encode = [], projector.encode
    monkeypatch.setattr(projector, "encode", lambda *args: rows.append(args[2].n_rows) or encode(*args))
    return rows
