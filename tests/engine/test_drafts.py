"""Drafts change how long a reply takes, and nothing else."""

import ctypes
import itertools
import logging
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny_models
from chat_tools import contexts, open_model, words
from engine_tools import SCOUTING, SMALL, load, logits, random_tokens
from hypothesis import given, settings
from hypothesis import strategies as st

import sfi_gguf
from sfi_gguf import Conversation, SfiConfig, Text
from sfi_gguf.policy import Costs
from sfi_gguf.runtime import native

# Long enough for the ring of stored queries to go round, with boundaries that end a span at any step.
CONFIG = replace(SCOUTING, min_span=20, max_span=45, queries=8)
same_rounding = pytest.mark.skipif(
    native.kernel_name() not in (b"avx2", b"avx512"), reason="upstream's product rounds a batch otherwise than a step"
)


@pytest.fixture(scope="module")
def exact(tiny):
    """A model in Q8_0, for which a batch of steps gives the bits of single ones."""
    params, path = sfi_gguf.llama_model_quantize_default_params(), tiny().with_name("llama-q8_0.gguf")
    params.ftype = sfi_gguf.LLAMA_FTYPE_MOSTLY_Q8_0
    assert sfi_gguf.llama_model_quantize(bytes(tiny()), bytes(path), ctypes.byref(params)) == 0
    return path


@pytest.fixture(scope="module", autouse=True)
def free_drafts():
    """So that the clock decides nothing, and every match gives the longest draft."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Costs, "_fit", lambda _: [1.0] + [0.5 - n / 1000 for n in range(15)])
        yield


class Oracle:
    """A draft model that knows `tokens`, and errs now and then."""

    def __init__(self, tokens=(), errors=0.12):
        self.tokens, self._errors, self._rng = list(tokens), errors, random.Random(0)

    def __call__(self, history):
        known = self.tokens[len(history) : len(history) + 20]
        return np.array([300 if self._rng.random() < self._errors else token for token in known])


def write(llm, prompt, n, **options):
    """The tokens, and the logits that a program sees beside each."""
    tokens, rows = [], []
    for token in itertools.islice(llm.generate(prompt, **{"temp": 1.0, **options}), n):
        tokens.append(token)
        rows.append(logits(llm))
        assert llm.n_tokens == len(prompt) + len(tokens) - 1
    return tokens, np.array(rows)


def steps(llm):
    return llm.sfi_stats.fast_steps, llm.sfi_stats.slow_steps, llm.sfi_stats.dense_steps


def twins(path, config=CONFIG, **options):
    """A draft model makes llama-cpp-python keep all logits."""
    plain = load(path, sfi=replace(config, draft=0), logits_all=True, **options)
    return plain, load(path, sfi=config, draft_model=Oracle(), **options)


@same_rounding
@pytest.mark.parametrize(
    ("config", "n_prompt"),
    [(CONFIG, 300), (replace(CONFIG, scout=0), 30), (SfiConfig.dense(), 100)],
    ids=["scout", "outgrown", "dense"],
)
def test_accepted_and_rejected_drafts_leave_every_bit_and_every_step_as_it_was(exact, config, n_prompt):
    plain, drafted = twins(exact, config, n_ctx=768)
    prompt = random_tokens(n_prompt)
    reply, rows = write(plain, prompt, 400, repeat_penalty=1.2)
    drafted.draft_model.tokens = prompt + reply
    np.testing.assert_array_equal(write(drafted, prompt, 400, repeat_penalty=1.2)[1], rows)
    np.testing.assert_array_equal(drafted.scores[: plain.n_tokens], plain.scores[: plain.n_tokens])
    assert steps(drafted) == steps(plain)
    assert 250 < drafted.sfi_stats.accepted < drafted.sfi_stats.drafted - 200
    assert sfi_gguf.llama_memory_seq_pos_max(sfi_gguf.llama_get_memory(drafted.ctx), 0) == drafted.n_tokens - 1


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gpt-oss"])
def test_a_window_keeps_its_rows_through_rejected_drafts(tiny, family):
    """Every step is dense, so that no near tie in a selection can part the two. The window's cache goes round."""
    plain, drafted = twins(tiny(family), SfiConfig.dense(), swa_full=False, n_batch=32, n_ubatch=32)
    prompt = random_tokens(200)
    reply, rows = write(plain, prompt, 200)
    drafted.draft_model.tokens = prompt + reply

    def force(tokens, scores):
        return np.where(np.arange(len(scores)) == (prompt + reply)[len(tokens)], scores, -np.inf)

    forced = sfi_gguf.LogitsProcessorList([force])
    np.testing.assert_allclose(write(drafted, prompt, 200, logits_processor=forced)[1], rows, atol=0.02)
    assert 100 < drafted.sfi_stats.accepted < drafted.sfi_stats.drafted


