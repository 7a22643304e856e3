"""No step uses a selection, or a key's code, that was made before the cache changed."""

import ctypes
import itertools
from dataclasses import replace

import numpy as np
import pytest
import tiny_models
from engine_tools import SCOUTING, SMALL, Watched, load, random_tokens, step
from hypothesis import given, settings
from hypothesis import strategies as st

import sfi_gguf
from sfi_gguf.policy import Kind
from sfi_gguf.runtime import native

ACTIONS = st.lists(
    st.tuples(st.sampled_from(["generate", "rewind", "edit", "reset", "save", "load"]), st.integers(1, 30)),
    min_size=4,
    max_size=12,
)


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2"])
@settings(max_examples=15)
@given(actions=ACTIONS)
@pytest.mark.slow
def test_any_history_leaves_the_op_equal_to_the_reference(tiny, family, actions):
    # No span ends in so few steps, so a step is slow exactly when something has made the selection stale.
    follow(load(tiny(family), Watched, sfi=replace(SCOUTING, min_span=500, max_span=500), n_ctx=1024), family, actions)


def follow(llm, family, actions):
    seeds = itertools.count()
    llm.eval(random_tokens(270, next(seeds)))  # rewinds reach into the first block of codes
    saved, invalidated = llm.save_state(), True

    for action, n in actions:
        history = llm.input_ids[: llm.n_tokens].tolist()
        if action in ("generate", "edit"):
            prompt = history if action == "generate" else history[:-n] + random_tokens(n, next(seeds))
            for _ in itertools.islice(llm.generate([*prompt, *random_tokens(1, n)], temp=1.0), n % 12 + 1):
                llm.check_calls()
            invalidated = n % 12 == 0  # it only read its prompt
        elif action == "rewind" and family != "lfm2" and llm.n_tokens > 120:
            llm.n_tokens -= n
            invalidated = True
        elif action == "reset":
            llm.reset()
            llm.eval(random_tokens(len(history), next(seeds)))
            invalidated = True
        elif action == "save":
            saved = llm.save_state()
        elif action == "load":
            llm.load_state(saved)
            invalidated = True

        llm.calls.clear()
        kind = step(llm, random_tokens(1, next(seeds))[0])
        assert kind == ("slow" if invalidated else "fast")
        llm.check_calls()
        invalidated = False


def force_fast(llm):
    """Asks the native side for a fast step, whatever the wrapper would have planned, and returns what ran."""
    plan = native.Plan(kind=Kind.FAST, selector=native.selector(SMALL, llm.n_tokens + 1), n_echo=5)
    plan.echo[:5] = [-7, 10, 10, 10**9, llm.n_tokens]  # only row 10 is a candidate
    native.set_plans(llm.ctx, plan, 1)
    llm._batch.set_batch([300], llm.n_tokens, False)
    llm.calls.clear()
    llm._ctx.decode(llm._batch)
    llm.n_tokens += 1
    return Kind(llm.check_calls()[-1].step.kind)


def restore_natively(llm, _):
    state = load(llm.model_path, sfi=SMALL, n_ctx=llm.n_ctx())
    state.eval(random_tokens(llm.n_tokens, seed=9))
    data = state.save_state().llama_state
    assert sfi_gguf.llama_state_set_data(llm.ctx, (ctypes.c_uint8 * len(data)).from_buffer_copy(data), len(data))


def rewind_natively(llm, _):
    llm.n_tokens -= 1
    llm._ctx.kv_cache_seq_rm(0, llm.n_tokens, -1)


def rewrite_natively(llm, _):
    llm.n_tokens = 100
    llm.eval(random_tokens(500, seed=9))


def shift_natively(llm, _):
    """Drops the oldest rows, as an app does at a full context, and then compacts the cache through a saved state."""
    llm._ctx.kv_cache_seq_rm(0, 0, 50)
    llm._ctx.kv_cache_seq_shift(0, 50, -1, -50)
    llm.n_tokens -= 50
    llm.load_state(llm.save_state())


def shift_there_and_back(llm, _):
    llm._ctx.kv_cache_seq_shift(0, 0, -1, 5)
    llm._ctx.kv_cache_seq_shift(0, 0, -1, -5)


