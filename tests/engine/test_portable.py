"""The portable form of the op: forced on the CPU, and again on a Vulkan device when test_vulkan.py runs this file."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tiny_models
from engine_tools import SCOUTING, SMALL, Watched, load, logits, random_tokens, run, step
from hypothesis import HealthCheck, given, settings
from portable_tools import ON_VULKAN, WatchedPortable, count_steps
from test_staleness import ACTIONS, follow

import sfi_gguf
from sfi_gguf import InputError, SfiConfig
from sfi_gguf.runtime import backend, native

ON_LAVAPIPE = ON_VULKAN and "llvmpipe" in backend.gpus()[0].name
Q8_0 = {"type_k": sfi_gguf.GGML_TYPE_Q8_0, "type_v": sfi_gguf.GGML_TYPE_Q8_0}
KV_TYPES = pytest.mark.parametrize("kv", [{}, Q8_0], ids=["f16", "q8_0"])
FROZEN = replace(SMALL, pool=0, queries=1)  # the reference knows which queries such a selection heard
CONFIGS = pytest.mark.parametrize("config", [FROZEN, SCOUTING], ids=["frozen", "scouting"])


@pytest.fixture(scope="module")
def tiny(tiny):
    """A software GPU compiles for half a minute for each shape of heads, so there all families get granite's."""
    return partial(tiny, head_size=64, n_head=8, n_head_kv=2) if ON_VULKAN else tiny


@pytest.fixture
def portable(monkeypatch):
    """Loads a model on that form. Other models stay on the CPU op."""

    def load_portable(path, cls=WatchedPortable, **options):
        with monkeypatch.context() as patch:
            patch.setenv(native.OP_VARIABLE, "auto" if ON_VULKAN else "portable")
            llm = load(path, cls, n_threads=1, n_threads_batch=1, **{"n_gpu_layers": -ON_VULKAN, **options})
        assert llm.sfi_stats.reason is None or options["sfi"] is None
        return llm

    return load_portable


def read(llm, tokens):
    """The CPU reads it, which spares a software GPU more shaders."""
    params = llm.context_params
    reader = load(llm.model_path, n_ctx=llm.n_ctx(), n_threads_batch=1, type_k=params.type_k, type_v=params.type_v)
    reader.eval(tokens)
    llm.load_state(reader.save_state())


def take_checked_steps(llm, tokens):
    """Returns the echo rows that they had."""
    n_echo = 0
    for token in tokens:
        llm.calls.clear()
        assert (step(llm, token) == "fast") == (llm.check_calls() > 0)
        n_echo += llm.last_step().n_echo
    return n_echo


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@KV_TYPES
@CONFIGS
@pytest.mark.slow
def test_each_family_takes_steps_that_equal_the_reference_on_the_device(portable, tiny, family, kv, config):
    llm, tokens = portable(tiny(family), sfi=config, **kv), random_tokens(262)
    read(llm, tokens[:248])
    assert take_checked_steps(llm, tokens[248:]) > 0  # past row 256, where the graphs are built again
    stats = llm.sfi_stats
    assert (stats.kernel, stats.fast_steps + stats.slow_steps) == ("portable", 14)
    assert stats.slow_steps >= 2
    assert stats.fast_steps >= 10
    assert stats.rows_read_share < 0.5 + config.scout / 240
    if ON_VULKAN:
        assert set(llm.on_host) == {"GET_ROWS"}  # of the token's embedding, as in stock
        assert llm.on_host["GET_ROWS"] <= 2 * 15


@pytest.mark.skipif(ON_VULKAN, reason="each shape would take shaders of its own")
@pytest.mark.parametrize("spec", [{"head_size": 80}, {"n_head": 3, "n_head_kv": 3}, {"n_head": 12, "n_head_kv": 1}])
@CONFIGS
def test_odd_shapes_of_heads(portable, tiny, spec, config):
    llm, tokens = portable(tiny(**spec), sfi=replace(config, sink=3)), random_tokens(205)
    read(llm, tokens[:201])
    take_checked_steps(llm, tokens[201:])
    assert llm.sfi_stats.fast_steps == 3


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@KV_TYPES
def test_the_published_selector_equals_its_reference(portable, tiny, family, kv):
    llm, tokens = portable(tiny(family), sfi=replace(FROZEN, refine=True, look_ahead=0), **kv), random_tokens(212)
    read(llm, tokens[:200])
    take_checked_steps(llm, tokens[200:])


@pytest.mark.parametrize("config", [replace(FROZEN, refine=True), SCOUTING], ids=["frozen", "scouting"])
def test_a_long_cache_is_read_in_parts_and_recent_outgrows_its_list(portable, tiny, config):
    llm = portable(tiny(), sfi=replace(config, recent=195 if config.scout else 222), n_ctx=4608)
    assert native.fill_cache(llm.ctx, 4400)
    llm.n_tokens, llm.input_ids[:4400] = 4400, random_tokens(4400)
    take_checked_steps(llm, random_tokens(9))
    assert llm.sfi_stats.fast_steps >= 7


