"""However a context came by its tokens, it gives the logits of one that read them afresh."""

import ctypes
from contextlib import closing

import numpy as np
import pytest
from engine_tools import SMALL, random_tokens
from hypothesis import given, settings
from hypothesis import strategies as st

import sfi_gguf
from sfi_gguf.engine import backend, checkpoints
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.weights import Weights
from sfi_gguf.kv import kv_file
from sfi_gguf.kv.prefix import match
from sfi_gguf.policy import Kind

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


def resize(ctx, size):
    ctx.resize(ContextConfig(sfi=ctx.sfi, n_threads=1).params(size, KvTypes()))


def read(ctx, tokens, cancel=GO):
    for _ in ctx.read(ctx.tokens + tokens, cancel):
        pass


def assert_as_if_fresh(ctx, weights):
    read(ctx, random_tokens(2, seed=99))
    with context(weights, size_of(ctx)) as fresh:
        read(fresh, ctx.tokens)
        np.testing.assert_allclose(ctx.logits(), fresh.logits(), atol=0.05)


ACTIONS = st.tuples(st.sampled_from(["read", "step", "rewind", "grow", "copy", "file"]), st.integers(1, 300))


@settings(max_examples=8)
@given(actions=st.lists(ACTIONS, min_size=4, max_size=6))
def test_any_sequence_of_edits(weights, tmp_path_factory, actions):
    with context(weights, 2560) as ctx:
        read(ctx, random_tokens(330))
        for action, n in actions:
            if action == "read":
                read(ctx, random_tokens(n, seed=n))
            elif action == "step":
                assert all(ctx.step([token], GO) for token in random_tokens(n // 10, seed=n))
            elif action == "rewind":
                wanted = max(len(ctx.tokens) - n, 0)
                expected = ctx.tokens[: ctx.reach(wanted)]
                ctx.rewind(wanted)
                assert ctx.tokens == expected
            elif ctx.tokens:
                expected = list(ctx.tokens)
                move(ctx, action, weights, tmp_path_factory.getbasetemp() / "context.kv")
                assert ctx.tokens == expected
        assert_as_if_fresh(ctx, weights)


def move(ctx, how, weights, path):
    if how == "grow":
        resize(ctx, size_of(ctx) + 256)
    elif how == "file":
        kv_file.write(path, ctx, key="", model="", n_prompt=0)
        ctx.clear()
        assert kv_file.load(kv_file.peek(path), ctx, GO)
    else:
        with context(weights, size_of(ctx)) as other:
            other.copy_from(ctx)
            ctx.clear()
            ctx.copy_from(other)


def test_a_long_reply_can_be_taken_back_without_reading_the_prompt_again(weights):
    with context(weights) as ctx:
        read(ctx, random_tokens(500))
        for token in random_tokens(300, seed=1):
            ctx.step([token], GO)
        assert ctx.reach(499) >= 492
        assert ctx.reach(450) >= 436
        ctx.rewind(499)
        assert_as_if_fresh(ctx, weights)


def test_a_batch_that_is_cancelled_midway_leaves_the_earlier_ones(weights):
    tokens, cancel = random_tokens(1000), ctypes.c_int32()
    with context(weights) as ctx:
        reading = ctx.read(tokens, cancel)
        assert [next(reading), next(reading)] == [128, 256]
        decode = ctx._decode
        ctx._decode = lambda *batch: setattr(cancel, "value", 1) or decode(*batch)
        assert list(reading) == []
        assert ctx.tokens == tokens[:256]
        del ctx._decode
        assert_as_if_fresh(ctx, weights)


def test_checkpoints_are_bounded_and_closer_towards_the_end(tiny):
    with backend.logged(), closing(Weights(tiny("lfm2"))) as weights, context(weights, 4096) as ctx:
        read(ctx, random_tokens(4000))
        at = sorted(ctx.checkpoints.states)
    assert len(at) == checkpoints.MAX_COUNT
    assert at[-3:] == [3936, 3992, 3999]
    assert all(later - earlier <= max(128, (4000 - earlier) / 2) for earlier, later in zip([0, *at], at, strict=False))


def test_fast_steps_go_on_after_growing(tiny):
    with backend.logged(), closing(Weights(tiny())) as weights, context(weights, 256, SMALL) as ctx:
        read(ctx, random_tokens(250))
        kinds = []
        for i, token in enumerate(random_tokens(6)):
            if i == 3:
                resize(ctx, 512)
            before = ctx.stats
            ctx.step([token], GO)
            kinds.append((ctx.stats - before).fast_steps)
        assert kinds == [0, 1, 1, 0, 1, 1]
        assert ctx.stats.slow_steps == 2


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
