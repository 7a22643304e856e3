"""Replies from several threads and from asyncio, cancelling, and closing."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from chat_tools import contexts, open_model
from wired_models import MARKERS, write_marker_model

from sfi_gguf import Conversation, InputError, ModelError, Result, Text
from sfi_gguf.chat import storage
from sfi_gguf.engine import kv_file


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_marker_model(tmp_path_factory.mktemp("endless") / "model.gguf")


@pytest.fixture
def chat(path):
    with open_model(path) as model:
        yield Conversation(model, temperature=0)


def test_another_thread_cancels_and_the_partial_reply_is_kept(chat):
    reply = chat.stream(MARKERS[0])
    events = iter(reply)
    next(events)
    threading.Thread(target=reply.cancel).start()
    *_, result = events
    assert (result.finish_reason, set(result.text)) == ("cancelled", {MARKERS[0]})
    assert chat.messages[-1]["content"] == result.text
    assert chat.ask("go on", max_tokens=1).cached_tokens >= result.prompt_tokens + result.reply_tokens - 1


def test_cancelling_while_it_reads_takes_the_turn_back_and_keeps_what_was_read(chat):
    reply = chat.stream("x" * 60000, on_progress=lambda done, _: done > 500 and reply.cancel())
    assert (reply.result().finish_reason, reply.result().reply_tokens, chat.messages) == ("cancelled", 0, [])
    assert chat.ask("x" * 600, max_tokens=1).cached_tokens >= 500


@pytest.mark.parametrize("how", ["break", "interrupt", "callback"])
def test_leaving_the_loop_frees_the_model(chat, how):
    def fail(*_):
        raise KeyboardInterrupt

    reply = chat.stream(MARKERS[0], on_progress=fail if how == "callback" else None)
    try:
        for _ in reply:
            if how == "interrupt":
                fail()
            break
    except KeyboardInterrupt:
        assert how != "break"
    assert how == "callback" or len(chat.messages) == 2
    assert reply.result().finish_reason == "cancelled"


def test_a_queued_reply_is_cancelled_without_waiting_for_its_turn(chat):
    running = chat.stream(MARKERS[0])
    queued = chat.stream("later")
    queued.cancel()
    assert queued.result().finish_reason == "cancelled"
    running.cancel()


def test_a_side_request_from_inside_the_loop_does_not_deadlock(chat):
    texts = [
        chat.model.complete(MARKERS[1], max_tokens=1, temperature=0).result().text
        for _ in chat.stream("a", max_tokens=2)
    ]
    assert texts == [MARKERS[1]] * 3


def test_threads_are_served_in_turn(chat):
    def own(marker):
        return Conversation(chat.model).ask(marker, max_tokens=20, temperature=0).text

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(own, MARKERS[:12])) == [marker * 20 for marker in MARKERS[:12]]
        list(threads.map(lambda text: chat.ask(text, max_tokens=5), "abcdef"))
    assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 6
    assert sorted(message["content"] for message in chat.messages[::2]) == list("abcdef")


def test_asyncio(chat):
    async def main():
        threads = set()
        reply = chat.stream(MARKERS[0], max_tokens=3, on_progress=lambda *_: threads.add(threading.current_thread()))
        *pieces, result = [event async for event in reply]
        assert ("".join(piece.text for piece in pieces), type(pieces[0]), type(result)) == (
            MARKERS[0] * 3,
            Text,
            Result,
        )
        assert threads == {threading.current_thread()}

        endless = chat.stream("go on")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(endless, 0.05)  # the loop runs meanwhile, or this would never time out
        assert (await endless).finish_reason == "cancelled"

    asyncio.run(main())


def test_what_follows_a_cancel_sees_its_turn(chat, tmp_path):
    async def main():
        async for _ in chat.stream(MARKERS[0]):
            break
        chat.save(tmp_path / "chat", kv=False)

    asyncio.run(main())
    assert len(storage.read(tmp_path / "chat").messages) == 2
    reply = chat.stream("go on")
    events = iter(reply)
    next(events)
    assert not reply.done
    reply.cancel()
    chat.messages.clear()
    assert (reply.done, chat.messages) == (True, [])


def test_saving_does_not_wait_for_anothers_reply(chat, tmp_path, monkeypatch):
    monkeypatch.setattr(kv_file, "KEEP_FREE", 0)
    chat.ask(MARKERS[0], max_tokens=1)
    other = chat.model.complete(MARKERS[1], temperature=0)
    events = iter(other)
    next(events)
    chat.save(tmp_path / "chat")
    assert ((tmp_path / "chat.kv").exists(), other.done) == (True, False)


def test_closing_cancels_every_reply(chat):
    replies = [chat.stream(MARKERS[0]), chat.model.complete("a", temperature=0)]
    chat.model.close()
    assert [reply.result().finish_reason for reply in replies] == ["cancelled"] * 2
    with pytest.raises(ModelError, match="closed"):
        chat.ask("Hello")
    chat.close()


def test_a_closed_or_forgotten_conversation_frees_its_cache(chat):
    chat.ask("a", max_tokens=1)
    chat.close()
    Conversation(chat.model).ask("b", max_tokens=1)
    for _ in range(2):  # the worker lets go of the turn, and then of the cache
        with pytest.raises(InputError):
            chat.model.complete([]).result()
        gc.collect()
    assert contexts(chat.model) == []


@pytest.mark.slow
def test_a_hundred_opens_and_closes_leave_nothing_behind(path):
    def cycle(n):
        for i in range(n):
            model = open_model(path)
            Conversation(model).ask("Hello", max_tokens=2)
            if i % 2:
                model.close()  # the others are closed by being forgotten
        gc.collect()
        return psutil.Process().memory_info().rss, threading.active_count()

    (before, threads_before), (after, threads_after) = cycle(20), cycle(100)
    assert threads_after <= threads_before
    assert after - before < 30 << 20  # the caches alone would be 100 MB, and the weights 160
