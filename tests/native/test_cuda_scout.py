"""The CUDA scout against the float64 reference: the CPU scout's tests, and the sizes that matter only on a GPU."""

from dataclasses import replace

import pytest
from test_cuda_kernel import GPU_CASES, runner  # noqa: F401
from test_kernel import Case, Layer
from test_scout import (  # noqa: F401  (they run again here, on this file's fixtures)
    ROWS,
    assert_best_guesses,
    scout,
    test_a_fast_step_adds_the_rows_with_the_best_guesses,
    test_a_row_that_no_earlier_query_wanted_is_found_and_the_others_are_not_read,
    test_a_slow_step_codes_only_new_blocks_and_the_one_that_was_not_full,
    test_queries_and_keys_without_meaning_find_only_candidates,
)

# ruff: noqa: F811  the fixtures are imported

pytestmark = pytest.mark.slow

NAMES = ("d80-g2", "d96-g3-3threads", "huge-logits", "softcap", "sink-logits", "q8_0", "two-jobs-a-head", "d512-q8_0")


@pytest.fixture(params=NAMES)
def case(request):
    return replace(GPU_CASES[request.param], rows=ROWS)


@pytest.mark.parametrize("n_multiprocessors", [1, 40])  # several blocks for a split, and splits with none
def test_the_layer_finds_its_quota_and_a_head_may_take_most_of_it(runner, n_multiprocessors):
    layer = Layer(runner, Case(d=16, rows=3000, spread=1.5, threads=n_multiprocessors), codes=True)
    slow, selected = layer.slow(layer.queries(), 2999, 45, n_scout=400)
    q = layer.queries()
    q[0, :2] *= 0.1
    found, held = scout(layer, q, slow, selected, 3000)
    assert_best_guesses(layer, q, slow, found, held)
    assert found.sum() == pytest.approx(800, rel=0.25)
    assert found.sum(1).max() > 500