ACTIONS = ["generate", "abandon", "rewind", "edit", "reset", "save", "load", "step"]


@same_rounding
@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "hybrid", "lfm2", "qwen3moe"])
@settings(max_examples=25)
@given(actions=st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(1, 40)), min_size=4, max_size=10))
def test_any_history_is_the_same_with_drafts(tiny, family, actions):
    """A generator that is abandoned stays open, and its draft with it, while the next action runs."""

    def live(llm, replies):
        saved, open_generators, seen = None, [], []
        llm.eval(random_tokens(270))
        for i, (action, n) in enumerate([("abandon", 9), *actions, ("generate", 30)]):
            history = llm.input_ids[: llm.n_tokens].tolist()
            if action in ("generate", "abandon", "edit"):
                prompt = (history[:-n] if action == "edit" else history) + random_tokens(2, i)
                if llm.draft_model:
                    llm.draft_model.tokens = prompt + replies[i] + [301] * 20
                generator = llm.generate(prompt, temp=1.0)
                reply = list(itertools.islice(generator, n))
                assert replies.setdefault(i, reply) == reply
                open_generators += [generator] * (action == "abandon")
                del generator
            elif action == "rewind" and llm.n_tokens > 150:
                llm.n_tokens -= n
                llm.eval([300])
            elif action == "reset":
                llm.reset()
                llm.eval(random_tokens(270, i))
            elif action == "save":
                saved = llm.save_state()
                seen.append(saved.llama_state)
            elif action == "load" and saved:
                llm.load_state(saved)
                llm.eval([300])
            elif action == "step":
                llm.eval([300])
            seen.append(logits(llm).tobytes())
        return seen, steps(llm)

    plain, drafted = twins(tiny(family, quantized=True), n_ctx=1024)
    replies = {}
    assert live(plain, replies) == live(drafted, replies)
    assert drafted.sfi_stats.accepted > 0


@pytest.mark.parametrize("change", ["stale", "gap"])
def test_a_draft_after_a_change_that_only_the_native_side_knows_is_taken_back(tiny, change):
    llm = load(tiny(), sfi=CONFIG, draft_model=lambda _: [3] * 8)  # a control token, which is never sampled
    generator = llm.generate(random_tokens(200), temp=0)
    list(itertools.islice(generator, 4))
    before = llm.sfi_stats
    if change == "gap":
        llm._ctx.kv_cache_seq_rm(0, 50, 60)
    else:
        for shift in (5, -5):
            llm._ctx.kv_cache_seq_shift(0, 0, -1, shift)
    list(itertools.islice(generator, 3))
    generator.close()
    taken = llm.sfi_stats - before
    assert (taken.slow_steps, taken.reason is None) == ((1, True) if change == "stale" else (0, False))
    assert sfi_gguf.llama_memory_seq_pos_max(sfi_gguf.llama_get_memory(llm.ctx), 0) == llm.n_tokens - 1 == 205


@pytest.mark.slow
def test_the_token_after_a_drafted_one_has_the_models_distribution(tiny):
    """F32 weights, whose batches round otherwise. The draft is always the likeliest of the four tokens allowed."""
    prompt = [*random_tokens(40), 300]
    plain = load(tiny(), sfi=replace(SMALL, draft=0))
    plain.eval([*prompt, 301])
    best = np.argsort(logits(plain))[-4:]
    chances = np.exp(logits(plain)[best]) / np.exp(logits(plain)[best]).sum()

    def start(tokens, scores):
        return np.where(np.arange(len(scores)) == 301, scores, -np.inf) if len(tokens) == len(prompt) else scores

    llm, counts, n = load(tiny(), sfi=SMALL, draft_model=lambda _: [best[-1]] * 3), Counter(), 800
    options = {"top_k": 4, "top_p": 1.0, "min_p": 0.0, "logits_processor": sfi_gguf.LogitsProcessorList([start])}
    for seed in range(n):
        llm.set_seed(seed)
        counts[write(llm, prompt, 3, **options)[0][1]] += 1
    assert llm.sfi_stats.accepted == counts[best[-1]] > 0
    assert sum((counts[token] - n * p) ** 2 / (n * p) for token, p in zip(best, chances, strict=True)) < 16.3  # 0.1%


