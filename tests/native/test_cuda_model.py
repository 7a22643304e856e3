"""Tiny models on a GPU, emulated or real, against the same models on the CPU."""

from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace

import cuda_tools
import numpy as np
import pytest
from cuda_tools import REAL_GPU, Fault
from engine_tools import SCOUTING, SMALL, Watched, load, logits, open_feeder, random_tokens, run, step

import sfi_gguf
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.runtime import backend, native, unused_gpu
from sfi_gguf.runtime.weights import Weights

pytestmark = pytest.mark.slow

Q8_0, Q4_0 = sfi_gguf.GGML_TYPE_Q8_0, sfi_gguf.GGML_TYPE_Q4_0
ALL = {"n_gpu_layers": -1}
needs_emulator = pytest.mark.skipif(bool(REAL_GPU), reason="looks inside the emulated GPU")


@pytest.fixture(scope="module")
def plugged_in(upstream):
    if backend.all_gpus() and not REAL_GPU:
        pytest.skip("the layers would go to a real GPU; scripts/check_gpu.py tests that")
    with nullcontext() if REAL_GPU else cuda_tools.emulated_gpu(upstream) as controls:
        yield controls


@pytest.fixture
def gpu(plugged_in):
    if plugged_in:
        plugged_in.capacity, plugged_in.fault, plugged_in.integrated = 1 << 30, Fault.NONE, False
    return plugged_in


@pytest.fixture
def model(gpu, tiny):
    """model(family, ...) loads one, and closes it while its GPU is still there."""
    with ExitStack() as stack:

        def open_model(family="llama", cls=None, spec=None, **options):
            options = {"sfi": SMALL, "n_threads": 1, "n_threads_batch": 1, **options}
            return stack.enter_context(closing(load(tiny(family, **spec or {}), cls, **options)))

        yield open_model


@pytest.mark.parametrize(
    ("family", "options", "kernel"),
    [
        ("qwen3", ALL, "cuda"),
        ("phi3", ALL, "cuda"),
        ("gemma2", ALL | {"spec": {"head_size": 128}}, "cuda"),
        ("gemma4", ALL | {"n_ubatch": 64}, "cuda"),
        ("gpt-oss", ALL, "cuda"),
        ("qwen35", ALL, "cuda"),
        ("llama", ALL | {"type_k": Q8_0, "type_v": Q8_0}, "cuda"),
        ("llama", {"n_gpu_layers": 2}, "cuda+{cpu}"),
        ("llama", ALL | {"offload_kqv": False}, "{cpu}"),
    ],
)
def test_steps_on_a_gpu_give_the_cpus_logits(model, family, options, kernel):
    """Every candidate is selected, so that no near tie can part the two."""
    sfi = sfi_gguf.SfiConfig(recent=16, max_selected=229, echo=0, min_span=30, max_span=30, scout=0)
    ours = model(family, sfi=sfi, **options)
    on_cpu = model(family, sfi=sfi, **options | {"n_gpu_layers": 0, "op_offload": False})
    tokens = random_tokens(262)  # past row 256, where the graph is built again
    got, expected = (run(llm, tokens, 249) for llm in (ours, on_cpu))

    stats = ours.sfi_stats
    assert (stats.reason, stats.kernel) == (None, kernel.format(cpu=native.kernel_name().decode()))
    assert (stats.slow_steps, stats.fast_steps, stats.dense_steps) == (1, 12, on_cpu.sfi_stats.dense_steps)
    np.testing.assert_allclose(got, expected, atol=0.15 if "type_k" in options else 0.05 if REAL_GPU else 0.02)


