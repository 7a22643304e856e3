"""Each thread's work is counted, on as many simulated cores as there are threads."""

import sys
from contextlib import closing

import kernel_runner
import numpy as np
import pytest
from kernel_runner import DENSE, Step
from test_kernel import Case, Layer, causal
from test_product import make_weights
from test_reading import read, with_a_sink

from sfi_gguf import SfiConfig

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="MSVC cannot count basic blocks")]

THREADS = (4, 7, 16)


def check(runner, least):
    """Barriers count: a thread that waits at one is idle."""
    *work, elapsed = runner.counts
    assert np.mean(work) / elapsed > least


@pytest.fixture(params=[(threads, kv_heads) for threads in THREADS for kv_heads in (1, 2)], ids=str)
def layer(request):
    threads, kv_heads = request.param
    with closing(kernel_runner.Runner(kernel_runner.build("counting"))) as runner:
        yield Layer(runner, Case(rows=16384, threads=threads, kv_heads=kv_heads, group=4, spread=2.0), 1024, codes=True)


def test_a_dense_batch(layer):
    for n_tokens, n_rows in ((128, 512), (32, 8000)):
        layer.run(layer.queries(n_tokens), visible=causal(n_tokens, n_rows, 16384))
        check(layer.runner, 0.75)


def test_a_sparse_batch_whose_heads_want_unequal_numbers_of_rows(layer):
    q = with_a_sink(layer, 128, 12)
    q[:, 4:, 1:] /= 4
    read(layer, q)
    check(layer.runner, 0.75)


def test_steps(layer):
    layer.run(layer.queries(), Step(kind=DENSE, n_rows=16000))
    check(layer.runner, 0.95)
    for n_rows, n_coded in ((16001, 0), (16002, 15616)):
        slow, _ = layer.slow(layer.queries(), n_rows, 0, 0, n_coded, n_scout=SfiConfig().scout)
        check(layer.runner, 0.65)  # one thread codes a KV head's last block
    layer.fast(layer.queries(), slow, 16003)
    check(layer.runner, 0.8)


def test_a_slow_step_that_selects(layer):
    layer.slow(layer.queries(), 16001, 1024, look_ahead=16)
    layer.slow(layer.queries(), 16002, 1024, 1024, look_ahead=16)
    check(layer.runner, 0.35)  # one thread ranks a KV head's rows, while others may have no head


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("n_rows", [64, 1024])
def test_the_weights_product(threads, n_rows):
    rng = np.random.default_rng(0)
    stored, _ = make_weights("q8_0", rng.normal(size=(n_rows, 1024)).astype(np.float32), rng)
    with closing(kernel_runner.Runner([*kernel_runner.build("counting"), "product"])) as runner:
        runner.multiply(0, stored, n_rows, rng.normal(size=(128, 1024)), threads)
        check(runner, 0.75)
