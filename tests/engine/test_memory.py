"""The choice of GPU layers, KV type and context length, for models larger than a test can load."""

from types import SimpleNamespace

import pytest

from sfi_gguf import InputError, ModelError
from sfi_gguf.engine.config import ContextConfig, KvTypes, Rope
from sfi_gguf.engine.footprint import Bytes, Footprint, Sample
from sfi_gguf.engine.memory import Capacity, Requested, Shape, capacity_for
from sfi_gguf.models import Header, check_model
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.backend import Gpu
from sfi_gguf.runtime.host import Ram

GB = 1 << 30
F16, Q8 = KvTypes(), KvTypes("q8_0", "q8_0")
ROW = {"f16": 4096, "q8_0": 2176}  # bytes of K and V in a layer with 8 KV heads of 128


def header(n_bytes, arch="a", **keys):
    return Header({"general.architecture": arch} | {f"{arch}.{k}": v for k, v in keys.items()}, 1, n_bytes)


QWEN3_4B = header(2_500_000_000, block_count=36, context_length=40960)
LLAMA_8B = header(4_900_000_000, block_count=32, context_length=131072)
QWEN3_8B = header(5_030_000_000, block_count=36, context_length=40960)
QWEN3_14B = header(9_000_000_000, block_count=40, context_length=40960)


@pytest.fixture(autouse=True)
def separate_vram(monkeypatch):
    monkeypatch.setattr("sfi_gguf.engine.memory.sys", SimpleNamespace(platform="linux"))


def kv_bytes(model, n_tokens, kind):
    return model.n_layers * ROW[kind] * n_tokens * 17 // 16  # with the packed rows


def capacity(model, ram, vram=0, *, free=None, integrated=False, types=ROW, spills=False, **requested):
    """On a machine whose other programs take 1 GB, unless `free` says otherwise. A model that SFI covers `spills`."""

    def measure(kv_types, n_gpu_layers, placement):
        if kv_types.k not in types:
            raise ModelError("no such context")

        def split(n_bytes):
            gpu = n_bytes * n_gpu_layers // (model.n_layers + 1)
            return Bytes(n_bytes - gpu, gpu)

        def sample(n):
            (host, gpu), layer = split(kv_bytes(model, n, kv_types.k)), kv_bytes(model, n, kv_types.k) // model.n_layers
            moved = gpu * min(placement.n_in_ram, n_caches) // max(n_caches, 1)
            return Sample(host + moved, gpu - moved + 2 * layer * bool(moved and not placement.reads_on_cpu))

        n_caches = max(n_gpu_layers - 1, 0) * spills
        return Footprint(split(model.n_bytes), {n: sample(n) for n in (1024, 2048)}, n_caches)

    memory = Ram(ram * GB, (free or ram - 1) * GB)
    return Capacity(model, Requested(**requested), measure, memory, vram * GB, integrated=integrated)


def test_a_model_that_cannot_have_q8_0_stays_with_f16():
    assert list(capacity(QWEN3_4B, 8).limits) == [F16, Q8]
    assert list(capacity(QWEN3_4B, 8, types=["f16"]).limits) == [F16]


@pytest.mark.parametrize(("model", "ram"), [(QWEN3_4B, 7), (LLAMA_8B, 12)])
def test_an_eighth_of_the_free_ram_stays_free_and_little_more(model, ram):
    for types, limit in capacity(model, ram).limits.items():
        free = (ram - 1) * GB - model.n_bytes - kv_bytes(model, limit, types.k)
        assert (ram - 1) * GB / 8 < free < (ram - 1) * GB / 8 + 0.7 * GB


@pytest.mark.parametrize(
    ("model", "ram", "free", "vram", "summary"),
    [
        (QWEN3_8B, 16, 9, 0, "34,048 tokens (with q8_0 KV past 17,920), limited by the free RAM (9.7 GB)"),
        (QWEN3_4B, 16, 6, 0, "30,464 tokens (with q8_0 KV past 16,128), limited by the free RAM (6.4 GB)"),
        (QWEN3_8B, 32, 8, 24, "40,960 tokens, limited by the model's training"),
        (QWEN3_8B, 32, 30, 8, "29,184 tokens (with q8_0 KV past 15,360), limited by the GPU's free memory (8.6 GB)"),
    ],
)
def test_a_busy_machine_gets_the_most_that_fits_and_hears_what_limits_it(model, ram, free, vram, summary):
    chosen = capacity(model, ram, vram, free=free)
    assert chosen.summary == summary
    assert list(chosen.notices()) == [f"the context holds {summary}"] * (chosen.n_ctx < 40960)
    assert chosen.n_ctx == 40960 or summary.split("limited by ")[1] in chosen.way_out(40000)


