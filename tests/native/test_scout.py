"""The scout against its float64 reference, on every instruction set and under the sanitizers."""

from dataclasses import replace

import numpy as np
import pytest
import reference
from kernel_runner import FAST, SLOW, Cache, Selector, Step
from test_kernel import CASES, N_SINK, Case, Layer, command, runner  # noqa: F401

# ruff: noqa: F811  the fixtures are imported

ROWS, N_SELECTED, N_SCOUT = 1100, 45, 120


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    return replace(request.param, rows=ROWS)


def scout(layer, q, slow, selected, n_rows, echo=(), **step):
    """Takes a fast step, checks its output, and returns the rows found and those that it reads anyway."""
    out = layer.fast(q, slow, n_rows, echo, **step)
    held = reference.fast_step_rows(n_rows, N_SINK, slow.recent_start, selected, echo)[0]
    found = np.zeros_like(held)
    found[:, : slow.recent_start] = layer.runner.found[:, : slow.recent_start]
    assert not (found & held).any()
    layer.check(q, out, (held | found)[None])
    return found, held


def assert_best_guesses(layer, q, slow, found, held, **more):
    keys, options = layer.k.values, {"n_scout": slow.selector.n_scout, **layer.options}
    options["cuda"] = layer.runner.kernel == "cuda"
    reference.assert_best_guesses(q[0], keys, slow.n_rows, slow.recent_start, held, found, **options, **more)


def test_a_fast_step_adds_the_rows_with_the_best_guesses(runner, case):
    layer = Layer(runner, case, codes=True)
    slow, selected = layer.slow(layer.queries(), ROWS - 10, N_SELECTED, n_scout=N_SCOUT)
    echo = sorted({*selected[0, :9], *layer.rng.integers(N_SINK, slow.recent_start, 30)})
    total = 0
    for n_rows, rows in ((ROWS - 9, ()), (ROWS, echo)):
        q = layer.queries()
        found, held = scout(layer, q, slow, selected, n_rows, rows)
        assert_best_guesses(layer, q, slow, found, held)
        total += found.sum()
    assert runner.kernel == "cuda" or runner.n_read == total
    assert case.spread > 100 or 0.5 < total / (2 * N_SCOUT * case.kv_heads) < 1.6


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_row_that_no_earlier_query_wanted_is_found_and_the_others_are_not_read(runner, kv_type):
    layer = Layer(runner, Case(rows=ROWS, types=(kv_type, kv_type)), codes=True)
    slow, selected = layer.slow(layer.queries(), ROWS - 1, N_SELECTED, n_scout=16)
    needles = [next(row for row in range(start, ROWS) if row not in selected[i]) for i, start in enumerate((30, 1050))]
    q = 3 * np.repeat(layer.k.values[needles, [0, 1]], 2, axis=0)[None].astype(np.float32)
    found, _ = scout(layer, q, slow, selected, ROWS)
    assert found[[0, 1], needles].all()

    unread = ~found.T
    unread[:N_SINK] = unread[slow.recent_start :] = False
    layer.k.poison(unread)
    layer.v.poison(unread)
    assert np.array_equal(scout(layer, q, slow, selected, ROWS)[0], found)


def test_a_slow_step_codes_only_new_blocks_and_the_one_that_was_not_full(runner):
    layer = Layer(runner, Case(rows=ROWS, threads=3), codes=True)
    layer.slow(layer.queries(), 600, N_SELECTED, n_scout=N_SCOUT)

    # The op now sees other keys in the blocks that it has coded, and must keep their old codes.
    coded = layer.k
    layer.k = Cache(np.concatenate([-coded.values[:512], coded.values[512:]]))
    slow, selected = layer.slow(layer.queries(), ROWS - 1, N_SELECTED, n_coded=512, n_scout=N_SCOUT)
    q = layer.queries()
    assert_best_guesses(layer, q, slow, *scout(layer, q, slow, selected, ROWS), coded=coded.values)


def test_a_heads_need_follows_the_attention_that_its_selection_loses(runner, case):
    layer = Layer(runner, case, codes=True)
    q = layer.queries()
    slow, selected = layer.slow(q, ROWS, N_SELECTED, n_scout=N_SCOUT)
    x = reference.logits(q, layer.k.values, layer.options["scale"], case.softcap)[0]
    p = reference.softmax(np.column_stack([x, layer.options["sinks"]]) if case.sinks else x)[:, :ROWS]
    held = np.repeat(reference.fast_step_rows(ROWS, N_SINK, slow.recent_start, selected)[0], case.group, axis=0)
    np.testing.assert_allclose(runner.need, reference.need((p * ~held).sum(1)), atol=5e-3)


def test_a_layer_gets_rows_and_looks_into_blocks_by_its_need(runner):
    layer = Layer(runner, Case(rows=4000, kv_heads=4, spread=1.5), codes=True)
    slow, selected = layer.slow(layer.queries(), 3999, N_SELECTED, n_scout=400)
    q, need = layer.queries(), runner.need.mean()
    for share in (0.5, 2):
        found, held = scout(layer, q, slow, selected, 4000, mean_need=need / share)
        assert_best_guesses(layer, q, slow, found, held, share=share)
        assert found.sum() / 4 == pytest.approx(400 * share, rel=0.2)


@pytest.mark.parametrize("value", [0.0, np.nan, 1e30])
def test_queries_and_keys_without_meaning_find_only_candidates(runner, value):
    layer = Layer(runner, Case(rows=ROWS), codes=True)
    if np.isnan(value):
        layer.k.poison(np.s_[300:320])
    q = np.full_like(layer.queries(), value)
    selector = Selector(n_sink=N_SINK, n_selected=N_SELECTED, n_scout=N_SCOUT)
    layer.run(q, Step(kind=SLOW, n_rows=1000, recent_start=900, selector=selector))
    layer.run(q, Step(kind=FAST, n_rows=1001, recent_start=900, n_held=N_SELECTED, selector=selector))
    assert np.isfinite(runner.need).all()
    assert not runner.found[:, :N_SINK].any()
    assert not runner.found[:, 900:1024].any()
