"""`import sfi_gguf as llama_cpp` keeps an app working."""

import copy
import importlib
import inspect
import itertools
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import tiny_models
from engine_tools import SMALL, Watched, load, logits, random_tokens, step

import sfi_gguf as llama_cpp
from sfi_gguf import SfiConfig, StateError

PROMPT = random_tokens(200)
MESSAGES = [{"role": "user", "content": " ".join(tiny_models.WORDS * 3)}]


def text(completion):
    return completion["choices"][0]["text"]


@pytest.fixture
def llm(tiny):
    return load(tiny(), sfi=SMALL, n_ctx=1024)


@pytest.mark.parametrize("flash_attn", [False, True])
def test_all_three_entry_points_take_fast_steps(tiny, flash_attn):
    llm = load(tiny(), sfi=SMALL, flash_attn=flash_attn, n_ctx=1024)
    for call in (
        lambda: list(zip(range(20), llm.generate(PROMPT, temp=0), strict=False)),
        lambda: llm.create_completion(PROMPT[::-1], max_tokens=20, temperature=0),
        lambda: llm.create_chat_completion(MESSAGES, max_tokens=20, temperature=0),
    ):
        before = llm.sfi_stats
        call()
        taken = llm.sfi_stats - before
        assert (taken.dense_steps, taken.slow_steps + taken.fast_steps) == (2, 19)
        assert taken.fast_steps >= 14


def test_sfi_is_on_by_default_and_dense_while_the_context_fits_the_budget(tiny):
    llm = load(tiny(), n_ctx=2304)
    budget = SfiConfig().budget(2000)
    llm.eval(random_tokens(budget - 1))
    assert [step(llm, token) for token in PROMPT[:3]] == ["dense", "slow", "fast"]
    assert llm.sfi_stats.kernel in ("avx512", "avx2", "neon", "plain")


def test_stats_count_the_rows_that_the_scout_finds(tiny):
    llm = load(tiny(), Watched, sfi=SfiConfig(recent=16, min_selected=24, max_selected=24, echo=0, scout=24))
    llm.eval(PROMPT)
    llm.eval([300])
    llm.eval([301])
    found = [len(rows) for layer in (0, 1) for rows in llm.scouted(layer, 2)[0]]
    assert 12 < np.mean(found) < 48
    assert llm.sfi_stats.rows_read == pytest.approx(201 + (4 + 24 + 18) + np.mean(found), abs=0.5)


def test_stats_count_the_rows_read_and_outlive_the_model(tiny):
    llm = load(tiny(), sfi=SfiConfig(recent=16, min_selected=24, max_selected=24, echo=0, scout=0))
    llm.eval(PROMPT)
    for token in PROMPT[:3]:
        llm.eval([token])
    llm.close()
    assert (llm.sfi_stats.rows_read, llm.sfi_stats.rows_total) == (201 + (4 + 24 + 18) + (4 + 24 + 19), 201 + 202 + 203)
    for call in (lambda: llm.eval([300]), llm.save_state, lambda: llm.load_state(None)):
        with pytest.raises(RuntimeError, match="closed"):
            call()


@pytest.mark.parametrize(("sfi", "has_kernel"), [(None, False), (SfiConfig.dense(), True)])
def test_stats_say_why_sfi_is_off(tiny, sfi, has_kernel):
    llm = load(tiny(), sfi=sfi)
    llm(PROMPT, max_tokens=4, temperature=0)
    stats = llm.sfi_stats
    assert (stats.fast_steps, stats.dense_steps, bool(stats.kernel)) == (0, 5 * has_kernel, has_kernel)
    assert ("dense" if has_kernel else "sfi=None") in stats.reason


def test_the_last_token_of_a_cached_prompt_is_read_densely(llm):
    llm.eval(PROMPT)
    expected = logits(llm)
    llm(PROMPT, max_tokens=9)
    before = llm.sfi_stats
    next(llm.generate(PROMPT))
    assert (llm.sfi_stats - before).dense_steps == 1
    np.testing.assert_allclose(logits(llm), expected, atol=2e-3)


