"""Several requests at once: who runs when, what they share, and that none depends on its company."""

import random
import threading
from contextlib import closing

import numpy as np
import pytest
import tiny_models
from chat_tools import n_read, open_model, slots, words
from engine_tools import SCOUTING, random_tokens
from wired_models import MARKERS, write_marker_model

from sfi_gguf import ContextError, Conversation, InputError, ModelError, SfiConfig
from sfi_gguf.chat.turn import Turn
from sfi_gguf.engine import runner
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights

A, B, C = MARKERS[:3]
GREEDY = {"temperature": 0, "max_tokens": 3}
ENDLESS = {"logit_bias": {tiny_models.PIECES.index(end): -100 for end in ("</s>", "<|im_end|>")}}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_marker_model(tmp_path_factory.mktemp("scheduler") / "model.gguf")


@pytest.fixture
def model(path):
    with open_model(path) as model:
        yield model


@pytest.fixture
def batches(monkeypatch):
    """Of each run: the number of tokens for each context."""
    seen, run = [], runner.run
    monkeypatch.setattr(
        runner, "run", lambda some, *a, **k: (seen.append([len(b.tokens) for b in some]), run(some, *a, **k))
    )
    return seen


def queued(model, *requests):
    """Their replies, all queued before the first starts."""
    gate = threading.Event()
    model._scheduler.post(gate.wait)
    replies = [request() for request in requests]
    gate.set()
    return replies


def cap_rows(model, monkeypatch, n_rows):
    monkeypatch.setattr(model._responder.pool.capacity, "fits", lambda shapes: sum(s.size for s in shapes) <= n_rows)


@pytest.mark.parametrize("family", ["llama", "qwen3moe", "gemma3", "qwen35", "lfm2"])
def test_steps_that_run_as_one_graph_have_the_bits_that_they_have_alone(tiny, family):
    """The third and fourth together pass the 16 tokens that one product takes."""
    sizes = [1, 1, 1, 1] if family in ("qwen35", "lfm2") else [1, 3, 9, 8]

    def logits(together):
        config = ContextConfig(sfi=SfiConfig(), n_threads=2)
        contexts = [Context.open(weights, config, 512, KvTypes()) for _ in sizes]
        for seed, context in enumerate(contexts):
            list(context.read(random_tokens(20 + 70 * seed, seed)))
        steps = [context.begin_step(random_tokens(n, n)) for context, n in zip(contexts, sizes, strict=True)]
        for some in [steps] if together else [[step] for step in steps]:
            runner.run(some)
        found = [c.logits(i).copy() for c, s in zip(contexts, steps, strict=True) for i, _ in enumerate(c.end_step(s))]
        for context in contexts:
            context.close()
        return np.array(found)

    with backend.logged(), closing(Weights(tiny(family, quantized=True))) as weights:
        np.testing.assert_array_equal(logits(True), logits(False))


@pytest.mark.parametrize("parallel", [1, 3])
def test_replies_share_their_steps_up_to_the_limit(path, batches, parallel):
    with open_model(path, parallel=parallel, sfi=SfiConfig(draft=0)) as model:
        replies = queued(model, *(lambda m=m: model.complete(m, temperature=0, max_tokens=500) for m in MARKERS[:5]))
        assert [reply.result().text for reply in replies] == [marker * 500 for marker in MARKERS[:5]]
    assert max(map(len, batches)) == parallel


@pytest.mark.parametrize("value", [0, 65, 1.5, None])
def test_parallel_is_checked(path, value):
    with pytest.raises(InputError, match="parallel"):
        open_model(path, parallel=value)


def test_short_requests_pass_a_long_reading_which_loses_nothing(model):
    progress = []
    long, *short = queued(
        model,
        lambda: Conversation(model).stream(A + "x" * 9000, on_progress=lambda done, _: progress.append(done), **GREEDY),
        *(lambda marker=marker: model.complete(marker, **GREEDY) for marker in MARKERS[1:8]),
    )
    ended = []
    short[-1]._channel.wakers.add(lambda: ended.append(long.done))
    assert [reply.result().text for reply in short] == [marker * 3 for marker in MARKERS[1:8]]
    assert not any(ended)
    assert long.result().text == A * 3
    n_prompt = long.result().prompt_tokens
    assert progress == [*range(0, n_prompt, 128), n_prompt - 1, n_prompt]


