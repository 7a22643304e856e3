"""However a context came by its tokens, it gives the logits of one that read them afresh."""

import ctypes
from contextlib import closing

import numpy as np
import pytest
from engine_tools import SMALL, random_tokens
from hypothesis import given, settings
from hypothesis import strategies as st

import sfi_gguf
from sfi_gguf.engine import checkpoints, kv_file
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.prefix import match
from sfi_gguf.policy import Kind
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights

KINDS = ("llama", "gemma3", "gemma4", "qwen35", "lfm2", "mamba")
GO = ctypes.c_int32()


@pytest.fixture(scope="module", params=KINDS)
def weights(request, tiny):
    with backend.logged(), closing(Weights(tiny(request.param))) as loaded:
        yield loaded


def context(weights, size=1024, sfi=None):
    config = sfi or sfi_gguf.SfiConfig.dense()
    return closing(Context.open(weights, ContextConfig(sfi=config, n_threads=1, n_outputs=2), size, KvTypes()))


def size_of(ctx):
    return sfi_gguf.llama_n_ctx(ctx.ctx)


def read(ctx, tokens, cancel=GO):
    for _ in ctx.read(ctx.tokens + tokens, cancel):
        pass


def assert_as_if_fresh(ctx, weights):
    read(ctx, random_tokens(2, seed=99))
    with context(weights, size_of(ctx)) as fresh:
        read(fresh, ctx.tokens)
        np.testing.assert_allclose(ctx.logits(), fresh.logits(), atol=0.05)


ACTIONS = st.tuples(st.sampled_from(["read", "step", "rewind", "copy", "file"]), st.integers(1, 300))


@settings(max_examples=8)
@given(actions=st.lists(ACTIONS, min_size=4, max_size=6))
def test_any_sequence_of_edits(weights, tmp_path_factory, actions):
    with context(weights, 2560) as ctx:
        read(ctx, random_tokens(330))
        for action, n in actions:
            if action == "read":
                read(ctx, random_tokens(n, seed=n))
            elif action == "step":
                assert all(ctx.step([token]) for token in random_tokens(n // 10, seed=n))
            elif action == "rewind":
                wanted = max(len(ctx.tokens) - n, 0)
                expected = ctx.tokens[: ctx.most_kept(wanted)]
                ctx.rewind(wanted)
                assert ctx.tokens == expected
            elif ctx.tokens:
                expected = list(ctx.tokens)
                move(ctx, action, weights, tmp_path_factory.getbasetemp() / "context.kv")
                assert ctx.tokens == expected
        assert_as_if_fresh(ctx, weights)


def move(ctx, how, weights, path):
    if how == "file":
        kv_file.write(path, ctx, key="", model="", n_prompt=0)
        ctx.clear()
        assert kv_file.load(kv_file.peek(path), ctx, GO)
    else:
        with context(weights, size_of(ctx)) as other:
            other.copy_from(ctx, len(ctx.tokens))
            ctx.clear()
            ctx.copy_from(other, len(other.tokens))


def test_a_long_reply_can_be_taken_back_without_reading_the_prompt_again(weights):
    with context(weights) as ctx:
        read(ctx, random_tokens(500))
        for token in random_tokens(300, seed=1):
            ctx.step([token])
        assert ctx.most_kept(499) >= 492
        assert ctx.most_kept(450) >= 436
        ctx.rewind(499)
        assert_as_if_fresh(ctx, weights)


def test_a_batch_that_is_cancelled_midway_leaves_the_earlier_ones(weights):
    tokens, cancel = random_tokens(1000), ctypes.c_int32()
    with context(weights) as ctx:
        reading = ctx.read(tokens, cancel)
        assert [next(reading), next(reading)] == [128, 256]
        run = ctx.run
        ctx.run = lambda *batch: setattr(cancel, "value", 1) or run(*batch)
        assert list(reading) == []
        assert ctx.tokens == tokens[:256]
        del ctx.run
        assert_as_if_fresh(ctx, weights)


def test_checkpoints_are_bounded_and_closer_towards_the_end(tiny):
    with backend.logged(), closing(Weights(tiny("lfm2"))) as weights, context(weights, 4096) as ctx:
        read(ctx, random_tokens(4000))
        at = sorted(ctx.checkpoints.states)
    assert len(at) == checkpoints.MAX_COUNT
    assert at[-3:] == [3936, 3992, 3999]
    assert all(later - earlier <= max(128, (4000 - earlier) / 2) for earlier, later in zip([0, *at], at, strict=False))


@pytest.mark.parametrize("sfi", [sfi_gguf.SfiConfig.dense(), None], ids=["ours", "stock"])
def test_a_copy_of_a_start(weights, sfi):
    config = ContextConfig(sfi=sfi, n_threads=1)
    source, copy = (Context.open(weights, config, 1024, KvTypes()) for _ in range(2))
    with closing(source), closing(copy):
        read(source, random_tokens(900))
        copy.copy_from(source, 300, ctypes.c_int32(1))
        assert copy.tokens == []
        copy.copy_from(source, 300)
        assert copy.tokens == source.tokens[: source.most_kept(300)] != []
        assert_as_if_fresh(copy, weights)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_cache_that_was_filled_in_place_takes_steps_and_rewinds(tiny, family):
    """It is deeper than a sliding window's cache is long."""
    with backend.logged(), closing(Weights(tiny(family))) as weights, context(weights, 2048, SMALL) as ctx:
        assert not ctx.fill(random_tokens(2049))
        assert ctx.fill(random_tokens(1500))
        read(ctx, random_tokens(100))
        ctx.rewind(1500)
        assert [*ctx.step([300, 301]), *ctx.step([301, 302]), len(ctx.tokens)] == [
            Kind.SLOW,
            Kind.FAST,
            Kind.FAST,
            1503,
        ]
        assert np.isfinite(ctx.logits()).all()


class Spelled:
    piece = staticmethod(str.encode)
    is_special = staticmethod(lambda token: token == "<end>")


@pytest.mark.parametrize(
    ("cached", "prompt", "expected"),
    [
        ("a bc d e", "a b cd e f", (4, 4)),
        ("a b c d", "a bc d e", (4, 3)),
        ("a bc d", "a b cx", (1, 1)),
        ("a b", "a bc", (1, 1)),
        ("a <end> b", "a < end> b", (1, 1)),
    ],
)
def test_the_same_text_in_other_tokens_matches(cached, prompt, expected):
    assert match(cached.split(), prompt.split(), Spelled) == expected
    assert match(cached.split(), prompt.split(), None) == (1, 1)
