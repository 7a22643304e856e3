"""A model with a LoRA adapter, and one that embeds."""

import numpy as np
import pytest
import tiny_models
from chat_tools import open_model
from engine_tools import load, random_tokens

from sfi_gguf import ContextError, InputError, ModelError

PROMPT = random_tokens(1100)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return tiny_models.write_lora(tmp_path_factory.mktemp("lora") / "adapter.gguf")


def test_an_adapter_gives_the_drop_ins_tokens_also_in_replies_that_run_together(tiny, adapter):
    stock = load(str(tiny()), sfi=None, lora_path=str(adapter), lora_scale=0.5)
    prompts = [PROMPT[:40], PROMPT[40:70]]
    expected = [stock.create_completion(each, max_tokens=8, temperature=0)["choices"][0]["text"] for each in prompts]
    for options, is_same in (({"lora": adapter, "lora_scale": 0.5}, True), ({}, False)):
        with open_model(tiny(), **options) as model:
            replies = [model.complete(each, max_tokens=8, temperature=0) for each in prompts]
            assert ([reply.result().text.strip() for reply in replies] == [*map(str.strip, expected)]) == is_same


def test_the_adapter_and_its_scale_are_part_of_a_kv_files_key(tiny, adapter, tmp_path):
    def n_cached(**options):
        with open_model(tiny(), cache_dir=tmp_path / "cache", **options) as model:
            return model.complete(PROMPT, max_tokens=1).result().cached_tokens

    other = tiny_models.write_lora(tmp_path / "other.gguf", seed=2)
    every = [{}, {"lora": adapter}, {"lora": adapter, "lora_scale": 2}, {"lora": other}]
    assert [n_cached(**options) for options in every * 2] == [0] * 4 + [1099] * 4


def test_a_wrong_adapter_is_named(tiny, adapter):
    for model, lora, cause in [
        (tiny(), tiny(), "not a LoRA adapter"),
        (tiny("qwen3"), adapter, "for another model"),
        (tiny(n_head=8), adapter, "cannot apply"),
        (tiny(), "missing.gguf", "does not exist"),
    ]:
        with pytest.raises(ModelError, match=cause):
            open_model(model, lora=lora)


def test_embeddings_are_the_drop_ins_with_a_length_of_one(tmp_path, caplog):
    path, texts = tiny_models.write_encoder(tmp_path / "bert.gguf", 512, pooling=1), ["the cat sat", "a red dog"]
    expected = load(str(path), embedding=True, sfi=None).embed(texts, normalize=True)
    with open_model(path) as model:
        np.testing.assert_allclose(model.embed(iter(texts)), expected, atol=2e-3)
        assert (model.embed(texts[0]).shape, model.embed([]).shape, caplog.text) == ((64,), (0, 64), "")
        with pytest.raises(ContextError, match="at most 512"):
            model.embed(["cat " * 600])
        assert np.linalg.norm(model.embed("cat " * 600, truncate=True)) == pytest.approx(1)
        with pytest.raises(InputError, match="must be a string"):
            model.embed([["a"]])
        with pytest.raises(InputError, match="writes no text"):
            model.complete("the").result()


def test_a_chat_model_gives_no_embeddings(tiny):
    with open_model(tiny()) as model, pytest.raises(ModelError, match="not an embedding model"):
        model.embed("the cat")
