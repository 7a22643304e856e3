"""What a load that allocates nothing says, against what is really allocated."""

import subprocess
import sys
from contextlib import closing

import pytest
import tiny_models

from sfi_gguf import ModelError, SfiConfig
from sfi_gguf.engine import checkpoints
from sfi_gguf.engine.checkpoints import MAX_COUNT
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.footprint import Footprints
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights

CONFIG = ContextConfig(sfi=SfiConfig(), n_threads=1)
F16, Q8 = KvTypes(), KvTypes("q8_0", "q8_0")


def measure(path, types=F16):
    with closing(Footprints(path, CONFIG)) as footprints:
        return footprints.measure(types)


@pytest.mark.parametrize("family", [*tiny_models.FAMILIES, *tiny_models.DECLINED])
def test_it_foretells_a_real_context_between_and_beyond_the_measured_lengths(tiny, family):
    footprint = measure(tiny(family))
    with backend.logged(), closing(Weights(tiny(family))) as weights:
        for size in (2048, 32768, 81920):
            with closing(Context.open(weights, CONFIG, size, F16)) as context:
                real = context.footprint()
                list(context.read([300] * 400))
                checkpoint = max(map(len, context.checkpoints.states.values()), default=0)
            assert footprint.of_context(size) == (pytest.approx(real.context[0] + MAX_COUNT * real.checkpoint, 0.06), 0)
            assert footprint.weights == (pytest.approx(real.weights[0], 0.01), 0)
            assert checkpoint <= real.checkpoint + 4096
            assert bool(checkpoint) == bool(real.checkpoint)


def test_a_long_window_grows_at_the_full_rate_until_it_is_full(tmp_path):
    keys = {"attention.sliding_window": 4096, "attention.sliding_window_pattern": 2}
    path = tiny_models.write_model(tmp_path / "window.gguf", "gemma2", keys=keys)
    with backend.logged(), closing(Weights(path)) as weights, closing(Context.open(weights, CONFIG, 8192, F16)) as real:
        found = real.footprint()
    assert measure(path).of_context(8192).host == pytest.approx(found.context[0] + MAX_COUNT * found.checkpoint, 0.02)


def test_checkpoints_too_large_for_their_cap_are_counted_as_they_are_kept(tiny, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_BYTES", 0)
    path, footprint = tiny("qwen35"), measure(tiny("qwen35"))
    with backend.logged(), closing(Weights(path)) as weights, closing(Context.open(weights, CONFIG, 1024, F16)) as real:
        list(real.read([300] * 900))
        kept = sum(map(len, real.checkpoints.states.values()))
    assert footprint.of_context(1024).host - footprint.samples[1024].host == pytest.approx(kept, 0.05)


def test_q8_0_takes_less_where_the_model_can_have_it(tiny):
    rows = 2 * 2 * 2 * 64 * 65536  # K and V, layers, KV heads, their size, tokens
    saved = measure(tiny()).of_context(65536).host - measure(tiny(), Q8).of_context(65536).host
    assert saved == pytest.approx(rows * (2 - 34 / 32) * (1 + 1024 / 65536), 0.02)
    with pytest.raises(ModelError):
        measure(tiny(head_size=48), Q8)


@pytest.mark.slow
def test_measuring_allocates_no_cache(tiny):
    code = f"""
from sfi_gguf import Model
from sfi_gguf.measure.bench.machine import peak_memory
Model({str(tiny(n_head=16, n_head_kv=16, head_size=128, n_embd=32))!r})
print(peak_memory())
"""
    peak = int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert peak < 300 << 20  # the longest that is measured would take 1 GiB