def test_selections_pool_the_queries_that_the_cpu_op_pools(portable, tiny):
    config, tokens = replace(SMALL, pool=10, queries=7, min_span=20, max_span=20), random_tokens(221)

    def selections(llm):
        for batch in (tokens[:155], tokens[155:195], tokens[195:200]):
            llm.eval(batch)
        for token in tokens[200:]:
            if step(llm, token) == "slow":
                yield [np.isin(range(221), rows) for rows in llm.selected(0, 2)]

    got, expected = (
        np.array([*selections(llm)]) for llm in (portable(tiny(), sfi=config), load(tiny(), Watched, sfi=config))
    )
    assert expected.sum() == 2 * 2 * 24
    assert (got & expected).sum() >= expected.sum() - 2  # ties are near


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2"])
@CONFIGS
@settings(max_examples=4 if ON_VULKAN else 8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(actions=ACTIONS)
@pytest.mark.slow
def test_any_history_leaves_the_steps_equal_to_the_reference(portable, tiny, family, config, actions):
    follow(portable(tiny(family), sfi=replace(config, min_span=500, max_span=500), n_ctx=1024), family, actions)


def test_the_codes_of_whole_blocks_follow_a_rewritten_cache(portable, tiny):
    llm = portable(tiny(), sfi=SCOUTING, n_ctx=1024)
    for seed, n_kept in enumerate((0, 300)):
        llm.n_tokens = n_kept
        llm.eval(random_tokens(600 - n_kept, seed))
        take_checked_steps(llm, [300, 301])


def test_dense_steps_and_a_shifted_cache_give_stocks_logits(portable, tiny):
    results = []
    for sfi in (SfiConfig(), None):
        llm = portable(tiny(), sfi_gguf.Llama, sfi=sfi, flash_attn=True)
        before = run(llm, random_tokens(200), 196)
        llm._ctx.kv_cache_seq_rm(0, 10, 60)
        llm._ctx.kv_cache_seq_shift(0, 60, -1, -50)
        llm.n_tokens = 150
        results.append(np.concatenate([before, run(llm, random_tokens(5, seed=1), 1)]))
    np.testing.assert_allclose(*results, atol=5e-3)


@pytest.mark.skipif(not ON_VULKAN, reason="needs a GPU")
@CONFIGS
def test_a_model_split_between_gpu_and_cpu_takes_fast_steps_in_every_layer(portable, tiny, config):
    class Both(WatchedPortable):
        def on_node(self, op, node):
            self.n_native += op == "SFI_ATTN" and not node.src[3]
            return super().on_node(op, node)

    llm = portable(tiny(), Both, sfi=config, n_gpu_layers=2)
    llm.n_native = 0
    llm.eval(random_tokens(200))
    take_checked_steps(llm, [300, 301, 302])
    assert (llm.n_native, llm.sfi_stats.fast_steps) == (3, 2)
    assert llm.sfi_stats.kernel == f"portable+{native.kernel_name().decode()}"
    assert llm.sfi_stats.rows_read < 201 + 2 * 100


@pytest.mark.skipif(not ON_LAVAPIPE, reason="needs a GPU that takes no tensor over 128 MiB")
def test_tensors_too_large_for_the_device_give_a_reason_or_an_error_and_no_abort(tiny):
    """Here that is the Selector's logits, and then the cache itself."""
    path, options = tiny(n_head=32, n_head_kv=8, n_embd=64), {"n_gpu_layers": -1, "n_batch": 8, "flash_attn": True}
    assert "too long" in load(path, sfi=SfiConfig(scout=0), n_ctx=70_000, **options).sfi_stats.reason
    with pytest.raises(ValueError, match="Failed to create"):
        load(path, n_ctx=140_000, **options)


@KV_TYPES
def test_a_real_model_takes_steps_that_equal_the_reference(portable, granite, kv):
    config = SfiConfig(recent=32, min_selected=64, max_selected=64, echo=32, scout=32)
    reader = load(granite, sfi=config, n_ctx=1024, **kv)
    tokens = reader.tokenize(" ".join(f"Locker {i} holds {i * 7919 % 1000} coins." for i in range(60)).encode())
    reader.eval(tokens[:-4])
    llm = portable(granite, sfi=config, n_ctx=1024, **kv)
    llm.load_state(reader.save_state())
    llm.slack = 0.4  # its logits are larger
    take_checked_steps(llm, tokens[-4:])
    assert llm.sfi_stats.fast_steps == 3
    # As in stock, the embedding is on the host, and so is an output layer that is too large for the device.
    assert not ON_VULKAN or max(llm.on_host.values()) <= 4
    assert logits(llm).argmax() == run(reader, tokens[-4:], 1)[-1].argmax()


@pytest.mark.parametrize(
    ("config", "most"), [(SfiConfig(), 0.25), (SfiConfig(scout=0), 0.09)], ids=["scouting", "frozen"]
)
def test_a_fast_step_at_32k_reads_a_small_share_of_stocks_bytes_in_few_more_ops(tiny, monkeypatch, config, most):
    monkeypatch.setenv(native.OP_VARIABLE, "portable")
    (stock_ops, stock_bytes), ours = count_steps(tiny(), None, 32768)["dense"], count_steps(tiny(), config, 32768)
    assert stock_bytes == pytest.approx(32768 * 2 * 2 * 2 * 64 * 2, rel=0.001)
    assert 0.05 < ours["fast"][1] / stock_bytes < most
    assert ours["fast"][0] - stock_ops <= 2 * (7 if config.scout else 5)
    assert ours["slow"][1] / stock_bytes < (1.01 if config.scout else 1.51)


def test_it_drafts_only_with_the_scout_and_reads_prompts_densely(portable, tiny):
    assert "CPU op" in portable(tiny(), sfi_gguf.Llama, sfi=SfiConfig(scout=0)).sfi_stats.draft_reason
    llm = portable(tiny(), sfi_gguf.Llama, sfi=SfiConfig(), n_ctx=4096)
    assert llm.sfi_stats.draft_reason is None
    assert not llm._context.sparse_positions(4000)
    assert load(tiny(), n_ctx=4096)._context.sparse_positions(4000)


def test_an_unknown_op_is_refused_by_name(tiny, monkeypatch):
    monkeypatch.setenv(native.OP_VARIABLE, "vulkan")
    with pytest.raises(InputError, match="SFI_GGUF_OP must be auto or portable, not 'vulkan'"):
        sfi_gguf.Model(tiny())
