"""A short request between the batches of a long reading."""

import threading

import pytest
from chat_tools import open_model, slots
from wired_models import MARKERS, write_marker_model

from sfi_gguf import ContextError, Conversation
from sfi_gguf.chat import guests
from sfi_gguf.kv.capacity import SHORT

A, B, C = MARKERS[:3]
GREEDY = {"temperature": 0, "max_tokens": 3}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_marker_model(tmp_path_factory.mktemp("guests") / "model.gguf")


@pytest.fixture
def model(path):
    with open_model(path) as model:
        yield model


def queued(model, *requests):
    """Their replies, all queued before the first starts."""
    gate = threading.Event()
    model._worker.post(gate.wait)
    replies = [request() for request in requests]
    gate.set()
    return replies


def test_short_requests_pass_a_long_reading_which_loses_nothing(model):
    progress = []
    long, *short = queued(
        model,
        lambda: Conversation(model).stream(A + "x" * 6000, on_progress=lambda done, _: progress.append(done), **GREEDY),
        *(lambda marker=marker: model.complete(marker, **GREEDY) for marker in MARKERS[1:8]),
    )
    ended = []
    short[-1]._channel.wakers.add(lambda: ended.append(long.done))
    assert [reply.result().text for reply in short] == [marker * 3 for marker in MARKERS[1:8]]
    assert not any(ended)
    assert long.result().text == A * 3
    n_prompt = long.result().prompt_tokens
    assert progress == [*range(0, n_prompt, 128), n_prompt - 1, n_prompt]


def test_a_guest_leaves_alone_the_context_whose_start_it_shares(model):
    text = A + "x" * 100_000
    long, short = queued(model, lambda: model.complete(text), lambda: model.complete(text[:120] + "y", **GREEDY))
    assert (short.result().text, short.result().cached_tokens, long.done) == (A * 3, 0, False)
    long.cancel()
    long.result()
    assert b"y" not in model._responder.weights.text(slots(model)[0].context.tokens)


def test_a_long_request_waits_its_turn_and_a_bad_one_does_not(model):
    first, second, bad, short = queued(
        model,
        lambda: model.complete(A + "x" * 100_000),
        lambda: model.complete(B + "y" * guests.LONGEST_PROMPT, **GREEDY),
        lambda: model.complete([70] * 140_000),
        lambda: model.complete(C, **GREEDY),
    )
    with pytest.raises(ContextError):
        bad.result()
    assert (short.result().text, first.done, second.done) == (C * 3, False, False)
    first.cancel()
    assert second.result().text == B * 3


def test_an_endless_guest_does_not_hold_up_its_host(model):
    long, endless = queued(
        model, lambda: model.complete(A + "x" * 3000, **GREEDY), lambda: model.complete(B, temperature=0)
    )
    assert (long.result().text, endless.done) == (A * 3, False)
    endless.cancel()
    assert set(endless.result().text) == {B}


def test_a_guest_that_outgrows_a_short_context_waits_for_its_host(model, monkeypatch):
    monkeypatch.setattr(guests, "_SHARE", 1e9)
    sizes = []
    long, guest = queued(
        model,
        lambda: model.complete(A + "x" * 3000, **GREEDY),
        lambda: model.complete(B + "y" * 1500, temperature=0, max_tokens=600),
    )
    long._channel.wakers.add(lambda: sizes.append(sorted(slot.shape.size for slot in slots(model))[:-1]))
    assert (long.result().text, guest.result().text) == (A * 3, B * 600)
    assert max(sizes) == [SHORT]
