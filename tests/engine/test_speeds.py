"""What is timed once for a GPU, on made-up timings."""

import json
import time

import pytest

from sfi_gguf import InputError
from sfi_gguf.engine import speeds
from sfi_gguf.runtime import backend, native
from sfi_gguf.runtime.backend import Gpu


@pytest.fixture
def device(monkeypatch, tmp_path):
    """A GPU whose fast steps win from 10,000 rows. It counts its trials."""

    class Device:
        n_trials, driver, most_rows, file = 0, 1, 1 << 20, tmp_path / "devices.json"

    def time_steps(_, n_rows, seconds, name):
        name.value, seconds[0], seconds[1] = b"shape", 11.0 * n_rows, 80_000 + 2.0 * n_rows
        Device.n_trials += n_rows > 0
        return n_rows <= Device.most_rows

    monkeypatch.delenv(speeds.VARIABLE)
    monkeypatch.setenv("SFI_GGUF_CACHE", str(tmp_path))
    monkeypatch.setattr(native, "time_steps", time_steps)
    monkeypatch.setattr(backend, "gpus", lambda: [Gpu("a", 1, driver=Device.driver)])
    return Device


@pytest.mark.parametrize(
    ("fast", "expected"),
    [
        ([1, 1, 1], 1000),  # it always wins
        ([20, 10, 10], 1600),
        ([1, 30, 30], 3000),  # a slow path sets in after a win
        ([40, 45, 55], 7417),  # beyond what was timed, with room for error
        ([20, 40, 80], speeds.NEVER),
    ],
)
def test_fast_steps_start_after_the_last_length_at_which_they_lose(fast, expected):
    timings = list(zip([1000, 2000, 4000], [8.5, 20, 46], fast, strict=True))
    found = speeds.crossing(timings)
    assert found == expected
    assert all(found >= n_rows for n_rows, stock, ours in timings if ours > stock)


def test_it_is_timed_once_for_a_driver(device):
    assert (speeds.break_even(0), n_trials := device.n_trials) == (10_000, 6)
    assert (speeds.break_even(0), device.n_trials) == (10_000, n_trials)
    device.driver = 2
    assert (speeds.break_even(0), device.n_trials) == (10_000, 2 * n_trials)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:40],
        lambda text: "",
        lambda text: "[" * 100_000,
        lambda text: text.replace("10000", "-1"),
        lambda text: text.replace("10000", '"5"'),
        lambda text: text.replace('"format_version": 1', '"format_version": 2'),
        lambda text: text.replace("10000", "5").replace('"time": ', '"time": 1, "was": '),
        lambda text: text.replace("10000", "5").replace('"time": ', f'"time": {time.time() + 1e6}, "was": '),
    ],
)
def test_a_damaged_or_stale_file_is_measured_again_and_mended(device, spoil):
    speeds.break_even(0)
    device.file.write_text(spoil(device.file.read_text()))
    assert (speeds.break_even(0), device.n_trials) == (10_000, 12)
    assert [each["value"] for each in json.loads(device.file.read_text())["entries"].values()] == [10_000]


def test_without_memory_for_the_trial_it_is_cautious_and_tries_again_in_the_next_run(device):
    device.most_rows = 5000
    assert (speeds.break_even(0), speeds.break_even(0), device.n_trials, device.file.exists()) == (
        32768,
        32768,
        3,
        False,
    )


def test_the_variable_replaces_it(device, monkeypatch):
    monkeypatch.setenv(speeds.VARIABLE, "123")
    assert (speeds.break_even(0), device.n_trials) == (123, 0)
    monkeypatch.setenv(speeds.VARIABLE, "8k")
    with pytest.raises(InputError, match="number of tokens"):
        speeds.break_even(0)


@pytest.mark.parametrize(("writing", "reading", "wins"), [(0.9, 0.2, True), (1.3, 0.2, False), (0.5, 0.9, False)])
def test_a_gpu_has_to_win_at_both_reading_and_writing(device, monkeypatch, writing, reading, wins):
    def time_product(on_gpu, _, n_tokens, __):
        device.n_trials += 1
        return 1.0 if not on_gpu else writing if n_tokens == 1 else reading

    monkeypatch.setattr(native, "time_product", time_product)
    assert (speeds.gpu_beats_cpu(4), n_trials := device.n_trials) == (wins, device.n_trials)
    assert (speeds.gpu_beats_cpu(4), device.n_trials) == (wins, n_trials)


def test_the_cpus_product_is_timed_for_real_and_a_missing_gpus_is_not():
    backend.start()
    assert native.time_product(False, 1, 1, 1) > 0
    assert bool(native.time_product(True, 1, 1, 1)) == bool(backend.gpus())
