"""The choice of GPU layers, KV type and context length, from a model's header alone."""

import os
from types import SimpleNamespace

import psutil
import pytest

from sfi_gguf import InputError, SfiConfig
from sfi_gguf.engine.config import KvTypes, Rope
from sfi_gguf.kv import footprint as sizing
from sfi_gguf.kv.capacity import Capacity, Requested
from sfi_gguf.models import Header

GB = 1 << 30
F16, Q8 = KvTypes(), KvTypes("q8_0", "q8_0")
HEADS = {"attention.head_count": 32, "attention.head_count_kv": 8, "embedding_length": 4096}
ROW = 8 * 256 * 2  # bytes of f16 K and V in a layer


def header(n_bytes, arch="a", **keys):
    return Header({"general.architecture": arch} | {f"{arch}.{k}": v for k, v in (HEADS | keys).items()}, 1, n_bytes)


QWEN3_4B = header(2_500_000_000, block_count=36, context_length=40960)
LLAMA_8B = header(4_900_000_000, block_count=32, context_length=131072)
QWEN3_14B = header(9_000_000_000, block_count=40, context_length=40960)


@pytest.fixture(autouse=True)
def separate_vram(monkeypatch):
    monkeypatch.setattr("sfi_gguf.kv.capacity.sys", SimpleNamespace(platform="linux"))


def budget(model, ram, vram=0, **wishes):
    """On a machine whose other programs take 1 GB."""
    return Capacity(model, Requested(sfi=SfiConfig(), **wishes), sizing.Ram(ram * GB, (ram - 1) * GB), vram * GB)


def test_a_cache_holds_every_row_and_the_packed_ones():
    assert sizing.kv_bytes_per_token(QWEN3_4B) == 36 * ROW
    assert sizing.kv_bytes(QWEN3_4B, 32768) == 36 * ROW * (32768 + 2048) + 80 * 32 * 32768
    assert sum(sizing.footprint(QWEN3_4B, 1024, Q8, None).layers) == 36 * 1024 * ROW * 17 // 32


def test_windowed_and_recurrent_layers_do_not_grow():
    gemma = header(1, "gemma3", block_count=12, **{"attention.sliding_window": 1024})
    assert sizing.footprint(gemma, 65536, F16, None).layers == ([ROW * 1792] * 5 + [ROW * 65536]) * 2
    hybrid = header(1, block_count=4, full_attention_interval=4, **{"ssm.inner_size": 4096, "ssm.state_size": 128})
    assert sizing.footprint(hybrid, 65536, F16, None).layers == [2 << 20] * 3 + [ROW * 65536]
    listed = header(1, block_count=4, **{"attention.head_count_kv": [0, 8] * 2})
    assert sizing.kv_bytes_per_token(listed) == 2 * ROW


@pytest.mark.parametrize(("model", "ram"), [(QWEN3_4B, 8), (LLAMA_8B, 16)])
def test_a_quarter_of_ram_stays_free_and_little_more(model, ram):
    for types, limit in budget(model, ram).limits.items():
        free = (ram - 1) * GB - model.n_bytes - sizing.kv_bytes(model, limit, types.k)
        assert ram * GB / 4 < free < ram * GB / 4 + GB


@pytest.mark.parametrize(
    ("model", "ram", "n_prompt", "types"),
    [(QWEN3_4B, 8, 9000, F16), (QWEN3_4B, 8, 20000, Q8), (QWEN3_4B, 16, 40000, F16), (LLAMA_8B, 16, 60000, Q8)],
)
def test_q8_0_is_chosen_only_where_f16_does_not_fit(model, ram, n_prompt, types):
    assert budget(model, ram).types_for(n_prompt) == types
    assert budget(model, ram, n_ctx=n_prompt).limits == {types: n_prompt}
    assert list(budget(model, ram, type_k="f16").limits) == [F16]


def test_a_length_that_is_asked_for_may_use_the_spare_quarter_but_no_more():
    assert budget(QWEN3_4B, 8).n_ctx < 40960 == budget(QWEN3_4B, 8, n_ctx=40960).n_ctx
    with pytest.raises(
        InputError, match=r"131,072 tokens needs 9\.7 GB .* room for ([\d,]+) tokens; use -c"
    ) as refused:
        budget(LLAMA_8B, 8, n_ctx=131072)
    offered = int(str(refused.value).split("-c ")[1].split()[0])
    assert budget(LLAMA_8B, 8, n_ctx=offered).n_ctx == offered > 20000


def test_a_model_larger_than_memory_still_gets_a_context():
    assert budget(QWEN3_14B, 8).n_ctx == 4096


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
    chosen = budget(model, 32, vram, n_ctx=n_ctx)
    share = chosen.n_gpu_layers / (sizing.n_layers(model) + 1)
    assert (share == 1, chosen.types_for(100)) == (whole, types)
    used = share * (model.n_bytes + sizing.kv_bytes(model, chosen.limits[types], types.k))
    assert used < (vram - 0.5) * GB
    assert whole or used > (vram - 2) * GB


def test_layers_that_are_asked_for():
    assert [budget(QWEN3_4B, 16, 8, n_gpu_layers=n).n_gpu_layers for n in (0, 10, 99, -1)] == [0, 10, 37, 37]
    assert budget(QWEN3_4B, 16, n_gpu_layers=99).n_gpu_layers == 0


def test_a_cache_starts_small_and_its_last_growth_has_room_for_the_copy():
    chosen = budget(LLAMA_8B, 16)
    sizes = [chosen.size_for(10, F16)]
    while sizes[-1] < chosen.limits[F16]:
        sizes.append(chosen.size_for(sizes[-1] + 1, F16))
    assert sizes[0] == 1024
    assert len(sizes) < 10
    assert sizes[-2] <= sizes[-1] / 3


def test_a_longrope_cache_never_grows_across_its_threshold():
    phi = header(1, "phi3", block_count=4, context_length=131072, **{"rope.scaling.original_context_length": 4096})
    assert budget(phi, 16).size_for(10, F16) > 4096
    assert budget(phi, 16, n_ctx=4096).size_for(10, F16) == 1024


def test_yarn_raises_the_limit():
    assert budget(QWEN3_4B, 64, rope=Rope("yarn", 4, 32768)).n_ctx == 131072
    assert "YaRN" in budget(QWEN3_4B, 64).way_out(50000)
    assert "-c 6144" in budget(QWEN3_4B, 64, n_ctx=4096).way_out(5000)


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=60 * GB))
    monkeypatch.setattr(sizing, "_CGROUPS", [(tmp_path, "memory.max", "anon")])
    (tmp_path / "memory.stat").write_text(f"anon {GB}\nfile {5 * GB}\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert sizing.ram() == (64 * GB, 60 * GB)
    (tmp_path / "memory.max").write_text(f"{8 * GB}\n")
    assert sizing.ram() == (8 * GB, 7 * GB)


@pytest.mark.parametrize(("allowed", "expected"), [(16, 8), (3, 3)])
def test_threads(monkeypatch, allowed, expected):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    assert sizing.default_threads() == expected
