"""A picture's rows in a cache: upstream's logits, and steps that equal the reference whatever came before them."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
from engine_tools import SCOUTING, Watched, load, logits, random_tokens
from sfi_gguf.llama_chat_format import Llava15ChatHandler, MTMDChatHandler
from tiny_projectors import count_encodings, image_part, png, seeing_model

import sfi_gguf
from sfi_gguf import SfiConfig, mtmd_cpp
from sfi_gguf.errors import InputError

TEMPLATE = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module", params=["qwen2vl", "qwen35", "gemma3"])
def path(request, tmp_path_factory):
    return seeing_model(tmp_path_factory.mktemp("seeing") / request.param, request.param)


def seeing(path, cls=None, handler=MTMDChatHandler, **options):
    chat_handler = handler(str(path.with_name("mmproj-F32.gguf")), verbose=False)
    llm = load(path, cls, chat_handler=chat_handler, **{"n_ctx": 1024, **options})
    llm.metadata["tokenizer.chat_template"] = TEMPLATE
    return llm


def ask(llm, *parts, max_tokens=1, **options):
    content = [image_part(part) if isinstance(part, bytes) else {"type": "text", "text": part} for part in parts]
    messages = [{"role": "user", "content": content}]
    return llm.create_chat_completion(messages, max_tokens=max_tokens, temperature=0, **options)


def upstreams_logits(path, text, *pictures):
    """By mtmd's own helper, which counts the positions itself."""
    llm = seeing(path, sfi=None, flash_attn=True)
    (handler := llm.chat_handler)._init_mtmd_context(llm)
    bitmaps = (ctypes.c_void_p * len(pictures))(*map(handler._create_bitmap_from_bytes, pictures))
    chunks, given = mtmd_cpp.mtmd_input_chunks_init(), mtmd_cpp.mtmd_input_text(text, len(text), True, True)
    assert not mtmd_cpp.mtmd_tokenize(handler.mtmd_ctx, chunks, ctypes.byref(given), bitmaps, len(pictures))
    n_past = ctypes.byref(ctypes.c_int32())
    assert not mtmd_cpp.mtmd_helper_eval_chunks(handler.mtmd_ctx, llm.ctx, chunks, 0, 0, 512, True, n_past)
    mtmd_cpp.mtmd_input_chunks_free(chunks)
    for bitmap in bitmaps:
        mtmd_cpp.mtmd_bitmap_free(bitmap)
    return logits(llm)


def test_the_logits_are_upstreams_when_new_after_a_rewind_and_after_a_restore(path):
    first, second = png(1), png(2, (64, 128))
    expected = upstreams_logits(path, b"the cat<__media__>and<__media__>sat in red", first, second)
    llm = seeing(path, sfi=SfiConfig.dense())

    def distance(picture=second):
        ask(llm, "the cat", first, "and", picture, "sat in red")
        return np.abs(logits(llm) - expected).max() / expected.std()

    assert distance() < 0.03
    state = llm.save_state()
    assert state.sfi_format_version == 3
    assert distance(png(3, (64, 128))) > 0.1
    assert distance() < 0.03
    ask(llm, "the dog")
    llm.load_state(state)
    assert distance() < 0.03


def test_steps_after_pictures_are_fast_and_equal_the_reference(path):
    llm = seeing(path, Watched, sfi=SCOUTING)

    def check_steps():
        llm.calls, before = [], llm.sfi_stats
        for token in random_tokens(12):
            llm.eval([token])
            llm.check_calls()
        assert (llm.sfi_stats.reason, (llm.sfi_stats - before).fast_steps >= 8) == (None, True)

    ask(llm, "the cat", png(1), png(2), "sat")
    llm.check_calls()
    check_steps()
    state = llm.save_state()
    ask(llm, "the cat", png(1), png(3), "ran")
    check_steps()
    llm.load_state(state)
    check_steps()


@pytest.mark.parametrize("family", ["qwen2vl", "llama"])
def test_drafts_after_a_picture_change_nothing(tmp_path, family):
    path = seeing_model(tmp_path / "m", family)
    replies = []
    for draft in (0, 7):
        llm = seeing(path, sfi=replace(SCOUTING, draft=draft))
        if draft:
            llm.draft_model = lambda tokens: random_tokens(3)
        replies.append(ask(llm, "the cat", png(1), "sat", max_tokens=30)["choices"][0]["message"])
    assert replies[0] == replies[1]
    assert llm.sfi_stats.drafted > 20 < llm.sfi_stats.fast_steps


@pytest.mark.parametrize("handler", [MTMDChatHandler, Llava15ChatHandler])
def test_a_chat_handler_encodes_a_picture_once(tmp_path, monkeypatch, handler):
    llm, rows = (
        seeing(seeing_model(tmp_path / "m", "qwen2vl"), handler=handler, logits_all=True),
        count_encodings(monkeypatch),
    )
    ask(llm, png(1), "the cat", logprobs=True, top_logprobs=1)
    ask(llm, png(1), "the dog")
    assert rows == [192]
    ask(llm, png(2), "the dog")
    assert rows == [192, 192]


def test_streams_keep_their_own_pictures(tmp_path):
    llm = seeing(seeing_model(tmp_path / "m", "qwen2vl"), sfi=SfiConfig.dense())
    expected = ask(llm, png(1), "the cat", max_tokens=6)["choices"][0]["message"]["content"]
    first, second = (ask(llm, png(seed), "the cat", max_tokens=6, stream=True) for seed in (1, 2))
    chunks = [next(second), next(first), next(first), *second, *first]
    own = [each["choices"][0]["delta"].get("content", "") for each in chunks if each["id"] == chunks[1]["id"]]
    assert "".join(own) == expected


def test_a_picture_that_needs_a_larger_batch_is_refused(tmp_path):
    llm = seeing(seeing_model(tmp_path / "m", "gemma3"), n_batch=64)
    with pytest.raises(InputError, match="256 tokens must fit in a batch"):
        ask(llm, png(1), "the cat")
    assert isinstance(llm, sfi_gguf.Llama) and ask(llm, "the cat")["usage"]["completion_tokens"] == 1
