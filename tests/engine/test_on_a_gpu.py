"""Models on a GPU: where their KV is, which steps they take, their drafts and their sources.

The GPU is the emulated one, with CUDA's op or the portable form. test_vulkan.py runs this file again on a real driver.
"""

from contextlib import closing, nullcontext
from dataclasses import replace

import cuda_tools
import numpy as np
import pytest
from chat_tools import slots
from cuda_tools import Fault
from engine_tools import SCOUTING, random_tokens
from portable_tools import ON_VULKAN, count_traffic
from tiny_models import CYCLE

from sfi_gguf import Model, SfiConfig
from sfi_gguf.chat.model import responder_of
from sfi_gguf.engine import memory, speeds
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.footprint import PARKED, Footprints
from sfi_gguf.policy import Kind
from sfi_gguf.runtime import backend, native
from sfi_gguf.runtime.native import ALL_IN_RAM, ALL_ON_GPU, Placement
from sfi_gguf.runtime.weights import Weights

pytestmark = pytest.mark.slow

HEADS = {"head_size": 64, "n_head": 8, "n_head_kv": 2}  # those whose shaders the other tests compile
SPARSE = replace(SCOUTING, min_selected=0, max_selected=0, min_span=40, max_span=40, pool=0)
EVERY_ROW = replace(SPARSE, scout=0, min_selected=283, max_selected=283, echo=0)  # of 300, so no near tie counts
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def plugged_in(upstream):
    if backend.all_gpus() and not ON_VULKAN:
        pytest.skip("the layers would go to a real GPU")
    with nullcontext() if ON_VULKAN else cuda_tools.emulated_gpu(upstream) as controls:
        yield controls


@pytest.fixture(params=["portable"] if ON_VULKAN else ["portable", "cuda"])
def op(plugged_in, request):
    if plugged_in:
        plugged_in.capacity, plugged_in.integrated = 1 << 30, False
        plugged_in.fault = Fault.NONE if request.param == "cuda" else Fault.NO_OP
    return request.param


@pytest.fixture
def opened(op, tiny, request):
    def open_context(sfi=SPARSE, family="llama", *, layers=-1, placement=ALL_ON_GPU, kv="f16"):
        weights = Weights(tiny(family, **HEADS), n_gpu_layers=layers)
        request.addfinalizer(weights.close)
        config = ContextConfig(sfi=sfi, n_threads=1, on_gpu=layers != 0, placement=placement, n_outputs=8)
        request.addfinalizer((context := Context.open(weights, config, 512, KvTypes(kv, kv))).close)
        return context

    return open_context


def follow(context, tokens, batch=1):
    """The logits after each, and the kinds of their steps."""
    rows, kinds = [], []
    while len(kinds) < len(tokens):
        taken = context.step(tokens[len(kinds) :][:batch])
        rows += [context.logits(i).copy() for i in range(len(taken))]
        kinds += taken
    return np.array(rows), kinds


@pytest.mark.parametrize(("family", "kv"), [("llama", "f16"), ("llama", "q8_0"), ("gpt-oss", "f16"), ("qwen35", "f16")])
def test_a_batch_of_fast_steps_gives_what_they_give_alone(opened, family, kv):
    tokens, found = random_tokens(264), []
    for batch in (1, 5):
        (context := opened(family=family, kv=kv)).fill(tokens[:248])
        found.append(follow(context, tokens[248:], batch))  # past row 256, where the graph is built again
    (alone, kinds), (together, same_kinds) = found
    assert kinds == same_kinds == [Kind.SLOW] + [Kind.FAST] * 15
    assert context.logits(4).size  # the last five ran as one batch
    assert np.median(np.abs(together - alone).max(1)) < (0.15 if kv == "q8_0" else 0.03)  # a near tie may move a span


@pytest.mark.parametrize("family", ["wired", "hybrid"])
def test_drafts_are_accepted_and_leave_the_reply_as_it_was(op, tiny, family):
    def reply(sfi):
        with Model(tiny(family, **HEADS), sfi=sfi, n_gpu_layers=-1, n_threads=1, n_ctx=1024) as model:
            return model.complete(prompt, max_tokens=24, logit_bias=bias, **GREEDY).result()

    prompt, bias = (CYCLE * 2, {}) if family == "wired" else ([300] * 200, {300: 100})
    plain, drafted = reply(replace(SPARSE, draft=0)), reply(SPARSE)
    assert (drafted.text, drafted.sfi.kernel, drafted.sfi.draft_reason) == (plain.text, op, None)
    assert drafted.sfi.accepted > 12 < drafted.sfi.fast_steps


