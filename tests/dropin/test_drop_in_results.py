"""Where stock's results are wrong without a word: logprobs, long texts to embed, and images."""

from itertools import pairwise

import numpy as np
import pytest
import tiny_models
from chat_tools import words
from engine_tools import load, logits, random_tokens
from sfi_gguf._llama_cpp import llama as upstream

from sfi_gguf import ContextError, InputError

BOS = tiny_models.PIECES.index("<s>")
NONE, MEAN, CLS, LAST = range(4)  # kinds of pooling
ONE_THREAD = {"n_threads": 1, "n_threads_batch": 1}


def own_logprobs(path, tokens):
    """Of each token but the first, from the logits after those before it."""
    llm, found = load(path, **ONE_THREAD), []
    for before, token in pairwise(tokens):
        llm.eval([before])
        found.append(llm.logits_to_logprobs(logits(llm))[token])
    return found


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize(
    "prompt", ["the cat sat", random_tokens(9)[1:], [BOS, 300, 301, BOS, 302], ""], ids=["text", "ids", "bos", "empty"]
)
def test_each_token_has_its_own_logprob(tiny, prompt, add_bos):
    add_bos |= prompt == ""
    llm = load(tiny(), logits_all=True, kv_overrides={"tokenizer.ggml.add_bos_token": add_bos}, **ONE_THREAD)
    given = llm.tokenize(prompt.encode()) if isinstance(prompt, str) else prompt
    steps = llm.generate(given, temp=0)
    tokens = [*given, *(next(steps) for _ in range(3))]
    steps.close()
    expected, options = own_logprobs(tiny(), tokens), {"max_tokens": 3, "temperature": 0, "logprobs": 1}

    found = llm(prompt, echo=True, **options)["choices"][0]["logprobs"]
    shown = tokens[tokens[0] == BOS :]
    assert found["tokens"] == [llm.detokenize([token]).decode() for token in shown]
    assert found["token_logprobs"][0] is None
    np.testing.assert_allclose(found["token_logprobs"][1:], expected[1 - len(shown) :], atol=0.02)
    assert found["token_logprobs"][-2:] == [max(top.values()) for top in found["top_logprobs"][-2:]]

    for chunks in ([llm(prompt, **options)], list(llm(prompt, stream=True, **options))[:-1]):
        found = [value for chunk in chunks for value in chunk["choices"][0]["logprobs"]["token_logprobs"]]
        np.testing.assert_allclose(found, expected[-3:], atol=0.02)


def test_a_real_model_expects_rome(smol):
    llm = load(smol, logits_all=True, **ONE_THREAD)
    found = llm("The capital of Italy is Rome", echo=True, logprobs=1, max_tokens=1)["choices"][0]["logprobs"]
    assert (found["tokens"][5], found["token_logprobs"][5] > -2, len(found["tokens"])) == (" Rome", True, 7)


def embedder(path, pooling, **options):
    return load(path, embedding=True, pooling_type=pooling, **ONE_THREAD, **options)


def in_one_batch(path, pooling, texts, **options):
    """Stock's method, given one text at a time and a batch that holds it."""
    llm = embedder(path, pooling, n_ctx=1024, n_batch=1024, n_ubatch=1024, **options)
    return [upstream.Llama.embed(llm, text) for text in texts]


@pytest.mark.parametrize(
    ("family", "pooling", "options"),
    [
        *(("llama", pooling, {}) for pooling in (NONE, MEAN, CLS, LAST)),
        *(("llama", pooling, {"attention_type": 1}) for pooling in (NONE, MEAN, CLS)),  # not causal
        ("gemma3", MEAN, {}),
        ("lfm2", LAST, {}),
    ],
)
@pytest.mark.parametrize("sizes", [{}, {"n_ctx": 1024, "n_batch": 1024, "n_ubatch": 256}], ids=["default", "micro"])
@pytest.mark.slow
def test_a_text_is_embedded_whole(tiny, family, pooling, options, sizes):
    texts = [words(n, seed=n) for n in (20, 30, 700, 200, 200, 520)]
    llm = embedder(tiny(family), pooling, **options, **sizes)
    found, n_tokens = llm.embed(texts, truncate=False, return_count=True)
    assert n_tokens == sum(len(llm.tokenize(text.encode())) for text in texts)
    for vectors, expected in zip(found, in_one_batch(tiny(family), pooling, texts, **options), strict=True):
        np.testing.assert_allclose(vectors, expected, atol=0.05)


def test_a_long_text_gets_the_adapter_and_is_normalized(tiny, tmp_path):
    options = {"lora_path": str(tiny_models.write_lora(tmp_path / "lora.gguf"))}
    (expected,) = in_one_batch(tiny(), LAST, [words(600)], **options)
    found = embedder(tiny(), LAST, **options).embed(words(600), normalize=True)
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=0.003)


@pytest.mark.parametrize("add_eos", [False, True])
def test_past_the_models_limit_truncate_decides(tiny, add_eos):
    path = tiny(n_ctx_train=600)
    llm = embedder(path, LAST, kv_overrides={"tokenizer.ggml.add_eos_token": add_eos})
    fitting = " ".join(words(700).split()[: 599 - add_eos])
    assert llm.embed(words(700), return_count=True) == (llm.embed(fitting, truncate=False), 600)
    assert llm.create_embedding(words(700))["usage"]["total_tokens"] == 600
    with pytest.raises(ContextError, match=r"70\d tokens, and the model takes 600"):
        llm.embed(words(700), truncate=False)
    assert embedder(path, LAST, n_ctx=768, rope_freq_scale=0.5).embed(words(700), return_count=True)[1] == 701


@pytest.mark.parametrize("sizes", [{}, {"n_ctx": 1024, "n_batch": 1024, "n_ubatch": 1024}])
def test_an_encoder_reads_as_many_positions_as_it_has(tmp_path, sizes):
    path = tiny_models.write_encoder(tmp_path / "bert.gguf", 640)
    found, n_tokens = embedder(path, MEAN, **sizes).embed([words(700), words(9)], return_count=True)
    assert n_tokens == 650
    np.testing.assert_allclose(found, in_one_batch(path, MEAN, [words(639), words(9)]), atol=0.01)


@pytest.mark.parametrize("chat_format", [None, "chatml"])
@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ({"content": [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}]}, "image"),
        ({"content": [{"image": "a.png"}]}, "image"),
        ({"content": "a", "images": ["AAAA"]}, "image"),
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "audio"),
        ({"content": [{"type": "file", "file": {}}]}, "file"),
    ],
)
def test_what_the_model_cannot_see_is_refused(tiny, chat_format, message, kind):
    llm, messages = load(tiny(), chat_format=chat_format), [{"role": "user", **message}]
    with pytest.raises(InputError, match=f"the model cannot see the {kind}"):
        llm.create_chat_completion(messages, max_tokens=1)
    llm.chat_handler = lambda messages, **_: messages
    assert llm.create_chat_completion(messages) == messages