def test_a_stream_joins_to_the_whole_text_and_stops_where_it_does(llm):
    options = {"max_tokens": 60, "temperature": 0}
    whole = text(llm(PROMPT, **options))
    assert "".join(map(text, llm(PROMPT, stream=True, **options))) == whole
    stop = whole[40:49]
    assert "".join(map(text, llm(PROMPT, stream=True, stop=[stop], **options))) == whole[: whole.index(stop)]


def test_a_reply_detokenizes_each_token_a_fixed_number_of_times(llm, monkeypatch):
    pieces = []
    token_to_piece = llm._model.token_to_piece
    monkeypatch.setattr(llm._model, "token_to_piece", lambda *a: pieces.append(a) or token_to_piece(*a))
    assert len(list(llm(PROMPT, max_tokens=300, temperature=0, stream=True))) > 290
    assert len(pieces) < 5 * 300


def test_long_pieces_are_whole(upstream):
    vocabulary = load(upstream / "vendor/llama.cpp/models/ggml-vocab-qwen2.gguf", vocab_only=True)
    (token,) = vocabulary.tokenize(b" " * 64, add_bos=False)
    assert vocabulary.detokenize([token]) == b" " * 64


def test_grammars_processors_and_biases_apply_on_fast_steps(llm):
    grammar = llama_cpp.LlamaGrammar.from_string("root ::= [xyz]{12}", verbose=False)
    assert set(text(llm(PROMPT, grammar=grammar, max_tokens=12))) <= set("xyz")

    lengths = []
    processors = llama_cpp.LogitsProcessorList([lambda ids, scores: lengths.append(len(ids)) or scores])
    reply = llm(PROMPT, max_tokens=5, temperature=0, logit_bias={300: 100.0}, logits_processor=processors)
    assert text(reply).encode() == llm.detokenize([300] * 5)
    assert lengths == [200, 201, 202, 203, 204]
    assert llm.sfi_stats.fast_steps > 8


def test_stopping_criteria_see_the_logits_that_each_token_was_drawn_from(llm):
    likeliest = []
    criteria = llama_cpp.StoppingCriteriaList([lambda ids, scores: likeliest.append(scores.argmax())])
    assert list(itertools.islice(llm.generate(PROMPT, temp=0, stopping_criteria=criteria), 6)) == likeliest


def test_tokens_sent_into_generate_are_read_before_the_next_is_drawn(llm):
    generator = llm.generate(PROMPT, temp=0)
    first = next(generator)
    assert generator.send([300, 301]) == logits(llm).argmax()
    assert llm.input_ids[200 : llm.n_tokens].tolist() == [first, 300, 301]


def test_a_subclasss_detokenize_decides_what_a_stop_string_sees(tiny):
    class Shouting(llama_cpp.Llama):
        def detokenize(self, *arguments, **options):
            return super().detokenize(*arguments, **options).upper()

    llm = load(tiny(), Shouting)
    whole = text(llm(PROMPT, max_tokens=30, temperature=0))
    stop = whole[30:38]
    assert stop != stop.lower()
    assert text(llm(PROMPT, max_tokens=30, temperature=0, stop=[stop])) == whole[: whole.index(stop)]