def test_nobody_starves_and_a_bad_request_does_not_wait(path):
    with open_model(path, parallel=3) as model:
        reading, writing, other, bad = queued(
            model,
            lambda: model.complete(A + "x" * 100_000),
            lambda: model.complete(B, temperature=0),
            lambda: model.complete(C + "y" * 2500, **GREEDY),
            lambda: model.complete([70] * 140_000),
        )
        with pytest.raises(ContextError):
            bad.result()
        assert (other.result().text, reading.done, writing.done) == (C * 3, False, False)
        assert reading.seconds_left
        writing.cancel()
        assert set(writing.result().text) == {B}


def test_a_stream_of_one_token_requests_starves_no_reply(path, batches):
    with open_model(path, parallel=2) as model:
        shorts = [lambda i=i: model.complete(f"{A}{i}", temperature=0, max_tokens=1) for i in range(60)]
        writing, *others = queued(model, lambda: model.complete(B, temperature=0), *shorts)
        others[-1].result()
        writing.cancel()
        assert writing.result().reply_tokens > 10


def test_the_prompt_cache_is_written_once_no_reply_would_wait_for_that(path, tmp_path):
    with open_model(path, cache_dir=tmp_path) as model:
        writing = model.complete(B, temperature=0)
        model.complete(A + "x" * 1500, **GREEDY).result()
        model.count_tokens("")
        assert not list(tmp_path.glob("*.sfi-kv"))
        writing.cancel()
        writing.result()
        model.count_tokens("")
        assert len(list(tmp_path.glob("*.sfi-kv"))) == 1