@pytest.mark.parametrize("options", [ALL, {"n_gpu_layers": 2}])
def test_the_default_scouts_on_a_gpu(model, options):
    llm = model(sfi=sfi_gguf.SfiConfig(echo=0), n_ctx=2560, **options)
    assert native.fill_cache(llm.ctx, 2400)
    llm.n_tokens, llm.input_ids[:2400] = 2400, 300
    assert [step(llm, 300), step(llm, 301)] == ["slow", "fast"]
    n_scouted = sum(len(rows) for layer in range(2) for rows in Watched.scouted(llm, layer, 2)[0]) / 4
    assert 0 < n_scouted < 2140
    assert llm.sfi_stats.rows_read - (2401 + 4 + 258) == pytest.approx(n_scouted, rel=0.3)  # as the slow step expected
    assert 0.5 < llm.sfi_stats.found_share < 1


@pytest.mark.parametrize("options", [ALL, {"n_gpu_layers": 2}, {"n_gpu_layers": 1}])
def test_a_prompt_on_flash_attention_leaves_its_last_queries_to_the_selector(model, options):
    def selection(**options):
        llm = model(cls=Selecting, sfi=replace(SMALL, pool=10), **options)  # part of the ring, from two batches
        tokens = random_tokens(201)
        for batch in (tokens[:155], tokens[155:195], tokens[195:200], tokens[200:]):
            llm.eval(batch)
        return np.array([[np.isin(range(200), rows) for rows in llm.selected(layer, 2)] for layer in range(2)])

    class Selecting(sfi_gguf.Llama):
        selected = Watched.selected

    expected = selection(op_offload=False)
    assert expected.sum() == 4 * 24
    assert (selection(**options) & expected).sum() >= 4 * 24 - 4  # flash attention rounds, and ties are near


@needs_emulator
@pytest.mark.parametrize(("family", "options"), [("qwen2", ALL), ("gemma3", ALL), ("llama", {"n_gpu_layers": 2})])
def test_sparse_steps_equal_masked_dense_attention_on_the_live_cache(model, family, options):
    llm = model(family, Watched, **options)
    tokens = random_tokens(212)
    llm.eval(tokens[:200])
    assert llm.calls == []
    for token in tokens[200:]:
        llm.eval([token])
        llm.check_calls()
    assert llm.sfi_stats.slow_steps >= 2
    assert llm.sfi_stats.rows_read_share < 0.5


@needs_emulator
@pytest.mark.parametrize(("n_gpu_layers", "n_on_gpu"), [(-1, 2), (2, 1), (1, 0)])
def test_a_step_runs_beside_its_cache_and_neither_allocates_nor_moves_it(gpu, model, n_gpu_layers, n_on_gpu):
    # With short batches, a step's scratch is the largest thing in the compute buffer.
    llm = model(n_gpu_layers=n_gpu_layers, n_batch=32, n_ctx=2048)
    gpu.n_allocations = gpu.n_steps = gpu.n_flash = 0
    llm.eval(random_tokens(256))
    # With the cache on the CPU, the last layer attends only in the batch that has logits.
    assert (gpu.n_steps, gpu.n_flash) == (0, 2 * 8 if n_on_gpu else 8 + 1)

    for kind in ("slow", "fast", "fast"):
        gpu.n_steps = gpu.n_flash = gpu.bytes_moved = 0
        assert step(llm, 300) == kind
        assert (gpu.n_steps, gpu.n_flash, gpu.n_allocations) == (n_on_gpu, 0, 0)
        assert gpu.bytes_moved < 8000  # the step, a token's activations and its logits; one layer's K is 65,000


def test_known_tokens_take_their_steps_beside_a_gpu_and_on_it(gpu, tiny):
    """As in `eval -ngl`. Every candidate is selected."""
    sfi = sfi_gguf.SfiConfig(recent=16, max_selected=229, echo=0, min_span=64, max_span=64, scout=0)
    tokens = random_tokens(300)

    def steps(**options):
        feeder = open_feeder(tiny(), sfi, n_threads=1, n_threads_batch=1, **options)
        with closing(feeder.weights), closing(feeder.context):
            feeder.begin(tokens[:249], sfi)
            rows, fast = zip(*((row.copy(), is_fast) for row, is_fast in feeder.steps(tokens[249:])), strict=True)
        assert sum(fast) == 50
        return rows

    expected = steps()
    for n_gpu_layers in (1, -1):
        np.testing.assert_allclose(steps(n_gpu_layers=n_gpu_layers), expected, atol=0.05 if REAL_GPU else 0.02)


