"""The CUDA op against the float64 reference: the CPU op's tests of a step, and the sizes that matter only on a GPU."""

from dataclasses import replace

import cuda_tools
import numpy as np
import pytest
import reference
from kernel_runner import DENSE, Step
from test_kernel import (  # noqa: F401  (they run again here, on this file's fixtures)
    CASES,
    N_RECENT,
    N_SINK,
    Case,
    Layer,
    test_a_broken_models_nans_still_give_valid_rows,
    test_a_dense_step_equals_the_reference_and_reads_no_padding,
    test_a_fast_step_equals_masked_dense_attention_and_reads_only_its_rows,
    test_a_refresh_copies_only_the_rows_that_changed,
    test_a_refresh_hears_the_queries_that_fast_steps_stored_and_the_prompts_are_kept,
    test_every_candidate_can_be_selected,
    test_the_selector_equals_its_reference,
    test_ties_go_to_the_newest_rows,
)

pytestmark = pytest.mark.slow

# `threads` is the number of multiprocessors here. A GPU declines q4_0, so those cases take q8_0.
GPU_CASES = {
    name.replace("q4_0", "q8_0-for-q4_0"): replace(case, types=tuple(t.replace("q4", "q8") for t in case.types))
    for name, case in CASES.items()
} | {
    "d16-more-heads-than-warps": Case(d=16, kv_heads=17, group=1, rows=130),
    "d32-q8_0": Case(d=32, kv_heads=3, types=("q8_0", "q8_0")),
    "two-jobs-a-head": Case(group=12, rows=150, threads=4),
    "d320-three-slices": Case(d=320, kv_heads=1, rows=150),
    "d512-q8_0": Case(d=512, kv_heads=1, rows=150, types=("q8_0", "q8_0")),
}


@pytest.fixture(params=GPU_CASES.values(), ids=GPU_CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def runner():
    runner = cuda_tools.CudaRunner(cuda_tools.runner_command())
    yield runner
    runner.close()


def test_a_long_cache_takes_every_split_and_several_rounds_of_the_selection(runner):
    layer = Layer(runner, Case(d=16, kv_heads=1, rows=34_000, threads=132), max_selected=1300)
    n_held = 0
    for n_rows, n_selected, refine in ((33_900, 1100, False), (33_990, 1300, True)):
        q = layer.queries()
        slow, selected = layer.slow(q, n_rows, n_selected, n_held, look_ahead=16, refine=refine)
        layer.check_selection(q, slow, selected)
        n_held = n_selected

    echo = sorted({*selected[0, :200], *layer.rng.integers(N_SINK, slow.recent_start, 312)})
    q, visible = layer.queries(), reference.fast_step_rows(34_000, N_SINK, slow.recent_start, selected, echo)
    layer.check(q, layer.fast(q, slow, 34_000, echo), visible)


def test_ties_go_to_the_newest_rows_across_warps(runner):
    layer = Layer(runner, Case(d=16, kv_heads=1, rows=3000), max_selected=1500)
    for n_rows, n_held in ((2900, 0), (3000, 1500)):
        slow, selected = layer.slow(0 * layer.queries(), n_rows, 1500, n_held)
        assert sorted(selected[0]) == list(range(slow.recent_start - 1500, slow.recent_start))


@pytest.mark.parametrize("refine", [False, True])
def test_the_longest_look_ahead_reaches_across_windows(runner, refine):
    layer = Layer(runner, Case(d=16, rows=1500, spread=12.0, threads=1), max_selected=700)
    q = layer.queries()
    layer.check_selection(q, *layer.slow(q, 1500, 700, look_ahead=256, refine=refine))


def test_a_dense_step_keeps_its_query_for_the_selector(runner):
    layer = Layer(runner, Case(d=320, d_v=16))
    queries = layer.queries(4)
    for i in range(3):
        layer.run(queries[i : i + 1], Step(kind=DENSE, n_rows=303 + i))  # round the end of the ring
    layer.check_selection(queries, *layer.slow(queries[3:], 306, 40, n_pool=3))


def test_a_new_selection_forgets_the_rows_of_a_longer_cache(runner):
    layer = Layer(runner, Case())
    _, old = layer.slow(layer.queries(), 333, 70)
    slow, selected = layer.slow(layer.queries(), 100, 20)
    slow, selected = layer.slow(layer.queries(), 332, 20, n_held=20)

    echo = sorted({*old[0]} - {332 - 1 - N_RECENT})
    q = layer.queries()
    layer.check(
        q, layer.fast(q, slow, 333, echo), reference.fast_step_rows(333, N_SINK, slow.recent_start, selected, echo)
    )


def test_the_same_call_gives_the_same_bits_in_any_order_of_threads(runner):
    layer = Layer(runner, Case(d=128, group=4, threads=6))
    q = layer.queries()
    slow, _ = layer.slow(q, 333, 70, look_ahead=16, refine=True)
    (out, slots), *others = (layer.run(q, slow) for _ in range(4))
    for other_out, other_slots in others:
        np.testing.assert_array_equal(other_out, out)
        np.testing.assert_array_equal(other_slots, slots)
