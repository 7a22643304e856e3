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


def reference_scout(layer, q, slow, held, coded=None):
    k, v, rough = layer.k.values, layer.v.values, layer.runner.kernel != "cuda"
    coded = (coded or layer.k).unrounded[: slow.n_rows], layer.v.unrounded[: slow.n_rows]
    n = held.shape[1]
    return reference.Scout(q[0], k[:n], v[:n], coded, slow.recent_start, held, rough=rough, **layer.options)


def scout(layer, q, slow, selected, n_rows, echo=(), coded=None):
    """Takes a fast step, checks its rows and its output, and returns the rows found."""
    out = layer.fast(q, slow, n_rows, echo)
    held = reference.fast_step_rows(n_rows, N_SINK, slow.recent_start, selected, echo)[0]
    found = np.zeros_like(held)
    found[:, : slow.recent_start] = layer.runner.found[:, : slow.recent_start]

    expected = reference_scout(layer, q, slow, held, coded)
    bar = reference.choose_bar(layer.runner.ladder, slow.selector.n_scout * len(held))
    expected.assert_found(found, bar)
    np.testing.assert_allclose(out[0], expected.output(found, bar), rtol=0, atol=0.01)  # as a flipped level may
    return found


@pytest.mark.parametrize("n_selected", [0, N_SELECTED])
def test_a_fast_step_draws_rows_by_their_claims_and_adds_the_tail(runner, case, n_selected):
    layer = Layer(runner, case, max_selected=n_selected, codes=True)
    slow, selected = layer.slow(layer.queries(), case.rows - 10, n_selected, n_scout=N_SCOUT)
    echo = sorted({*selected[0, :9], *layer.rng.integers(N_SINK, slow.recent_start, 30)})
    steps = [case.rows - 9], [case.rows, echo]
    total = sum(scout(layer, layer.queries(), slow, selected, *step).sum() for step in steps)
    assert total > 0
    assert runner.kernel == "cuda" or runner.n_read == total


def test_a_slow_step_tries_each_bar_on_its_own_queries(runner, case):
    layer = Layer(runner, case, max_selected=0, codes=True)
    for n_rows in (ROWS - 100, ROWS):
        q = layer.queries()
        slow, selected = layer.slow(q, n_rows, 0, n_scout=N_SCOUT)
        held = reference.fast_step_rows(n_rows, N_SINK, slow.recent_start, selected)[0]
        np.testing.assert_allclose(runner.ladder, reference_scout(layer, q, slow, held).ladder(), rtol=0.03, atol=2e-3)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_row_that_no_earlier_query_wanted_is_found_and_the_others_are_not_read(runner, kv_type):
    layer = Layer(runner, Case(rows=ROWS, types=(kv_type, kv_type)), codes=True)
    slow, selected = layer.slow(layer.queries(), ROWS - 1, 0, n_scout=N_SCOUT)
    needles = [30, 1050]
    q = 3 * np.repeat(layer.k.values[needles, [0, 1]], 2, axis=0)[None].astype(np.float32)
    found = scout(layer, q, slow, selected, ROWS)
    assert found[[0, 1], needles].all()
    assert found.sum() < 50

    unread = ~found.T
    unread[:N_SINK] = unread[slow.recent_start :] = False
    layer.k.poison(unread)
    layer.v.poison(unread)
    assert np.array_equal(scout(layer, q, slow, selected, ROWS), found)


def test_a_slow_step_codes_only_new_blocks_and_the_one_that_was_not_full(runner):
    layer = Layer(runner, Case(rows=ROWS, threads=3), codes=True)
    layer.slow(layer.queries(), 600, 0, n_scout=N_SCOUT)

    # The op now sees other keys in the blocks that it has coded, and must keep their old codes.
    coded = layer.k
    layer.k = Cache(np.concatenate([-coded.values[:512], coded.values[512:]]))
    slow, selected = layer.slow(layer.queries(), ROWS - 1, 0, n_coded=512, n_scout=N_SCOUT)
    scout(layer, layer.queries(), slow, selected, ROWS, coded=coded)


def test_an_earlier_selection_hides_no_row_once_it_is_given_up(runner):
    layer = Layer(runner, Case(rows=ROWS), codes=True)
    q = layer.queries()
    _, earlier = layer.slow(q, ROWS - 2, N_SELECTED, n_scout=N_SCOUT)
    slow, selected = layer.slow(q, ROWS - 1, 0, n_scout=N_SCOUT)
    scout(layer, q, slow, selected, ROWS, sorted(earlier[0, :20]))


def test_a_layer_reads_about_as_many_rows_as_it_may_at_most(runner):
    layer = Layer(runner, Case(rows=4000, kv_heads=4, spread=1.5), codes=True)
    for n_scout in (100, 400):
        slow, selected = layer.slow(layer.queries(), 3999, 0, n_scout=n_scout)
        assert 0.2 < scout(layer, layer.queries(), slow, selected, 4000).sum() / (4 * n_scout) < 1.3


@pytest.mark.parametrize("size", [10, 40, 400])
def test_large_channels_that_cancel_do_not_mislead_it(runner, size):
    """Their codes do not cancel, so the guesses show strong rows where there are none."""
    layer = Layer(runner, Case(rows=ROWS, spread=0.5), codes=True)
    keys, q = layer.k.values, layer.queries()
    keys[:, :, :8] = np.repeat(layer.rng.normal(size=(ROWS, 2, 4)), 2, axis=2) * np.tile([1, -2], 4)
    keys[:, :, 1:8:2] += 0.5 * keys[:, :, [2, 4, 6, 0]]
    keys[:, :, 8] = -keys[:, :, :8].sum(2)
    keys[:, :, 9] = np.where(np.arange(ROWS) < N_SINK, 30, 0)[:, None]
    layer.k, q[:, :, :9], q[:, :, 9] = Cache(keys), size, 4
    layer.case = replace(layer.case, spread=size)  # for the tolerance
    slow, _ = layer.slow(q, ROWS - 1, 0, n_scout=2048)
    expected = reference.attention(q, layer.k.values, layer.v.values, np.ones((1, ROWS), bool), **layer.options)
    np.testing.assert_allclose(layer.fast(q, slow, ROWS), expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("value", [0.0, np.nan, 1e30])
def test_queries_and_keys_without_meaning_find_only_candidates(runner, value):
    layer = Layer(runner, Case(rows=ROWS), codes=True)
    if np.isnan(value):
        layer.k.poison(np.s_[300:320])
    q = np.full_like(layer.queries(), value)
    selector = Selector(n_sink=N_SINK, n_selected=N_SELECTED, n_scout=N_SCOUT)
    layer.run(q, Step(kind=SLOW, n_rows=1000, recent_start=900, selector=selector))
    layer.run(q, Step(kind=FAST, n_rows=1001, recent_start=900, n_held=N_SELECTED, selector=selector))
    assert (runner.ladder >= 0).all()
    assert not runner.found[:, :N_SINK].any()
    assert not runner.found[:, 900:1024].any()
