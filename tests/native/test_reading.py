"""Sparse reading in the CPU op, against dense attention in float64."""

from dataclasses import replace

import numpy as np
import pytest
import reference
from kernel_runner import DENSE, Cache, Step
from test_kernel import CASES, Case, Layer, causal, command, runner  # noqa: F401

# ruff: noqa: F811  the fixtures are imported

FIRST, SAMPLED, NEAR = 64, 192, 256
SMALL = Case(rows=2400, kv_heads=1, spread=0.3)


def read(layer, q, sparse=(0, 1 << 20)):
    n = layer.case.rows
    step = Step(kind=DENSE, n_rows=n, sparse_begin=sparse[0], sparse_end=sparse[1])
    return layer.run(q, step, causal(len(q), n, n))[0]


def dense(layer, q):
    n = layer.case.rows
    return reference.attention(q, layer.k.values, layer.v.values, causal(len(q), n, n), **layer.options)


def with_a_sink(layer, n_tokens, logit):
    """Queries that give row 0 this logit, through channel 0 alone."""
    keys, q = layer.k.values.copy(), layer.queries(n_tokens)
    keys[..., 0] = keys[0] = 0
    keys[0, :, 0], q[..., 0] = logit, 1 / layer.options["scale"]
    layer.k = Cache(keys, layer.case.types[0])
    return q


def rows_read(layer, q):
    """How many times each row counts for the first query, as the digits of values that differ in one row at a time."""
    n, d = layer.case.rows, layer.v.values.shape[-1]
    counts = []
    for first in range(0, n, d):
        layer.v = Cache(np.eye(n, d, -first)[:, None])
        counts.append(read(layer, q)[0, 0] / np.maximum(dense(layer, q)[0, 0], 1e-30))
    return np.concatenate(counts)[:n]


@pytest.mark.parametrize("name", [name for name in CASES if name != "huge-logits"])
def test_each_query_finds_a_far_row_that_no_other_wants(runner, name):
    layer = Layer(runner, replace(CASES[name], rows=1500, spread=0.3))
    case, q = layer.case, with_a_sink(layer, 20, 7)
    wanted = layer.rng.choice(np.arange(FIRST, 1500 - 20 - NEAR), q.shape[:2], replace=False)
    keys = layer.k.values[wanted, np.arange(q.shape[1]) // case.group]
    q += 14 / layer.options["scale"] * keys / (keys**2).sum(axis=-1, keepdims=True)

    expected = dense(layer, q)
    assert np.std(read(layer, q) - expected) < 0.05 * np.std(expected) + 0.03 * bool(case.softcap)


def test_a_head_that_looks_everywhere_is_read_densely(runner):
    layer = Layer(runner, replace(SMALL, spread=0.05))
    q = layer.queries(20)
    np.testing.assert_allclose(read(layer, q), dense(layer, q), atol=2e-3)


def test_a_head_with_little_far_attention_reads_few_far_rows_and_counts_each_for_many(runner):
    layer = Layer(runner, replace(SMALL, rows=1792, d_v=256, group=1, spread=0.05))
    counts = rows_read(layer, with_a_sink(layer, 16, 8.5))
    far = counts[FIRST : 1792 - 16 - NEAR]
    np.testing.assert_allclose(counts[:FIRST], 1, rtol=0.25)  # where a question may stand
    np.testing.assert_allclose(counts[1792 - 16 - NEAR : 1792 - 15], 1, rtol=0.25)
    assert SAMPLED < np.count_nonzero(far) < SAMPLED + 0.1 * len(far)
    assert far.mean() == pytest.approx(1, abs=0.2)


def test_only_whole_chunks_within_the_given_positions_are_sparse(runner):
    layer = Layer(runner, replace(SMALL, rows=1400, group=1))
    q = with_a_sink(layer, 384, 8)
    errors = np.abs(read(layer, q, (1400 - 300, 1400 - 100)) - dense(layer, q)).reshape(3, -1).max(axis=1)
    assert list(errors > 2e-3) == [False, True, False]


def test_the_rows_drawn_do_not_depend_on_the_threads(runner):
    layers = [Layer(runner, replace(SMALL, kv_heads=2, spread=2.0, threads=n)) for n in (1, 7)]
    one, seven = (read(layer, with_a_sink(layer, 24, 9)) for layer in layers)
    np.testing.assert_allclose(one, seven, atol=2e-3)


@pytest.mark.parametrize("fault", ["nan", "zeros", "huge"])
def test_broken_or_extreme_keys_leave_the_draw_within_its_arrays(runner, fault):
    layer = Layer(runner, replace(SMALL, rows=700, kv_heads=2, spread=3000.0 if fault == "huge" else 1.0))
    if fault == "nan":
        layer.k.poison(np.s_[100:300, 0])
    elif fault == "zeros":
        layer.k = Cache(0 * layer.k.values)
    assert np.isfinite(read(layer, layer.queries(17))[:, 2:]).all()