def test_logprobs(tiny):
    llm = load(tiny(), sfi=SMALL, logits_all=True)
    logprobs = llm(PROMPT, max_tokens=6, temperature=0, logprobs=1)["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == [max(top.values()) for top in logprobs["top_logprobs"]]
    assert llm.sfi_stats.fast_steps > 0


def test_a_lora_changes_the_logits_as_it_does_on_stock(tiny, tmp_path):
    lora = str(tiny_models.write_lora(tmp_path / "lora.gguf"))
    models = [load(tiny(), sfi=SMALL, lora_path=lora), load(tiny(), sfi=None, lora_path=lora), load(tiny())]
    for llm in models:
        llm.eval(PROMPT)
    ours, stock, plain = map(logits, models)
    assert np.abs(ours - stock).max() < 5e-3 < 0.3 < np.abs(ours - plain).max()
    assert [step(models[0], token) for token in PROMPT[:2]] == ["slow", "fast"]


@pytest.mark.parametrize("kind", ["ram", "disk"])
def test_a_cache_saves_reading_a_prompt_again(llm, tmp_path, kind):
    llm.set_cache(llama_cpp.LlamaRAMCache() if kind == "ram" else llama_cpp.LlamaDiskCache(str(tmp_path)))
    if kind == "disk":
        llm.cache[[1]] = llm.save_state()  # upstream takes an empty disk cache for no cache
    llm(PROMPT, max_tokens=5, temperature=0)
    llm(PROMPT[::-1], max_tokens=5)
    sizes = []
    decode = llm._context.decode
    llm._context.decode = lambda batch, *_, **options: sizes.append(len(batch)) or decode(batch, **options)
    llm([*PROMPT, 300, 301], max_tokens=1)
    assert sizes == [1, 1]


def test_a_cached_state_that_does_not_load_is_a_miss(tiny, llm):
    stock = load(tiny(), sfi=None)
    stock.set_cache(llama_cpp.LlamaRAMCache())
    expected = text(stock(PROMPT, max_tokens=1, temperature=0))
    llm.set_cache(stock.cache)
    assert text(llm(PROMPT, max_tokens=1, temperature=0)) == expected


def test_a_state_resumes_in_another_model_with_another_context_length(tiny, llm):
    llm.eval(PROMPT)
    state = pickle.loads(pickle.dumps(llm.save_state()))
    other = load(tiny(), sfi=SfiConfig.dense(), n_ctx=2048, n_batch=64)
    other.load_state(state)
    other.eval(random_tokens(1000))  # past the length of the context that saved it
    llm.eval(PROMPT[:5])
    other.load_state(state)
    other.eval(PROMPT[:5])
    np.testing.assert_allclose(logits(other), logits(llm), atol=1e-4)


def test_a_state_from_stock_with_flash_attention_loads(tiny, llm):
    stock = load(tiny(), sfi=None, flash_attn=True)
    stock.eval(PROMPT)
    state = stock.save_state()
    del state.sfi_format_version
    llm.load_state(state)
    assert (llm.n_tokens, step(llm, 300)) == (200, "slow")


def _saved(path, n=200, **options):
    llm = load(path, **options)
    llm.eval(random_tokens(n))
    return llm.save_state()


def _changed(state, **fields):
    state = copy.copy(state)
    vars(state).update(fields)
    return state


BAD_STATES = {
    "V layout": lambda tiny: _saved(tiny(), sfi=None),
    "KV type": lambda tiny: _saved(tiny(), type_k=llama_cpp.GGML_TYPE_Q8_0),
    "another model": lambda tiny: _saved(tiny("gemma3")),
    "raise n_ctx": lambda tiny: _saved(tiny(), 1100, n_ctx=2048),
    "cut short": lambda tiny: _changed(_saved(tiny()), llama_state=b"x"),
    "damaged": lambda tiny: _changed(s := _saved(tiny()), llama_state=s.llama_state[:5000], llama_state_size=5000),
    "is damaged": lambda tiny: _changed(s := _saved(tiny()), llama_state=b"\xff" * s.llama_state_size),
    "upgrade": lambda tiny: _changed(_saved(tiny()), sfi_format_version=4),
    "not a bytes": lambda tiny: b"state",
}


@pytest.mark.parametrize("cause", BAD_STATES)
def test_a_state_that_cannot_be_loaded_says_so_and_leaves_the_model_usable(tiny, llm, cause):
    expected = text(llm(PROMPT, max_tokens=8, temperature=0))
    with pytest.raises(StateError, match=cause):
        llm.load_state(BAD_STATES[cause](tiny))
    llm.eval([300])
    llm.reset()
    assert text(llm(PROMPT, max_tokens=8, temperature=0)) == expected


def test_a_pickled_model_keeps_its_configuration(llm):
    again = pickle.loads(pickle.dumps(llm))
    assert text(again(PROMPT, max_tokens=9, temperature=0)) == text(llm(PROMPT, max_tokens=9, temperature=0))
    assert again.sfi_stats == llm.sfi_stats


@pytest.mark.slow
def test_from_pretrained(tiny, tmp_path, monkeypatch):
    import huggingface_hub

    def download(repo_id, filename, **options):
        return str(shutil.copy(tiny(), tmp_path / filename))

    monkeypatch.setattr(huggingface_hub.HfFileSystem, "ls", lambda *a, **k: [{"name": "user/repo/m-q8_0.gguf"}])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    llm = llama_cpp.Llama.from_pretrained("user/repo", "*q8_0.gguf", sfi=SMALL, verbose=False)
    llm(PROMPT, max_tokens=5, temperature=0)
    assert llm.sfi_stats.fast_steps > 0


def test_a_registered_chat_format_is_used(tiny):
    from sfi_gguf.llama_chat_format import ChatFormatterResponse, register_chat_format

    register_chat_format("drop-in")(lambda messages, **_: ChatFormatterResponse(prompt="the cat"))
    llm = load(tiny(), chat_format="drop-in")
    assert llm.create_chat_completion(MESSAGES, max_tokens=1)["usage"]["prompt_tokens"] == len(llm.tokenize(b"the cat"))


def test_upstreams_names_are_here():
    assert importlib.import_module("sfi_gguf.llama").Llama is llama_cpp.llama.Llama is llama_cpp.Llama
    assert llama_cpp.llama_cache.LlamaRAMCache is llama_cpp.LlamaRAMCache
    assert llama_cpp.llama_cpp.LLAMA_SPLIT_MODE_LAYER == llama_cpp.LLAMA_SPLIT_MODE_LAYER == 1
    assert all(hasattr(llama_cpp, name) for name in llama_cpp.__all__)
    assert {"sfi", "n_ctx", "chat_format"} <= set(inspect.signature(llama_cpp.Llama).parameters)
    assert llama_cpp._internals.LlamaBatch
    assert not hasattr(llama_cpp, "no_such_name")


def test_verbose_false_prints_nothing(tiny, capfd):
    load(tiny(), sfi=SMALL)(PROMPT, max_tokens=5)
    assert capfd.readouterr() == ("", "")


def test_a_wrong_sfi_argument_is_refused(tiny):
    with pytest.raises(TypeError, match="SfiConfig or None, not True"):
        load(tiny(), sfi=True)


def test_unknown_arguments_are_named_and_ignored(tiny, caplog):
    assert load(tiny(), n_parts=1, n_ctxx=9).n_ctx() == 512
    assert "ignores these arguments: n_ctxx, n_parts" in caplog.text


@pytest.mark.parametrize("family", ["qwen35", "mamba"])
def test_lowering_n_tokens_rewinds_a_recurrent_state(tiny, family):
    tokens, llm, fresh = random_tokens(40), load(tiny(family)), load(tiny(family))
    llm.eval(tokens)
    llm.n_tokens = 20
    llm.eval([300])
    fresh.eval([*tokens[:20], 300])
    assert llm.n_tokens == 21
    np.testing.assert_allclose(logits(llm), logits(fresh), atol=1e-3)


def test_save_state_copies_the_cache_once(tiny):
    llm = load(tiny(), n_batch=16)
    llm.eval(random_tokens(500))
    tracemalloc.start()
    state = llm.save_state()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert type(state.llama_state) is bytes
    assert state.llama_state_size < peak < 1.3 * state.llama_state_size
