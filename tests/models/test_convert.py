"""The converter, on a checkpoint of one layer and on real models."""

import hashlib
import math

import gguf
import numpy as np
import pytest
from model_files import SHAPES, TOKENIZER, write_checkpoint

from sfi_gguf.errors import ModelError
from sfi_gguf.models import check_model
from sfi_gguf.models.convert import checkpoint
from sfi_gguf.models.convert.write import Conversion


def converted(folder):
    path = Conversion(folder, "u/m").write(folder / "out" / "m.gguf")
    check_model(path)
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items()}
    return keys, {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}


@pytest.mark.parametrize(("dtype", "n_shards"), [("BF16", 1), ("F16", 3), ("F32", 2)])
def test_weights_and_keys(tmp_path, dtype, n_shards):
    weights = write_checkpoint(tmp_path, dtype=dtype, n_shards=n_shards)
    keys, tensors = converted(tmp_path)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    assert len(tensors) == len(weights)
    for name, values in weights.items():
        if "q_proj" in name or "k_proj" in name:
            values = values[[head + i for head in range(0, len(values), 8) for i in (0, 4, 1, 5, 2, 6, 3, 7)]]
        np.testing.assert_array_equal(tensors[names.get_name(name, [".weight"])], values)
    assert keys["tokenizer.ggml.tokens"] == ["a", "b", "ab", "</s>", "<think>", "[PAD5]"]
    assert keys["tokenizer.ggml.token_type"] == [1, 1, 1, 3, 4, 5]
    assert keys["tokenizer.ggml.merges"] == ["a b"]
    assert (keys["tokenizer.ggml.pre"], keys["tokenizer.ggml.eos_token_id"]) == ("gpt-2", 3)
    assert (keys["llama.attention.head_count_kv"], keys["tokenizer.chat_template"]) == (2, "T")


SMOLLM3 = {"architectures": ["SmolLM3ForCausalLM"]}
GRANITE = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "layer_types": ["attention"],
    "position_embedding_type": "rope",
    "shared_intermediate_size": 40,
    "intermediate_size": 7,  # its experts', of which it has none
    "attention_multiplier": 0.25,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.5,
    "logits_scaling": 4,
}


def test_granites_gate_is_the_first_half_of_its_input_matrix_and_its_multipliers_are_kept(tmp_path):
    mlp = "model.layers.0.shared_mlp"
    shapes = {name: shape for name, shape in SHAPES.items() if ".mlp." not in name}
    shapes |= {f"{mlp}.input_linear": (80, 32), f"{mlp}.output_linear": (32, 40)}
    both = write_checkpoint(tmp_path, shapes=shapes, **GRANITE)[f"{mlp}.input_linear.weight"]
    keys, tensors = converted(tmp_path)
    np.testing.assert_array_equal(tensors["blk.0.ffn_gate.weight"], both[:40])
    np.testing.assert_array_equal(tensors["blk.0.ffn_up.weight"], both[40:])
    names = ("attention.scale", "embedding_scale", "residual_scale", "logit_scale", "rope.scaling.finetuned")
    assert [keys[f"granite.{name}"] for name in names] == [0.25, 12, 0.5, 4, True]


def test_smollm3_is_tied_unless_it_says_otherwise_and_keeps_its_makers_sampling(tmp_path):
    write_checkpoint(tmp_path, **SMOLLM3)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.5, "top_p": 1, "top_k": null}')
    keys, tensors = converted(tmp_path)
    assert keys["general.architecture"] == "smollm3"
    assert "output.weight" not in tensors
    sampling = {key: value for key, value in keys.items() if key.startswith("general.sampling.")}
    assert sampling == {"general.sampling.temp": 0.5, "general.sampling.top_p": 1.0}


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama3_rope(tmp_path, key):
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    write_checkpoint(tmp_path, **{key: rope | {"original_max_position_embeddings": 40 * math.pi}})
    # The four frequencies turn 20, 2, 0.2 and 0.02 times in the original context.
    np.testing.assert_allclose(converted(tmp_path)[1]["rope_freqs.weight"], [1, 2.4, 8, 8], rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "architecture is Qwen3ForCausalLM"),
        ({"rope_scaling": {"type": "yarn"}}, "RoPE scaling is yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 2}, "lacks model.layers.1"),
        ({"num_hidden_layers": 0}, "has 0 layers"),
        ({"num_hidden_layers": 10**9}, "takes 1 to 512"),
        ({"shapes": SHAPES | {"model.extra": (32,)}}, "unknown tensor model.extra"),
        ({"first": math.nan}, "embed_tokens.weight in .* not finite"),
        ({"first": 1e30}, "too large for Q8_0"),
        ({"num_key_value_heads": 4}, r"has the shape \(16, 32\)"),
        (GRANITE | {"layer_types": ["mamba"]}, "Mamba layers"),
        (GRANITE | {"num_local_experts": 8}, "experts"),
        (GRANITE | {"position_embedding_type": "nope"}, "no RoPE"),
        (SMOLLM3 | {"no_rope_layers": [0]}, "not every fourth"),
        (SMOLLM3 | {"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_size": None}, "malformed"),
        ({"tokenizer": TOKENIZER | {"pre_tokenizer": {"type": "Whitespace"}}}, "pre-tokenizer"),
        ({"tokenizer": TOKENIZER | {"normalizer": {"type": "Lowercase"}}}, "pre-tokenizer"),
        ({"tokenizer": TOKENIZER | {"model": {"type": "Unigram"}}}, "not byte-level BPE"),
    ],
)
def test_refusals(tmp_path, change, cause):
    write_checkpoint(tmp_path, **change)
    with pytest.raises(ModelError, match=cause):
        converted(tmp_path)


def test_weights_cut_short(tmp_path):
    write_checkpoint(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ModelError, match="cut short"):
        converted(tmp_path)


def test_an_interrupted_conversion_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    write_checkpoint(tmp_path)
    monkeypatch.setattr(checkpoint.Tensor, "chunks", interrupt)
    with pytest.raises(KeyboardInterrupt):
        converted(tmp_path)
    assert list((tmp_path / "out").iterdir()) == []


def test_the_default_file_of_version_1_does_not_change(tmp_path):
    """The digest is of the whole file, as commit e2169e5 wrote it."""
    write_checkpoint(tmp_path, first=300)
    path = Conversion(tmp_path, "u/m").write(tmp_path / "m.gguf")
    assert (
        hashlib.sha256(path.read_bytes()).hexdigest()
        == "99c466797e2100741c8911bd0025b87504dc708dc761a8b6404f149e581d294a"
    )


def digest_of(model):
    """The tests' values are those of the output of llama.cpp's `convert_hf_to_gguf.py --outtype q8_0`."""
    digest = hashlib.sha256()
    for tensor in sorted(gguf.GGUFReader(model).tensors, key=lambda tensor: tensor.name):
        digest.update(tensor.name.encode() + tensor.data.tobytes())
    return digest.hexdigest()


def test_a_real_llama_equals_upstreams_conversion(smol):
    assert digest_of(smol) == "da147c6d86be36fe2109743f76a74101425edd35cfbbb7808d4cb60fcb4dc769"


def test_a_real_granite_equals_upstreams_conversion(granite):
    assert digest_of(granite) == "890eace35608e014daa272db86c4486818fae314e41388bbc92ccfd5322eb1fd"
