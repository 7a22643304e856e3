"""Reading prompts: which tokens are sparse, what work is skipped, our product, and who may reuse sparse rows."""

import ctypes
import pickle

import numpy as np
import pytest
import tiny_models
from chat_tools import contexts, n_read, open_model, words
from engine_tools import COMPUTE, Watched, load, logits, random_tokens

import sfi_gguf
from sfi_gguf import Conversation, SfiConfig
from sfi_gguf.engine import kv_file
from sfi_gguf.engine.prompt_cache import PromptCache
from sfi_gguf.policy.reading import DENSE_END, DENSE_START, sparse_positions

LONG = 2900
ONE = {"max_tokens": 1, "temperature": 0}


def after(path, tokens, **options):
    llm = load(path, n_ctx=3072, **options)
    llm.eval(tokens)
    return llm


def test_the_start_the_end_and_a_short_prompt_are_dense():
    assert sparse_positions(SfiConfig(), 0, 9000) == range(DENSE_START, 8832)
    assert sparse_positions(SfiConfig(), 5000, 9000) == range(5000, 8840)
    assert not sparse_positions(SfiConfig(), 9000 - DENSE_END, 9000)
    assert not sparse_positions(SfiConfig(), 0, DENSE_START + DENSE_END)
    for config in (SfiConfig.dense(), SfiConfig.paper(), SfiConfig(scout=0), SfiConfig(sparse_reading=False)):
        assert not sparse_positions(config, 0, 9000)


@pytest.mark.parametrize("family", ["llama", pytest.param("gemma3", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_only_the_default_reads_sparsely_and_it_stays_close(tiny, family):
    path, tokens = tiny(family, mixers=("attention",) * 4), random_tokens(LONG)
    dense, sparse = (logits(after(path, tokens, sfi=sfi)) for sfi in (SfiConfig.dense(), SfiConfig()))
    assert 0 < np.abs(sparse - dense).max() < 0.1 * dense.std()
    for options in ({"sfi": SfiConfig.paper()}, {"logits_all": True}):
        assert after(path, tokens, **options)._context.first_sparse is None


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_skipping_what_no_logit_needs_changes_no_result(tiny, family):
    tokens, results = random_tokens(100), []
    for to_come in (0, 50):
        context = (llm := load(tiny(family)))._context
        context.decode(tokens[:50], to_come=to_come)
        context.decode(tokens[50:])
        results.append(logits(llm))
    np.testing.assert_array_equal(*results)


def test_a_batch_without_logits_runs_no_attention_in_the_last_layer(tiny):
    class Flags(Watched):
        def _on_node(self, pointer, ask, _):
            if self._op_name(pointer.contents.op) == b"SFI_ATTN":
                self.calls.append(bool(pointer.contents.flags & COMPUTE))
            return False

    llm = load(tiny(), Flags, n_batch=64)
    llm.eval(random_tokens(128))
    assert llm.calls == [True, False, True, True]


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_our_product_reads_weights_as_upstream_loads_them(tiny, tmp_path, kind):
    source, path = tiny(n_ff=256), tmp_path / "quantized.gguf"
    params = sfi_gguf.llama_model_quantize_default_params()
    params.ftype = getattr(sfi_gguf, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert sfi_gguf.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)) == 0
    ours, stock = (logits(after(path, random_tokens(70), sfi=sfi)) for sfi in (SfiConfig(), None))
    assert np.std(ours - stock) < 0.05 * stock.std()


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen35", marks=pytest.mark.slow)])
def test_a_dense_reply_reads_again_what_was_read_sparsely(tiny, family):
    with open_model(tiny(family)) as model, Conversation(model, **ONE) as chat:
        chat.ask(words(LONG))
        assert contexts(model)[0].first_sparse == DENSE_START
        assert n_read(chat.ask("the cat")) < 64
        assert 0 < chat.ask("a dog", dense=True).cached_tokens <= DENSE_START
        assert [context.first_sparse for context in contexts(model)] == [None]
        assert n_read(chat.ask("the key", dense=True)) < 64
        assert n_read(chat.ask("the world")) < 64


def test_a_copy_of_a_context_knows_what_was_read_sparsely(tiny):
    with open_model(tiny()) as model, Conversation(model, system=words(LONG), **ONE) as first:
        first.ask("the cat")
        second = Conversation(model, system=words(LONG), **ONE)
        assert n_read(second.ask("a dog")) < 64
        assert second.ask("the key", dense=True).cached_tokens == DENSE_START


def test_the_prompt_cache_serves_sparse_rows_to_no_dense_reader_and_then_keeps_the_dense_ones(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(kv_file, "KEEP_FREE", 0)

    def ask(sfi):
        with open_model(tiny(), sfi=sfi, cache_dir=tmp_path) as model:
            return Conversation(model, **ONE).ask(words(LONG))

    assert ask(SfiConfig()).cached_tokens == 0
    assert n_read(ask(SfiConfig())) == 1
    assert ask(SfiConfig.dense()).cached_tokens == DENSE_START
    assert [n_read(ask(sfi)) for sfi in (SfiConfig.dense(), SfiConfig.paper(), SfiConfig())] == [1, 1, 1]
    assert len(PromptCache(tmp_path).entries()) == 1


def test_a_dense_llama_reads_again_the_sparse_rows_of_a_state(tiny):
    path, tokens = tiny(mixers=("attention",) * 3), random_tokens(LONG)
    state = pickle.loads(pickle.dumps(after(path, tokens[:-9]).save_state()))
    for sfi, first_sparse in ((SfiConfig(), DENSE_START), (SfiConfig.dense(), None)):
        llm = load(path, n_ctx=3072, sfi=sfi)
        llm.load_state(state)
        llm.eval(tokens[-9:])
        assert (llm._context.first_sparse, llm._input_ids.tolist()) == (first_sparse, tokens)
    np.testing.assert_array_equal(logits(llm), logits(after(path, tokens, sfi=SfiConfig.dense())))