@pytest.mark.parametrize(
    ("model", "ram", "n_prompt", "types"),
    [(QWEN3_4B, 8, 9000, F16), (QWEN3_4B, 8, 30000, Q8), (QWEN3_4B, 16, 40000, F16), (LLAMA_8B, 16, 80000, Q8)],
)
def test_q8_0_is_chosen_only_where_f16_does_not_fit(model, ram, n_prompt, types):
    assert capacity(model, ram).types_for(n_prompt) == types
    assert capacity(model, ram, n_ctx=n_prompt).limits == {types: n_prompt}
    assert list(capacity(model, ram, type_k="f16").limits) == [F16]


def test_a_length_that_is_asked_for_may_use_the_spare_eighth_but_no_more():
    assert capacity(QWEN3_4B, 7).n_ctx < 40000 == capacity(QWEN3_4B, 7, n_ctx=40000).n_ctx
    with pytest.raises(
        InputError, match=r"131,072 tokens needs 9\.7 GB .* room for ([\d,]+) tokens; use -c"
    ) as refused:
        capacity(LLAMA_8B, 8, n_ctx=131072)
    offered = int(str(refused.value).split("-c ")[1].split()[0])
    assert capacity(LLAMA_8B, 8, n_ctx=offered).n_ctx == offered > 20000


def test_a_model_larger_than_memory_is_paged_and_still_gets_a_context():
    chosen = capacity(QWEN3_14B, 8)
    assert (chosen.paged, chosen.n_ctx > 4096, kv_bytes(QWEN3_14B, chosen.n_ctx, "q8_0") < GB) == (True,) * 3
    assert "may be slow" in next(chosen.notices())
    assert capacity(QWEN3_14B, 8, free=1).n_ctx == 4096
    assert not any(roomy.paged for roomy in (capacity(QWEN3_14B, 16), capacity(QWEN3_14B, 8, 24)))


def test_an_integrated_gpu_counts_and_its_memory_is_the_hosts():
    chosen = capacity(QWEN3_8B, 16, 16, free=12, integrated=True)
    assert chosen.n_gpu_layers == 37
    assert 30000 < chosen.limits[F16] <= capacity(QWEN3_8B, 16, free=12).limits[F16] < 40960
    assert "the free RAM" in capacity(QWEN3_8B, 16, 16, free=9, integrated=True).summary
    crowded = capacity(QWEN3_14B, 16, 16, free=6, integrated=True)
    assert (crowded.paged, 0 < crowded.n_gpu_layers < 20) == (True, True)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([], (0, False)),
        ([(8, True)], (8, True)),
        ([(8, True), (6, True)], (8, True)),
        ([(8, True), (4, False), (2, False)], (6, False)),
    ],
)
def test_the_gpus_that_count_are_those_that_llama_cpp_uses(tiny, monkeypatch, gpus, expected):
    monkeypatch.setattr(backend, "gpus", lambda: [Gpu("a", free, integrated=shared) for free, shared in gpus])
    monkeypatch.setattr("sfi_gguf.engine.memory.Capacity", lambda *args, integrated, **_: (args[-1], integrated))
    monkeypatch.setattr("sfi_gguf.engine.speeds.gpu_beats_cpu", lambda _: True)
    config = ContextConfig(sfi=None, n_threads=1)
    assert capacity_for(tiny(), check_model(tiny()), Requested(), config) == expected
    assert capacity_for(tiny(), check_model(tiny()), Requested(n_gpu_layers=0), config) == (0, False)


@pytest.mark.parametrize(
    ("model", "vram", "n_ctx", "whole", "types"),
    [
        (QWEN3_4B, 8, None, True, F16),
        (LLAMA_8B, 8, 32768, True, Q8),
        (LLAMA_8B, 12, 32768, True, F16),
        (QWEN3_14B, 8, None, False, F16),
        (QWEN3_14B, 12, None, True, F16),
        (LLAMA_8B, 8, 65536, False, F16),
    ],
)
def test_as_many_layers_as_fit_go_to_the_gpu(model, vram, n_ctx, whole, types):
    chosen = capacity(model, 32, vram, n_ctx=n_ctx)
    share = chosen.n_gpu_layers / (model.n_layers + 1)
    assert (share == 1, chosen.types_for(100)) == (whole, types)
    used = share * (model.n_bytes + kv_bytes(model, chosen.limits[types], types.k))
    assert used < (vram - 0.5) * GB
    assert whole or used > (vram - 2) * GB