def test_a_failure_of_the_loop_itself_ends_the_running_replies_and_not_the_model(model, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises((MemoryError, ModelError)):
        patch.setattr(type(model._scheduler), "_step", lambda *_: bytearray(1 << 60))
        model.complete(A, **GREEDY).result()
    assert model.complete(B, **GREEDY).result().text == B * 3


def test_a_conversations_turns_run_one_after_another(model):
    chat = Conversation(model, **GREEDY)
    first, second = queued(model, lambda: chat.stream(A), lambda: chat.stream("more"))
    assert second.result().cached_tokens >= first.result().prompt_tokens
    assert [message["content"] for message in chat.messages] == [A, A * 3, "more", A * 3]


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2"])
def test_a_shared_start_and_a_repeated_prompt_are_read_once(tiny, family):
    start = random_tokens(1000)
    prompts = [start + random_tokens(80, seed) for seed in (1, 2, 1, 1)]
    with open_model(tiny(family)) as model:
        replies = queued(model, *(lambda prompt=prompt: model.complete(prompt, max_tokens=9) for prompt in prompts))
        assert [n_read(reply.result()) for reply in replies] == [1080, 1080 - 896, 1, 1]


def test_a_failure_touches_only_its_own_request(model, monkeypatch):
    write = Turn.write
    monkeypatch.setattr(
        Turn, "write", lambda turn, c, n: 1 / 0 if turn._task.options.get("seed") and n > 9 else write(turn, c, n)
    )
    good, bad = queued(
        model,
        lambda: model.complete(A, temperature=0, max_tokens=200),
        lambda: model.complete(B, temperature=0, seed=1),
    )
    with pytest.raises(ZeroDivisionError):
        bad.result()
    assert (good.result().text, model.complete(B, **GREEDY).result().text) == (A * 200, B * 3)


def test_so_does_a_batch_that_llama_cpp_refuses(tiny):
    with backend.logged(), closing(Weights(tiny())) as weights:
        contexts = [Context.open(weights, ContextConfig(sfi=SfiConfig(), n_threads=1), 256, KvTypes()) for _ in "abc"]
        steps = [context.begin_step([token]) for context, token in zip(contexts, [300, 10**6, 300], strict=True)]
        runner.run(steps)
        assert [(step.is_done, step.error is None) for step in steps] == [(True, True), (False, False), (True, True)]
        np.testing.assert_array_equal(contexts[0].logits(), contexts[2].logits())
        for context in contexts:
            context.close()


def test_a_request_that_does_not_fit_waits_and_a_short_one_passes_it(model, monkeypatch):
    cap_rows(model, monkeypatch, 6 * 1024)
    running, waiting, short = queued(
        model,
        lambda: model.complete(A + "x" * 2100, temperature=0),
        lambda: model.complete(B + "y" * 4200, **GREEDY),
        lambda: model.complete(C, **GREEDY),
    )
    assert (short.result().text, waiting.seconds_left) == (C * 3, None)
    running.cancel()
    assert waiting.result().text == B * 3


def test_replies_that_outgrow_the_memory_together_all_end_whole(model, monkeypatch):
    cap_rows(model, monkeypatch, 2 * 1024)
    replies = queued(model, *(lambda m=m: model.complete(m + "x" * 900, temperature=0, max_tokens=900) for m in (A, B)))
    assert [reply.result().text for reply in replies] == [A * 900, B * 900]


def test_a_cache_never_moves(model):
    chat = Conversation(model, temperature=0)
    chat.ask(A, max_tokens=1)
    (slot,) = slots(model)
    assert chat.ask("x" * 1900, max_tokens=1200).text == A * 1200
    assert (slots(model), slot.shape.size, slot.limit) == ([slot], 4096, model.n_ctx)


def test_one_that_is_allocated_whole_goes_on_in_a_longer_one(model, monkeypatch, batches):
    monkeypatch.setattr(model._responder.pool.capacity, "reserves", False)
    result = model.complete(A + "x" * 1500, temperature=0, max_tokens=900).result()
    assert (result.text, result.prompt_tokens) == (A * 900, 1502)
    assert [slot.limit for slot in slots(model)] == [5120]
    assert sum(map(sum, batches)) < 1502 + 900 + 20


def test_a_reply_keeps_its_text_where_the_system_refuses_more_memory(model, monkeypatch, caplog):
    commit = Context.commit
    monkeypatch.setattr(Context, "commit", lambda context, n: n <= 1024 and commit(context, n))
    result = model.complete(A + "x" * 900, temperature=0).result()
    assert (result.finish_reason, set(result.text), "memory" in caplog.text) == ("context", {A}, True)
    with pytest.raises(ModelError, match="memory"):
        model.complete(B + "y" * 1100).result()
    assert model.complete(C, **GREEDY).result().text == C * 3


def logprobs(reply):
    return [(each.token, each.logprob) for each in reply.result().logprobs]


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize(
    "seed", [0, 1, pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)]
)
def test_a_reply_does_not_depend_on_its_company(tiny, monkeypatch, family, seed):
    """Arrivals, cancels, edits, evictions and shared starts. Each token's logprob has the same bits as alone."""
    rng, path = random.Random(seed), tiny(family, quantized=True)
    starts = [random_tokens(n, 100 + n) for n in (0, 200, 2500 if seed % 2 else 700)]
    prompts = [rng.choice(starts) + random_tokens(rng.randrange(1, 300), rng.randrange(5)) for _ in range(9)]
    wanted = [
        {"max_tokens": rng.randrange(1, 60), "temperature": rng.choice([0, 0.8]), "seed": i, "logprobs": 0, **ENDLESS}
        for i in range(len(prompts))
    ]

    def talk(model):
        """Its context must not be evicted, since reading a reply again rounds otherwise than writing it."""
        chat = Conversation(model, max_tokens=20, seed=seed, logprobs=0)
        found = [logprobs(chat.stream(words(150, turn))) for turn in range(2)]
        chat.messages[2]["content"] += " the cat"
        return [*found, logprobs(chat.regenerate())]

    def alone(work):
        with open_model(path, sfi=SCOUTING) as model:
            return work(model)

    expected = [alone(lambda m, p=p, w=w: logprobs(m.complete(p, **w))) for p, w in zip(prompts, wanted, strict=True)]
    with open_model(path, sfi=SCOUTING, parallel=rng.choice([3, 5])) as model:
        cap_rows(model, monkeypatch, 9 * 1024)
        # All come before the first ends. Their order, the limit and the memory spread their starts.
        replies = queued(
            model, *(lambda p=p, w=w: model.complete(p, **w) for p, w in zip(prompts, wanted, strict=True))
        )
        cancelled = rng.sample(range(len(replies)), 2)
        for i in cancelled:
            channel, n_items = replies[i]._channel, rng.randrange(1, 12)
            channel.wakers.add(lambda channel=channel, n=n_items: len(channel.items) >= n and channel.cancel())
        found = [logprobs(reply) for reply in replies]
    for i, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours == (theirs[: len(ours)] if i in cancelled else theirs), i

    with open_model(path, sfi=SCOUTING) as model:
        others = [model.complete(prompt, **ENDLESS) for prompt in prompts[:3]]
        assert talk(model) == alone(talk)
        assert not any(other.done for other in others)