def set_an_adapter(llm, folder):
    adapter = sfi_gguf.llama_adapter_lora_init(llm.model, bytes(tiny_models.write_lora(folder / "lora.gguf")))
    adapters = (sfi_gguf.llama_adapter_lora_p_ctypes * 1)(adapter)
    assert sfi_gguf.llama_set_adapters_lora(llm.ctx, adapters, 1, (ctypes.c_float * 1)(1.0)) == 0


def abort_a_step(llm, _):
    abort = sfi_gguf.ggml_abort_callback(lambda _: True)
    sfi_gguf.llama_set_abort_callback(llm.ctx, abort, None)
    with pytest.raises(RuntimeError, match="llama_decode"):
        llm.eval([300])
    sfi_gguf.llama_set_abort_callback(llm.ctx, sfi_gguf.ggml_abort_callback(), None)


@pytest.mark.parametrize(
    "change", [restore_natively, rewind_natively, shift_there_and_back, set_an_adapter, abort_a_step]
)
def test_the_native_side_turns_a_stale_fast_step_into_a_slow_one(tiny, tmp_path, change):
    llm = load(tiny(), Watched, sfi=SMALL)
    llm.eval(random_tokens(200))
    assert step(llm, 300) == "slow"
    assert force_fast(llm) == Kind.FAST
    change(llm, tmp_path)
    assert [force_fast(llm), force_fast(llm)] == [Kind.SLOW, Kind.FAST]


@pytest.mark.parametrize("change", [restore_natively, rewrite_natively, shift_natively])
def test_the_codes_of_whole_blocks_follow_the_cache(tiny, tmp_path, change):
    llm = load(tiny(), Watched, sfi=SCOUTING, n_ctx=1024)
    llm.eval(random_tokens(600))
    assert step(llm, 300) == "slow"
    change(llm, tmp_path)
    llm.calls.clear()
    for kind in ("slow", "fast", "fast"):
        assert step(llm, 301) == kind
        llm.check_calls()
    assert any(llm.scouted(0, 2))


def test_a_refused_token_leaves_no_plan_behind(tiny):
    llm = load(tiny(), sfi=SMALL, n_ctx=256)
    llm.eval(random_tokens(255))
    assert step(llm, 300) == "slow"
    for token in (300, -5, 10**6):  # the context is full, and then the ids are not in the vocabulary
        with pytest.raises(RuntimeError):
            llm.eval([token])
    llm.n_tokens = 200
    before = llm.sfi_stats
    next(llm.generate([*llm.input_ids[:200], 301]))
    assert (llm.sfi_stats - before).dense_steps == 1


def test_the_first_selection_of_a_reply_pools_the_prompts_last_queries(tiny):
    paper = sfi_gguf.SfiConfig(recent=16, max_selected=30, echo=0, look_ahead=0, refine=True, scout=0)
    llm = load(tiny(), Watched, sfi=paper, n_batch=64)
    llm.eval(random_tokens(197))  # its last 16 tokens span two batches
    prompt = [np.concatenate([call.q for call in llm.calls if call.layer == layer]) for layer in (0, 1)]
    for _ in range(2):  # a regenerated reply pools them too
        llm.n_tokens, llm.calls = 197, []
        llm.eval([300])
        for call in llm.check_calls():
            llm.check_selection(call, np.concatenate([call.q, prompt[call.layer][-16:]]))


@pytest.mark.parametrize(("queries", "heard"), [(1, [[], []]), (4, [[16], [33]]), (7, [[8, 16], [16, 25, 33]])])
def test_a_refresh_makes_up_its_queries_from_every_eighth_fast_step(tiny, queries, heard):
    """Two query heads share a KV head here, and steps 0, 20 and 40 are slow."""
    config = replace(SMALL, min_span=20, max_span=20, queries=queries)
    llm = load(tiny(), Watched, sfi=config)
    llm.eval(random_tokens(200))
    for seed in (1, 2):  # a regenerated reply hears nothing of the one before
        llm.n_tokens, steps = 200, []
        for i, token in enumerate(random_tokens(41, seed)):
            llm.calls = []
            llm.eval([token])
            steps.append(llm.check_calls())
            for layer, call in enumerate(steps[i] if i in (20, 40) else []):
                llm.check_selection(call, np.concatenate([steps[j][layer].q for j in (i, *heard[i // 40])]))