@pytest.mark.parametrize("n_ctx", [None, 131072])
def test_what_a_gpu_cannot_hold_of_the_kv_goes_to_ram_and_the_weights_stay(n_ctx):
    chosen = capacity(LLAMA_8B, 32, 8, spills=True, n_ctx=n_ctx)
    assert (chosen.n_gpu_layers, chosen.limits) == (33, {F16: 131072})
    in_ram = [chosen.placement_of(Shape(size, F16)) for size in (2048, 16384, 32768, 131072)]
    assert in_ram == [(0, False), (0, False), (16, False), (30, False)]
    assert chosen.size_for(6000, F16) == 12288  # it is not put in RAM for the sake of a length that may never come
    assert chosen.fits([Shape(131072, F16), chosen.parked(Shape(32768, F16))])


@pytest.mark.parametrize("ram", [16, 64])
def test_a_prompt_that_fits_on_the_gpu_is_not_put_in_ram_for_rows_to_spare(ram):
    chosen = capacity(LLAMA_8B, ram, 8, spills=True)
    assert [chosen.size_for(n, F16) for n in (2000, 15_000, 40_000)] == [4096, 18432, 50176]
    assert not chosen.placement_of(Shape(18432, F16)).n_in_ram


def test_a_model_that_a_gpu_cannot_hold_still_reads_there():
    chosen = capacity(QWEN3_14B, 32, 8, spills=True)
    assert chosen.n_gpu_layers > capacity(QWEN3_14B, 32, 8).n_gpu_layers
    assert (chosen.placement_of(Shape(2048, F16)), chosen.placement_of(Shape(16384, F16)).reads_on_cpu) == (
        (0, 0),
        False,
    )


def test_a_gpu_with_room_for_little_but_the_weights_leaves_reading_to_the_cpu():
    chosen = capacity(LLAMA_8B, 32, 5.6, spills=True)
    assert (chosen.n_gpu_layers, chosen.n_ctx, chosen.placement_of(Shape(131072, F16)).reads_on_cpu) == (
        33,
        131072,
        True,
    )
    assert "the free RAM" in capacity(LLAMA_8B, 8, 5.6, spills=True).summary


def test_layers_that_are_asked_for():
    assert [capacity(QWEN3_4B, 16, 8, n_gpu_layers=n).n_gpu_layers for n in (0, 10, 99, -1)] == [0, 10, 37, 37]
    assert capacity(QWEN3_4B, 16, n_gpu_layers=99).n_gpu_layers == 0


def test_a_cache_is_reserved_whole_and_counts_with_what_it_holds():
    chosen = capacity(LLAMA_8B, 16)
    assert (chosen.size_for(10, F16), chosen.shape_for(10, F16).size) == (chosen.limits[F16], 1024)


def test_on_a_gpu_it_starts_small_and_each_copy_fits_beside_the_next():
    chosen = capacity(LLAMA_8B, 64, 16)
    sizes = [chosen.size_for(10, F16)]
    while sizes[-1] < chosen.limits[F16]:
        sizes.append(chosen.size_for(sizes[-1] + 1, F16))
    assert (sizes[0], chosen.reserves) == (2048, False)
    assert len(sizes) < 8
    assert chosen.fits([Shape(size, F16) for size in sizes[-2:]])


def test_long_contexts_leave_room_for_a_short_one():
    chosen = capacity(LLAMA_8B, 16)
    half = Shape(chosen.limits[F16] // 2, F16)
    assert chosen.fits([half, half])
    assert not chosen.fits([half, half._replace(size=half.size + 1024)])


def test_a_longrope_cache_is_never_short_of_its_threshold():
    phi = header(1, "phi3", block_count=4, context_length=131072, **{"rope.scaling.original_context_length": 4096})
    assert capacity(phi, 16, 16).size_for(10, F16) > 4096
    assert capacity(phi, 16, 16, n_ctx=4096).size_for(10, F16) == 2048


def test_yarn_raises_the_limit():
    assert capacity(QWEN3_4B, 64, rope=Rope("yarn", 4, 32768)).n_ctx == 131072
    assert "YaRN" in capacity(QWEN3_4B, 64).way_out(50000)
    assert "-c 6144" in capacity(QWEN3_4B, 64, n_ctx=4096).way_out(5000)