def test_a_shifted_cache_goes_to_flash_attention(model):
    results = []
    for llm in (model(**ALL), model(sfi=None, flash_attn=True, **ALL)):
        llm.eval(random_tokens(200))
        llm._ctx.kv_cache_seq_rm(0, 10, 60)
        llm._ctx.kv_cache_seq_shift(0, 60, -1, -50)
        llm.n_tokens = 150
        results.append(run(llm, random_tokens(5, seed=1), 1))
    np.testing.assert_allclose(*results, atol=5e-3)


@pytest.mark.parametrize("kv_type", [sfi_gguf.GGML_TYPE_F16, Q8_0])
@pytest.mark.parametrize(("head_size", "n_head", "n_head_kv"), [(64, 3, 3), (96, 14, 2), (128, 16, 1), (256, 8, 2)])
def test_the_self_check_passes_on_sound_kernels(model, kv_type, head_size, n_head, n_head_kv):
    spec = {"head_size": head_size, "n_head": n_head, "n_head_kv": n_head_kv, "n_embd": 64}
    assert model(spec=spec, type_k=kv_type, type_v=kv_type, **ALL).sfi_stats.reason is None


def assert_runs_as_stock(caplog, ours, stock, cause):
    assert cause in ours.sfi_stats.reason
    assert [record.message for record in caplog.records] == [f"SFI is off: {ours.sfi_stats.reason}"]
    assert ours.sfi_stats.kernel is None
    for llm in (ours, stock):
        run(llm, random_tokens(103), 100)
    np.testing.assert_array_equal(logits(ours), logits(stock))


def test_q4_0_on_a_gpu_runs_as_stock(model, caplog):
    options = {"type_k": Q4_0, "type_v": Q4_0, "flash_attn": True, **ALL}
    assert_runs_as_stock(caplog, model(**options), model(sfi=None, **options), "f16 or q8_0")


@needs_emulator
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Fault.WRONG_OUTPUT, "self-check"),
        (Fault.NAN_OUTPUT, "self-check"),
        (Fault.WRONG_ROW, "self-check"),
        (Fault.STALE_PACK, "self-check"),
        (Fault.RUN_FAILS, "self-check"),
        (Fault.TOO_OLD, "compute capability 7.5"),
        (Fault.NO_FLASH, "no flash attention"),
        (Fault.NO_ROW_LISTS, "no list of rows; SFI runs with no GPU layers (-ngl 0)"),
        (Fault.WRONG_ROW_LISTS, "self-check"),
    ],
)
def test_a_gpu_that_is_not_fit_runs_as_stock(gpu, model, caplog, fault, cause):
    gpu.fault = fault
    assert_runs_as_stock(caplog, model(**ALL), model(sfi=None, **ALL), cause)


@needs_emulator
@pytest.mark.parametrize("config", [SMALL, SCOUTING], ids=["frozen", "scouting"])
def test_a_gpu_without_the_op_gets_the_portable_form_and_copies_only_its_inputs(gpu, model, config):
    gpu.fault = Fault.NO_OP
    llm = model(sfi=config, n_batch=32, n_ctx=2048, **ALL)
    gpu.n_allocations = 0
    llm.eval(random_tokens(2000))
    for kind in ("slow", "fast", "fast"):
        gpu.bytes_moved = 0
        assert step(llm, 300) == kind
        assert gpu.bytes_moved < (50_000 if kind == "slow" else 12_000)  # one layer's K is 512,000
    assert (llm.sfi_stats.kernel, gpu.n_allocations) == ("portable", 0)


