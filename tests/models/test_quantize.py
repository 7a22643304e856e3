"""Conversion to each type, against llama.cpp's whole quantizer run on a full-precision file."""

import os
import threading

import gguf
import numpy as np
import pytest
from model_files import SHAPES, write_checkpoint
from sfi_gguf._llama_cpp import llama_cpp

from sfi_gguf import Model
from sfi_gguf.models import hub, resolve
from sfi_gguf.models.convert import quants, tensors
from sfi_gguf.models.convert.write import Conversion
from sfi_gguf.runtime import backend, quantizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# K-quants need rows of 256. The attention's output has rows of 32, and so takes the type that stands in.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 8, "num_key_value_heads": 1, "num_hidden_layers": 3}
WIDE_LAYER = {
    **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (256,)),
    **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (8, 256)),
    **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], (256, 256)),
    "self_attn.q_proj": (32, 256),
    "self_attn.o_proj": (256, 32),
}
WIDE_SHAPES = {"model.embed_tokens": (6, 256), "model.norm": (256,), "lm_head": (6, 256)} | {
    f"model.layers.{i}.{name}": shape for i in range(3) for name, shape in WIDE_LAYER.items()
}


def convert(folder, quant, on_progress=None):
    return Conversion(folder, "u/m", quant).write(folder / "out" / f"{quant}.gguf", on_progress)


def upstreams(source, quant):
    """The quantized file, or else the errors."""
    params, target = llama_cpp.llama_model_quantize_default_params(), source.with_name(f"upstream-{quant}.gguf")
    params.ftype = quants.file_type(quant)
    with backend.logged() as errors:
        return errors if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), params) else target


def assert_same(ours, theirs):
    ours, theirs = gguf.GGUFReader(ours), gguf.GGUFReader(theirs)
    assert ours.fields["general.file_type"].contents() == theirs.fields["general.file_type"].contents()
    assert {t.name: t.tensor_type for t in ours.tensors} == {t.name: t.tensor_type for t in theirs.tensors}
    data = {tensor.name: tensor.data for tensor in theirs.tensors}
    assert [tensor.name for tensor in ours.tensors if not np.array_equal(tensor.data, data[tensor.name])] == []


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A checkpoint whose values Q8_0 would round, and a GGUF file that holds them exactly."""
    folder = tmp_path_factory.mktemp("wide")
    weights = write_checkpoint(folder, shapes=WIDE_SHAPES, first=300, **WIDE)
    exact = convert(folder, "F32")
    np.testing.assert_array_equal(gguf.GGUFReader(exact).tensors[0].data, weights["model.embed_tokens.weight"])
    return folder, exact


@pytest.mark.parametrize("quant", quants.OFFERED)
def test_every_type_equals_upstreams(wide, quant, monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK_VALUES", 7 * 256)  # many chunks, and a short one at the end
    folder, exact = wide
    assert_same(convert(folder, quant), upstreams(exact, quant))


@pytest.mark.parametrize("quant", quants.NEED_IMPORTANCE)
def test_upstream_refuses_the_same_types(wide, quant):
    assert "requires an importance matrix" in upstreams(wide[1], quant)[0]


def test_a_tied_embedding_gets_the_outputs_type_and_odd_rows_get_f16(tmp_path):
    write_checkpoint(tmp_path, shapes=SHAPES, tie_word_embeddings=True)
    path = convert(tmp_path, "Q4_0")
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert [kinds[f"{name}.weight"] for name in ("token_embd", "blk.0.ffn_up", "blk.0.ffn_down")] == [
        "Q8_0",
        "Q4_0",
        "F16",
    ]
    assert_same(path, upstreams(convert(tmp_path, "F32"), "Q4_0"))


def test_it_works_only_a_few_chunks_ahead_and_stops_there(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    write_checkpoint(tmp_path, shapes=SHAPES | {"model.embed_tokens": (500, 32), "lm_head": (500, 32)}, vocab_size=500)
    calls, quantize = [], quantizer.quantize
    monkeypatch.setattr(quantizer, "quantize", lambda *args: calls.append(args) or quantize(*args))
    monkeypatch.setattr(tensors, "_CHUNK_VALUES", 32)
    monkeypatch.setattr(tensors.host, "default_threads", lambda: 2)
    with pytest.raises(KeyboardInterrupt):
        convert(tmp_path, "Q4_0", interrupt)
    assert 0 < len(calls) <= 5
    assert list((tmp_path / "out").iterdir()) == []
    assert [thread for thread in threading.enumerate() if thread.name.startswith("sfi-quantize")] == []


def test_a_real_model_equals_upstreams_and_answers_by_its_name(smol, tmp_path, monkeypatch):
    monkeypatch.setenv("SFI_GGUF_CACHE", str(tmp_path))
    try:
        exact = resolve(f"{SMOL}:BF16")
    except hub.Unavailable as error:
        pytest.skip(str(error))
    with Model(f"{SMOL}:Q4_K_M") as model:
        assert "Paris" in model.complete("The capital of France is", max_tokens=4, temperature=0).result().text
    assert_same(model.path, upstreams(exact, "Q4_K_M"))
