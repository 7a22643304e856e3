"""Files that look like models, for what finds, checks and converts them."""

import json
from pathlib import Path

import gguf
import numpy as np

from sfi_gguf.models.convert import checkpoint

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 1,
    "vocab_size": 6,
    "max_position_embeddings": 64,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": 3,
}
SHAPES = {
    "model.embed_tokens": (6, 32),
    "model.norm": (32,),
    "lm_head": (6, 32),
    "model.layers.0.input_layernorm": (32,),
    "model.layers.0.post_attention_layernorm": (32,),
    "model.layers.0.self_attn.q_proj": (32, 32),
    "model.layers.0.self_attn.k_proj": (16, 32),
    "model.layers.0.self_attn.v_proj": (16, 32),
    "model.layers.0.self_attn.o_proj": (32, 32),
    "model.layers.0.mlp.gate_proj": (40, 32),
    "model.layers.0.mlp.up_proj": (40, 32),
    "model.layers.0.mlp.down_proj": (32, 40),
}
TOKENIZER = {
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    "added_tokens": [{"id": 3, "content": "</s>", "special": True}, {"id": 4, "content": "<think>", "special": False}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
}
ENCODERS = {
    "F32": lambda values: values,
    "F16": lambda values: values.astype(np.float16),
    "BF16": lambda values: values.view(np.uint16)[..., 1::2],
}


def write_checkpoint(folder, *, dtype="BF16", n_shards=1, tokenizer=TOKENIZER, shapes=SHAPES, first=127, **config):
    """Returns the weights: whole numbers, with `first` in every row. With 127, each type and Q8_0 hold them exactly."""
    rng = np.random.default_rng(0)
    weights = {f"{name}.weight": rng.integers(-127, 128, shape).astype(np.float32) for name, shape in shapes.items()}
    files = [f"model-{i}.safetensors" for i in range(n_shards)] if n_shards > 1 else ["model.safetensors"]
    weight_map = {name: files[i % n_shards] for i, name in enumerate(weights)}
    for file in files:
        entries, data = {}, b""
        for name in (name for name in weights if weight_map[name] == file):
            weights[name][..., 0] = first
            raw = ENCODERS[dtype](weights[name]).tobytes()
            offsets = [len(data), len(data) + len(raw)]
            entries[name] = {"dtype": dtype, "shape": weights[name].shape, "data_offsets": offsets}
            data += raw
        header = json.dumps(entries).encode()
        (folder / file).write_bytes(len(header).to_bytes(8, "little") + header + data)
    if n_shards > 1:
        (folder / checkpoint.INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "T"}))
    return weights


def write_model(path: Path, *, arch: str = "llama", kind: str = "model", n_tensors: int = 2, split: int = 0) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, arch, split_max_tensors=split)
    writer.add_type(kind)
    writer.add_head_count_kv([2, 0, 4])
    writer.add_token_list(["a", "é", "ccc"])
    writer.add_token_scores([0.5] * 2000)
    for i in range(n_tensors):
        blocks = gguf.quantize(np.ones((16, 32), np.float32), gguf.GGMLQuantizationType.Q8_0)
        writer.add_tensor(f"t{i}", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
