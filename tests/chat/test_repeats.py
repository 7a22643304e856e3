"""The same request gives the same logprobs, whatever became of it the time before."""

import pytest
from chat_tools import contexts, open_model
from engine_tools import random_tokens

from sfi_gguf import SfiConfig
from sfi_gguf.engine import kv_file
from sfi_gguf.engine.context import Context

FAMILIES = ["llama", "gemma3", "qwen35"]  # plain, with sliding windows, and a hybrid
WITHIN_BUDGET, READ_SPARSELY = 300, 3300


def logprobs(model, prompt, n=12, **options):
    options = {"temperature": 0, "logit_bias": {2: -100, 4: -100}, **options}  # so that it does not end
    result = model.complete(prompt, max_tokens=n, logprobs=3, **options).result()
    assert len(result.logprobs) == n
    return result.logprobs


@pytest.fixture(autouse=True)
def any_disk(monkeypatch):
    monkeypatch.setattr(kv_file, "KEEP_FREE", 0)


@pytest.mark.parametrize("n_prompt", [WITHIN_BUDGET, READ_SPARSELY])
@pytest.mark.parametrize("family", FAMILIES)
def test_cold_cached_and_from_the_disk(tiny, tmp_path, family, n_prompt):
    prompt = random_tokens(n_prompt)
    with open_model(tiny(family), cache_dir=tmp_path) as model:
        cold = logprobs(model, prompt)
        assert logprobs(model, prompt) == cold
    with open_model(tiny(family), cache_dir=tmp_path) as model:
        assert logprobs(model, prompt) == cold


@pytest.mark.parametrize(("n_prompt", "n_read"), [(WITHIN_BUDGET, 128), (READ_SPARSELY, 2560)])
@pytest.mark.parametrize("family", FAMILIES)
def test_cancelled_and_sent_again(tiny, monkeypatch, family, n_prompt, n_read):
    prompt, decode = random_tokens(n_prompt), Context.decode
    with open_model(tiny(family)) as model:
        cold = logprobs(model, prompt)

    def cancelling(context, tokens, cancel, **options):
        cancel.value = len(context.tokens) == n_read
        return decode(context, tokens, cancel, **options)

    with open_model(tiny(family)) as model:
        with monkeypatch.context() as patch:
            patch.setattr(Context, "decode", cancelling)
            assert model.complete(prompt).result().finish_reason == "cancelled"
        assert [len(context.tokens) for context in contexts(model)] == [n_read]
        assert logprobs(model, prompt) == cold


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_that_took_more_memory_as_it_went(tiny, family):
    prompt = random_tokens(480)
    with open_model(tiny(family), sfi=SfiConfig(recent=16, max_selected=64, scout=32)) as model:
        assert logprobs(model, prompt, 600) == logprobs(model, prompt, 600)


def test_where_a_batch_rounds_otherwise_than_a_step_the_clock_chooses_no_draft(tiny, monkeypatch):
    """The tiny model's weights are not quantized, so they take upstream's product."""

    def drafted(seconds_for_a_draft):
        end = Context.end_step

        def timed(context, batch):
            batch.seconds = 1 + seconds_for_a_draft * (len(batch.tokens) > 1)
            return end(context, batch)

        with monkeypatch.context() as patch, open_model(tiny()) as model:
            patch.setattr(Context, "end_step", timed)
            result = model.complete([300, 301] * 20, max_tokens=100, seed=1, logit_bias={300: 50}).result()
        return result.sfi.drafted

    assert drafted(0) == drafted(100) > 0