@pytest.mark.parametrize("sfi", [EVERY_ROW, SfiConfig()], ids=["fast", "dense"])
@pytest.mark.parametrize(("family", "kv"), [("llama", "f16"), ("llama", "q8_0"), ("gpt-oss", "f16")])
def test_peaks_are_the_cpu_ops_of_the_later_layers(opened, sfi, family, kv):
    tokens, found = random_tokens(304), []
    for layers in (0, -1):
        (context := opened(sfi, family, layers=layers, kv=kv)).fill(tokens[:300])
        context.watch(range(30, 250))
        follow(context, tokens[300:], batch=3)
        found.append(context.peaks(303))
    on_cpu, on_gpu = found[0][-8:], found[1]
    assert len(on_gpu) == 8 and (on_cpu["row"] == on_gpu["row"]).sum() >= 7
    np.testing.assert_allclose(on_gpu["share"], on_cpu["share"], rtol=0.25, atol=0.01)
    context.watch(range(0))
    follow(context, [300])
    assert not len(context.peaks(304))


def test_below_the_break_even_its_steps_are_stocks(opened, monkeypatch):
    monkeypatch.setenv(speeds.VARIABLE, "304")
    tokens, ours, stock = random_tokens(308), opened(), opened(None)
    for context in (ours, stock):
        context.fill(tokens[:300])
    (got, kinds), (expected, _) = follow(ours, tokens[300:]), follow(stock, tokens[300:])
    assert kinds == [Kind.DENSE] * 4 + [Kind.SLOW] + [Kind.FAST] * 3
    np.testing.assert_array_equal(got[:4], expected[:4])


def test_layers_in_ram_take_fast_steps_before_those_on_the_gpu_which_then_start_afresh(opened, monkeypatch):
    tokens, late, early = random_tokens(308), opened(placement=Placement(1)), opened(placement=Placement(1))
    late.fill(tokens[:300]), early.fill(tokens[:300])
    monkeypatch.setenv(speeds.VARIABLE, "304")
    assert follow(late, tokens[300:304])[1] == [Kind.SLOW] + [Kind.FAST] * 3
    assert late.stats.rows_read_share > 0.6
    early.copy_from(late, 304)
    (got, kinds), (expected, _) = follow(late, tokens[304:308]), follow(early, tokens[304:308])
    assert kinds == [Kind.SLOW] + [Kind.FAST] * 3
    np.testing.assert_allclose(got, expected, atol=1e-3)  # so the GPU's layer has the codes of all its rows


def test_the_break_even_is_timed_on_the_device(opened, monkeypatch, tmp_path):
    monkeypatch.delenv(speeds.VARIABLE)
    monkeypatch.setenv("SFI_GGUF_CACHE", str(tmp_path))
    monkeypatch.setattr(speeds, "_LENGTHS", (512, 1024))
    monkeypatch.setattr(speeds, "_TELLING", 1024)
    assert opened().break_even() >= 512
    assert "heads=8/2 sizes=64/64" in (tmp_path / "devices.json").read_text()
    assert opened(placement=ALL_IN_RAM).break_even() == 0


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize("placement", [Placement(1), ALL_IN_RAM, PARKED], ids=["one", "all", "parked"])
def test_kv_in_ram_gives_the_cpus_logits(opened, op, family, placement):
    tokens, found = random_tokens(306), []
    for options in ({"layers": 0}, {"placement": placement}):
        list((context := opened(EVERY_ROW, family, **options)).read(tokens[:300]))
        found.append(follow(context, tokens[300:]))
    cpu = native.kernel_name().decode()
    assert (context.stats.kernel, found[1][1][-1]) == (f"{op}+{cpu}" if placement.n_in_ram == 1 else cpu, Kind.FAST)
    np.testing.assert_allclose(found[1][0], found[0][0], atol=0.08 if ON_VULKAN else 0.02)


def test_a_step_with_kv_in_ram_moves_as_much_at_32k_as_at_4k(op, tiny):
    short, long = (count_traffic(tiny(**HEADS), n_rows) for n_rows in (4096, 32768))
    assert short == long
    assert long.n_bytes <= 2 * 4 * (2 * 512 + 2 * 128) + 4 * 512 + 16  # q, k, v and the output; the token's embedding
    assert long.n_waits == 2 * 2 + 1