@needs_emulator
@pytest.mark.parametrize("fault", [Fault.NONE, Fault.NO_OP], ids=["cuda", "portable"])
@pytest.mark.parametrize("sfi", [sfi_gguf.SfiConfig(), sfi_gguf.SfiConfig(scout=0)], ids=["scouting", "frozen"])
def test_a_load_that_allocates_nothing_knows_the_gpu_memory_of_the_steps_too(gpu, tiny, fault, sfi):
    gpu.fault, path, found = fault, tiny(mixers=("attention",) * 8), []
    config = ContextConfig(sfi=sfi, n_threads=1, on_gpu=True, n_batch=4)
    for no_alloc in (True, False):
        with (
            closing(Weights(path, n_gpu_layers=-1, no_alloc=no_alloc)) as weights,
            closing(Context.open(weights, config, 32768, KvTypes())) as context,
        ):
            found.append(context.footprint().context[1])
            cache = 32768 * context.status.row_bytes
    assert found[0] == pytest.approx(found[1], rel=0.005)
    assert cache < found[1] < 1.5 * cache


@needs_emulator
def test_with_no_gpu_layers_a_gpu_gets_no_memory_and_no_work(gpu, tiny, model):
    gpu.n_allocations = gpu.n_flash = gpu.bytes_moved = 0
    run(model(n_gpu_layers=0), random_tokens(103), 100)
    with sfi_gguf.Model(tiny(), n_gpu_layers=0) as chat:
        chat.complete(random_tokens(100), max_tokens=2).result()
    assert (gpu.n_allocations, gpu.n_flash, gpu.bytes_moved) == (0, 0, 0)


@needs_emulator
@pytest.mark.parametrize(("fault", "cause"), [(Fault.NO_IMAGE, "CUDAARCHS"), (Fault.OLD_DRIVER, "update the driver")])
def test_a_gpu_on_which_no_kernel_would_start_is_left_for_the_cpu(gpu, model, caplog, fault, cause):
    gpu.fault, gpu.n_allocations = fault, 0
    unused_gpu.notice_unused_gpu.cache_clear()
    assert model(**ALL).sfi_stats.kernel == native.kernel_name().decode()
    assert (backend.gpus(), gpu.n_allocations) == ([], 0)
    assert ["Emulated is not used" in message and cause in message for message in caplog.messages] == [True]


@needs_emulator
def test_an_integrated_gpu_counts(gpu, model):
    gpu.integrated = True
    assert [(found.name, found.integrated) for found in backend.gpus()] == [("Emulated", True)]
    assert model(**ALL).sfi_stats.kernel == "cuda"


@needs_emulator
@pytest.mark.parametrize("n_ctx", [32, 2048])
def test_a_gpu_with_room_only_for_stock_runs_as_stock(gpu, model, caplog, n_ctx):
    """The self-check is the first to find no room beside the small cache, and the scratch beside the large one."""
    options = {"n_ctx": n_ctx + 200, "n_batch": 8, "flash_attn": True, **ALL}
    stock = model(sfi=None, **options)
    gpu.capacity = 2 * gpu.in_use
    ours = model(**options)
    assert gpu.in_use == gpu.capacity
    assert_runs_as_stock(caplog, ours, stock, "do not fit in the GPU's memory")


@needs_emulator
def test_the_timings_cover_both_types(gpu, upstream, capfd):
    cuda_tools.print_timings(upstream, [256], layers=1, repeats=1)
    rows = [line.split("|")[1:-1] for line in capfd.readouterr().out.splitlines() if line.startswith("| 256")]
    assert [row[1].strip() for row in rows] == ["f16", "q8_0"]
    assert all(float(cell) > 0 for row in rows for cell in row[2:6])


@pytest.mark.skipif(REAL_GPU, reason="upstream's own attention would trap")
def test_a_softcap_at_a_head_size_that_upstream_does_not_compile_is_declined(model):
    assert "flash attention" in model("gemma2", **ALL).sfi_stats.reason
