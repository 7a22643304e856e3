"""The CUDA scout against the float64 reference: the CPU scout's tests, and the sizes that matter only on a GPU."""

from dataclasses import replace

import pytest
from test_cuda_kernel import GPU_CASES, runner  # noqa: F401
from test_kernel import Case, Layer
from test_scout import (  # noqa: F401  (they run again here, on this file's fixtures)
    ROWS,
    scout,
    test_a_fast_step_draws_rows_by_their_claims_and_adds_the_tail,
    test_a_row_that_no_earlier_query_wanted_is_found_and_the_others_are_not_read,
    test_a_slow_step_codes_only_new_blocks_and_the_one_that_was_not_full,
    test_a_slow_step_tries_each_bar_on_its_own_queries,
    test_an_earlier_selection_hides_no_row_once_it_is_given_up,
    test_large_channels_that_cancel_do_not_mislead_it,
    test_queries_and_keys_without_meaning_find_only_candidates,
)

# ruff: noqa: F811  the fixtures are imported

pytestmark = pytest.mark.slow

NAMES = ("d80-g2", "d96-g3-3threads", "huge-logits", "softcap", "sink-logits", "q8_0", "two-jobs-a-head", "d512-q8_0")


@pytest.fixture(params=NAMES)
def case(request):
    return replace(GPU_CASES[request.param], rows=ROWS)


@pytest.mark.parametrize("n_multiprocessors", [1, 40])  # several blocks for a split, and splits with none
def test_a_head_may_find_most_of_the_layers_rows(runner, n_multiprocessors):
    layer = Layer(runner, Case(d=16, rows=5000, threads=n_multiprocessors), codes=True)
    slow, selected = layer.slow(layer.queries(), 4999, 0, n_scout=4000)
    q = layer.queries()
    q[0, :2] *= 0.1
    flat, sharp = scout(layer, q, slow, selected, 5000).sum(1)
    assert flat > sharp > 0