@pytest.fixture
def capped(op, tiny, monkeypatch):
    """A model, and a GPU with room for its weights and about half of the KV of its 16,384 tokens."""
    path = tiny(mixers=("attention",) * 12, n_ctx_train=16384, n_embd=64, **HEADS)
    params = ContextConfig.params  # with a real model's batch, the masks would outweigh this one's KV
    monkeypatch.setattr(ContextConfig, "params", lambda self, *given: params(replace(self, n_batch=64), *given))
    monkeypatch.setattr(memory, "_GPU_OVERHEAD", 0)
    with closing(Footprints(path, ContextConfig(sfi=SfiConfig(), n_threads=1))) as footprints:
        whole = footprints.measure(KvTypes(), 13)
    vram = whole.weights.gpu + whole.of_context(2048).gpu + whole.of_context(16384).gpu * 2 // 3
    gpus = [backend.gpus()[0]._replace(free=vram, integrated=False)]
    monkeypatch.setattr(backend, "gpus", lambda: gpus)
    return path, vram


def test_with_room_for_the_weights_but_not_the_kv_it_keeps_every_layer_and_the_full_context(capped, op):
    path, vram = capped
    with Model(path, n_threads=1) as model:
        assert (model.n_gpu_layers, model.n_ctx) == (13, 16384)
        pool = responder_of(model).pool
        short, long = (pool.slots.add(n, None) for n in (1000, 16000))
        in_ram = long.context.status.cpu_layers
        assert (short.context.status.cpu_layers, 2 < in_ram < 10, long.shape.types) == (0, True, KvTypes())
        used = [slot.context.footprint() for slot in (short, long)]
        assert 0.85 * vram < used[0].weights[1] + sum(each.context[1] for each in used) <= vram


def test_a_cache_that_outgrows_the_gpu_moves_through_ram_and_is_not_read_again(capped):
    prompt = random_tokens(9000)
    with Model(capped[0], n_threads=1) as model:
        slot = responder_of(model).pool.slots.add(4000, None)
        assert (slot.limit, slot.context.status.cpu_layers) == (8192, 0)
        slot.owner = "another conversation"
        slot.context.fill(prompt[:8190])
        slot.n_prompt = 8190
        result = model.complete(prompt[:8200], max_tokens=2).result()
        assert (result.cached_tokens, result.sfi.slow_steps) == (8190, 1)
        pool = responder_of(model).pool.slots
        assert (slot.shape.is_parked, slot.context.status.cpu_layers, pool.all[-1].limit > 9000) == (True, 12, True)
        pool.drop(pool.all[-1])
        pool.unpark(slot)
        assert (slot.context.status.cpu_layers, slot.context.tokens) == (0, prompt[:8190])


def test_the_flag_keeps_all_kv_in_ram_and_reads_in_large_batches(op, tiny):
    with Model(tiny(**HEADS), n_threads=1, n_gpu_layers=-1, offload_kqv=False) as model:
        assert model.complete([300] * 3, max_tokens=2).result().sfi.kernel == native.kernel_name().decode()
        assert (model.n_gpu_layers, slots(model)[0].context.n_batch) == (3, 2048)


def test_several_replies_run_at_once_there(op, tiny):
    prompts = [random_tokens(30, seed) for seed in range(3)]
    with Model(tiny(**HEADS), sfi=replace(SPARSE, draft=0), n_threads=1, n_gpu_layers=-1) as model:
        together = [model.complete(prompt, max_tokens=8, **GREEDY) for prompt in prompts]
        texts = [reply.result().text for reply in together]
        assert len(slots(model)) == 3
    with Model(tiny(**HEADS), sfi=replace(SPARSE, draft=0), n_threads=1, n_gpu_layers=-1, parallel=1) as model:
        assert texts == [model.complete(prompt, max_tokens=8, **GREEDY).result().text for prompt in prompts]


@pytest.mark.parametrize("wins", [False, True])
def test_an_integrated_gpu_is_used_where_it_wins_or_is_asked_for(op, plugged_in, tiny, monkeypatch, wins):
    if plugged_in:
        plugged_in.integrated = True
    elif not backend.gpus()[0].integrated:
        pytest.skip("this GPU has memory of its own")
    monkeypatch.setattr(speeds, "gpu_beats_cpu", lambda _: wins)
    for asked, expected in ((None, 3 * wins), (2, 2)):
        with Model(tiny(**HEADS), n_threads=1, n_gpu_layers=asked) as model:
            assert model.n_gpu_layers == expected
