"""Each model family takes fast steps that equal the reference, and whatever is not covered runs as stock."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import tiny_models
from engine_tools import SCOUTING, SMALL, Watched, load, open_feeder, random_tokens, run, step
from sfi_gguf.llama_speculative import LlamaPromptLookupDecoding

import sfi_gguf
from sfi_gguf import SfiConfig
from sfi_gguf.policy import Kind

Q8_0, Q4_0, Q5_0 = sfi_gguf.GGML_TYPE_Q8_0, sfi_gguf.GGML_TYPE_Q4_0, sfi_gguf.GGML_TYPE_Q5_0
VARIANTS = [
    *((family, {}) for family in tiny_models.FAMILIES),
    ("gemma3", {"swa_full": False, "n_batch": 32}),
    ("gpt-oss", {"swa_full": False, "n_batch": 32}),
    ("gemma4", {"n_ubatch": 64}),  # its last layers get no tokens from a micro-batch without outputs
    ("llama", {"type_k": Q8_0, "type_v": Q8_0}),
    ("phi3", {"type_k": Q4_0, "type_v": Q4_0}),
]


@pytest.mark.parametrize(("family", "options"), VARIANTS)
@pytest.mark.parametrize("config", [SMALL, SCOUTING], ids=["frozen", "scouting"])
def test_every_kind_of_step_equals_masked_dense_attention(tiny, family, options, config):
    llm = load(tiny(family), Watched, sfi=config, **options)
    tokens = random_tokens(280)
    llm.eval(tokens[:240])
    llm.check_calls()
    n_echo = 0
    for token in tokens[240:]:  # past row 256, where the graph is built again
        llm.eval([token])
        n_echo += sum(call.step.n_echo for call in llm.check_calls() if call.step)
    stats = llm.sfi_stats
    assert (stats.reason, stats.fast_steps + stats.slow_steps) == (None, 40)
    assert stats.fast_steps >= 30
    assert stats.rows_read_share < 0.4 + config.scout / 240
    assert n_echo > 0


@pytest.mark.parametrize(("family", "options"), [*VARIANTS[: len(tiny_models.FAMILIES)], ("llama", {"n_ubatch": 32})])
@pytest.mark.parametrize("n_prompt", [40, 230])  # under the budget, where the first steps are dense, and over it
@pytest.mark.slow
def test_known_tokens_take_the_same_steps_in_a_batch_as_one_by_one(tiny, family, options, n_prompt):
    tokens = random_tokens(n_prompt + 100)
    alone, feeder = load(tiny(family), sfi=SMALL, **options), open_feeder(tiny(family), **options)
    expected = run(alone, tokens, n_prompt)[1:]
    feeder.begin(tokens[:n_prompt], SMALL)
    before = feeder.context.stats
    rows, fast = zip(*((row.copy(), is_fast) for row, is_fast in feeder.steps(tokens[n_prompt:])), strict=True)
    # The two read the prompt in other batches, which count as dense steps.
    assert replace(feeder.context.stats - before, dense_steps=0) == replace(alone.sfi_stats, dense_steps=0)
    assert sum(fast) == alone.sfi_stats.fast_steps > 60
    # A batch rounds differently outside our steps, which may settle a near tie in a selection the other way.
    dense = run(load(tiny(family), sfi=SfiConfig.dense(), **options), tokens, n_prompt)[1:]
    assert np.abs(rows - expected).mean() < 0.05 * np.abs(dense - expected).mean()


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss"])
def test_the_scout_brings_the_logits_closer_to_dense_in_a_batch_as_one_by_one(tiny, family):
    tokens, config = random_tokens(330), replace(SMALL, min_selected=0, max_selected=0, scout=48)
    dense, frozen, scouting = (
        run(load(tiny(family), sfi=sfi), tokens, 230)[1:] for sfi in (SfiConfig.dense(), SMALL, config)
    )
    assert np.abs(scouting - dense).mean() < 0.8 * np.abs(frozen - dense).mean()
    feeder = open_feeder(tiny(family), config)
    feeder.begin(tokens[:230], config)
    batch = np.array([row.copy() for row, _ in feeder.steps(tokens[230:])])
    assert np.abs(batch - scouting).mean() < 0.25 * np.abs(dense - scouting).mean()


def test_a_batch_that_cannot_take_its_steps_is_not_passed_off_as_sparse(tiny):
    feeder = open_feeder(tiny())
    feeder.begin(random_tokens(200), SMALL)
    feeder.context.step([300])
    sfi_gguf.llama_memory_seq_rm(sfi_gguf.llama_get_memory(feeder.context.ctx), 0, 10, 20)
    before = feeder.context.stats
    assert feeder.context.step(random_tokens(3)) == [Kind.DENSE]
    assert (feeder.context.stats - before).dense_steps == 1


def test_a_batch_of_steps_that_wants_only_its_last_logits_is_dense(tiny):
    """Gemma 4 drops the other tokens before its last layers, and takes their rows out of the mask."""
    feeder, tokens = open_feeder(tiny("gemma4")), random_tokens(3)
    feeder.begin(random_tokens(200), SMALL)
    feeder.context.step([300])
    before = feeder.context.stats
    assert feeder.context._steps.plan(feeder.context.tokens, tokens) == 3
    feeder.context.decode(tokens)
    taken = feeder.context.stats - before
    assert (taken.dense_steps, taken.fast_steps) == (1, 0)


@pytest.mark.parametrize(("family", "options"), VARIANTS[:-2])
def test_dense_attention_gives_stocks_logits(tiny, family, options):
    tokens = random_tokens(300)
    ours = run(load(tiny(family), sfi=SfiConfig.dense(), **options), tokens, 250)
    np.testing.assert_allclose(ours, run(load(tiny(family), sfi=None, **options), tokens, 250), atol=5e-3)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("deepseek2", {}, "MLA"),
        ("bloom", {}, "ALiBi"),
        ("mamba", {}, "recurrent"),
        ("llama", {"type_k": Q5_0}, "KV cache type"),
        ("bloom", {"draft_model": LlamaPromptLookupDecoding(num_pred_tokens=2), "n_batch": 64}, "ALiBi"),
    ],
)
def test_what_is_not_covered_runs_exactly_as_stock_and_says_why_once(tiny, caplog, family, options, cause):
    with caplog.at_level(logging.WARNING, "sfi_gguf"):
        ours, stock = (load(tiny(family), sfi=sfi, **options) for sfi in (SMALL, None))
        tokens = random_tokens(120)
        np.testing.assert_array_equal(run(ours, tokens, 100), run(stock, tokens, 100))
        replies = [llm(tokens, max_tokens=20, temperature=0)["choices"] for llm in (ours, stock)]
    assert replies[0] == replies[1]
    assert cause in ours.sfi_stats.reason
    assert (ours.sfi_stats.kernel, ours.sfi_stats.fast_steps) == (None, 0)
    assert [record.message for record in caplog.records] == [f"SFI is off: {ours.sfi_stats.reason}"]
    stock.load_state(ours.save_state())  # it kept the caller's V layout


def test_an_odd_head_size_runs_as_stock(tiny):
    assert "head size" in load(tiny("llama", head_size=40), sfi=SMALL).sfi_stats.reason


def test_embeddings_equal_stocks(tiny):
    ours, stock = (load(tiny(), embedding=True, sfi=sfi) for sfi in (SMALL, None))
    assert ours.embed(["the cat", "a dog"]) == stock.embed(["the cat", "a dog"])
    assert "embedding" in ours.sfi_stats.reason


def test_several_sequences_run_as_stock(tiny):
    class Shared(sfi_gguf.Llama):
        def _init_from_model(self, model, params):
            params.n_seq_max = 2
            return super()._init_from_model(model, params)

    assert "several sequences" in load(tiny(), Shared).sfi_stats.reason


def test_a_shifted_cache_gets_exact_attention_until_it_is_reset(tiny):
    tokens = random_tokens(260)
    results = []
    for sfi in (None, SMALL):
        llm = load(tiny(), sfi=sfi)
        llm.eval(tokens[:200])
        llm._ctx.kv_cache_seq_rm(0, 10, 60)
        llm._ctx.kv_cache_seq_shift(0, 60, -1, -50)
        llm.n_tokens = 150
        results.append(run(llm, tokens[200:], 5))
    np.testing.assert_allclose(*results, atol=5e-3)
    assert llm.sfi_stats.fast_steps == 0
    assert "shifted" in llm.sfi_stats.reason

    llm.reset()
    llm.eval(tokens[:200])
    assert [step(llm, token) for token in tokens[:2]] == ["slow", "fast"]
    assert llm.sfi_stats.reason is None