@same_rounding
@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 150},
        {"max_tokens": 150, "temperature": 0.8, "top_k": 3, "repeat_penalty": 1.1},
        {"max_tokens": 60, "json_schema": {"type": "array", "items": {"enum": ["cat", "dog"]}, "minItems": 30}},
        {},  # until the context is full
    ],
    ids=["greedy", "sampled", "grammar", "full"],
)
def test_a_chat_drafts_by_default_and_says_the_same(exact, options):
    def talk(config):
        with open_model(exact, sfi=config, n_ctx=1100, chat_template="{{ messages[0].content }}") as model:
            chat = Conversation(model, **{"temperature": 0, "seed": 1, **options})
            first = chat.ask(words(300))
            stopped = chat.regenerate(stop=first.text[-9:-3]).result()
            held = list(contexts(model)[0].tokens)
        return (
            [(r.text, r.finish_reason, r.sfi.fast_steps, r.sfi.slow_steps) for r in (first, stopped)],
            held,
            first.sfi,
        )

    *said, stats = talk(CONFIG)
    *expected, plain = talk(replace(CONFIG, draft=0))
    assert said == expected
    assert 0 < stats.accepted < stats.drafted
    assert (plain.drafted, stats.draft_reason, plain.draft_reason) == (0, None, "the configuration asks for none")


def test_a_cancel_leaves_no_drafted_token_in_the_cache(tiny):
    with open_model(tiny(), sfi=CONFIG) as model:
        for n in range(5, 60, 9):
            reply = model.complete(words(300), temperature=0)
            for i, event in enumerate(reply):
                if isinstance(event, Text) and i == n:
                    reply.cancel()
            result = reply.result()
            assert result.finish_reason == "cancelled"
            assert len(contexts(model)[0].tokens) == result.prompt_tokens + result.reply_tokens - 1
        assert contexts(model)[0].stats.drafted > 0


def test_a_suspended_generator_counts_no_guess_and_spares_a_cache_that_the_program_has_refilled(tiny):
    llm = load(tiny(), sfi=CONFIG, draft_model=lambda _: [3] * 8)
    generator = llm.generate(random_tokens(200), temp=0)
    list(itertools.islice(generator, 4))
    assert (steps(llm), llm.sfi_stats.drafted, llm.sfi_stats.accepted) == ((2, 1, 2), 16, 0)

    llm._ctx.kv_cache_clear()
    llm._batch.set_batch(random_tokens(300), 0, False)
    llm._ctx.decode(llm._batch)
    generator.close()
    assert sfi_gguf.llama_memory_seq_pos_max(sfi_gguf.llama_get_memory(llm.ctx), 0) == 299


def test_a_generator_may_outlive_its_model(tiny):
    llm = load(tiny(), sfi=CONFIG, draft_model=lambda _: [3] * 8)
    generator = llm.generate(random_tokens(200), temp=0)
    list(itertools.islice(generator, 4))
    llm.close()
    generator.close()
    assert llm.sfi_stats.fast_steps == 2


def test_a_hybrid_without_snapshots_keeps_sfi_and_says_why_it_does_not_draft(tiny, caplog, monkeypatch):
    monkeypatch.setattr("sfi_gguf.engine.steps.llama_cpp.llama_n_rs_seq", lambda _: 0)
    with caplog.at_level(logging.WARNING, "sfi_gguf"):
        llm = load(tiny("lfm2"), sfi=SMALL, draft_model=lambda _: [300])
    write(llm, random_tokens(200), 10)
    assert (llm.sfi_stats.drafted, llm.sfi_stats.fast_steps > 0) == (0, True)
    assert "recurrent state" in llm.sfi_stats.draft_reason
    assert "draft_model is not used" in caplog.text


def test_a_draft_ends_at_a_token_that_is_not_in_the_vocabulary_and_at_the_contexts_end(tiny):
    llm = load(tiny(), sfi=SfiConfig(), n_ctx=256, draft_model=lambda _: [3, 3, tiny_models.N_VOCAB, 3])
    assert llm(random_tokens(250), max_tokens=None, temperature=0)["usage"]["total_tokens"] == 256
    assert llm.sfi_stats.drafted == 2 + 2 + 2 + 2 + 1
