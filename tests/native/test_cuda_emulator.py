"""The emulator is worth trusting only if broken kernels fail in it."""

import re
from contextlib import suppress

import cuda_tools
import pytest
import test_cuda_kernel
import test_kernel
import test_scout
from test_kernel import Case

pytestmark = pytest.mark.slow

SOURCES = cuda_tools.NATIVE / "cuda"
BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted(SOURCES.iterdir())
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"__sync(threads|warp)\(\)", line) and "only for the memory model" not in line
]


def run_cases(program):
    runner = cuda_tools.CudaRunner([program])
    try:
        for case in (Case(d=128, threads=3, types=("q8_0", "q8_0")), Case(d=32, rows=1200, group=4)):
            test_kernel.test_the_selector_equals_its_reference(runner, case, refine=True, look_ahead=5)
            test_kernel.test_a_fast_step_equals_masked_dense_attention_and_reads_only_its_rows(runner, case)
        case = Case(d=32, group=13, kv_heads=1, rows=4500, threads=1)  # a split's warps go round more than once
        test_scout.test_a_fast_step_draws_rows_by_their_claims_and_adds_the_tail(runner, case, 0)
        for _ in range(3):  # in several orders
            test_cuda_kernel.test_ties_go_to_the_newest_rows_across_warps(runner)
    finally:
        with suppress(AssertionError, BrokenPipeError):  # it may have died
            runner.close()


@pytest.fixture(scope="module")
def sound():
    program = cuda_tools.build("runner")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SFI_EMULATOR_SKIP", "merge.cu:1")  # no barrier is there
        run_cases(program)
    return program


@pytest.mark.parametrize("barrier", BARRIERS)
def test_the_cases_fail_without_any_one_barrier(sound, monkeypatch, capfd, barrier):
    monkeypatch.setenv("SFI_EMULATOR_SKIP", barrier)
    with pytest.raises(AssertionError) as failure:
        run_cases(sound)
    said = capfd.readouterr().err
    assert f"left out the barrier at {barrier}\n" in said
    # A race gives a wrong result, or a wild index. Any other death of the runner proves nothing.
    assert "the runner died" not in str(failure.value) or "AddressSanitizer" in said, said


@pytest.mark.parametrize(
    ("file", "right", "wrong", "symptom"),
    [
        ("merge.cu", "first + warp_index(); i <", "first + warp_index(); i <=", "Not equal to tolerance"),
        ("merge.cu", "== 0 && dim < s.d_v", "== 0 && dim <= s.d_v", "heap-buffer-overflow"),
    ],
)
def test_the_cases_fail_on_an_off_by_one(sound, capfd, file, right, wrong, symptom):
    source = (SOURCES / file).read_text()
    assert source.count(right) == 1
    (cuda_tools.EMULATED / "mutant.cu").write_text(source.replace(right, wrong))
    runner = cuda_tools.CudaRunner([cuda_tools.build("mutant")])
    with pytest.raises(AssertionError) as failure:
        test_kernel.test_a_dense_step_equals_the_reference_and_reads_no_padding(runner, Case(d=80))
    with suppress(AssertionError):
        runner.close()
    assert symptom in str(failure.value) + capfd.readouterr().err
