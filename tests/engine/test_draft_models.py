"""Drafts from a second model, from a model's own head and from an EAGLE head."""

import random
from dataclasses import replace

import pytest
import tiny_models
from chat_tools import open_model, words
from engine_tools import SCOUTING
from tiny_models import CYCLE
from wired_models import write_marker_model

from sfi_gguf import Conversation, ModelError
from sfi_gguf.cli.main import main
from sfi_gguf.engine import draft_model, guessers, memory
from sfi_gguf.policy import Costs, Drafter
from sfi_gguf.policy.odds import Odds
from sfi_gguf.runtime import native, speculative

CONFIG = replace(SCOUTING, min_span=20, max_span=45)
ENDLESS = {"logit_bias": {tiny_models.PIECES.index(end): -100 for end in ("</s>", "<|im_end|>")}}
same_rounding = pytest.mark.skipif(
    native.kernel_name() not in (b"avx2", b"avx512"), reason="upstream's product rounds a batch otherwise than a step"
)
# The model, and what drafts for it.
WIRED = {"model": ("wired", "wired"), "own head": ("wired-mtp", None), "eagle": ("wired", "wired-eagle")}
RANDOM = {"model": ("llama", "llama"), "hybrid for hybrid": ("hybrid", "hybrid"), "own head": ("mtp", None)}


@pytest.fixture(autouse=True)
def fixed_costs(monkeypatch):
    """So that the clock decides nothing. A test's draft model is as large as the model."""
    monkeypatch.setattr(Costs, "_fit", lambda _: [1 + n / 50 for n in range(16)])
    monkeypatch.setattr("sfi_gguf.engine.guessing.Guessing._each", lambda _: 0.02)


@pytest.fixture
def no_copies(monkeypatch):
    monkeypatch.setattr(Drafter, "draft", lambda *_, **__: [])


def opened(tiny, pair, sfi=CONFIG, **options):
    model, drafter = (family and tiny(family, quantized=True) for family in pair)
    return open_model(model, sfi=sfi, draft_model=drafter if sfi.draft else None, **options)


@pytest.mark.parametrize("kind", WIRED)
@pytest.mark.slow
def test_right_guesses_are_taken_through_a_window_that_moves_and_a_token_that_is_forced(tiny, kind, no_copies, caplog):
    """A head is right only if it gets the state of the last token that was kept. The bias makes it wrong at times."""
    with opened(tiny, WIRED[kind]) as model:
        bias = {CYCLE[50]: -100, CYCLE[70]: 5}
        result = model.complete(CYCLE * 5, max_tokens=1200, temperature=0, logit_bias=bias, logprobs=0).result()
    tokens = [each.token for each in result.logprobs]
    assert tokens[:60] == CYCLE[:50] + CYCLE[70:80]
    if kind == "eagle":  # it is wired for a draft's first token alone
        assert result.sfi.accepted > 550
    else:  # a wired head ignores the token that was forced, and so loses the next draft too
        assert result.sfi.accepted > 950
        assert 0 < result.sfi.drafted - result.sfi.accepted <= 30 * tokens.count(CYCLE[70])
    assert caplog.text == ""


@same_rounding
@pytest.mark.parametrize("kind", [*RANDOM, "eagle", "wired head"])
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_any_history_has_the_bits_that_it_has_without_drafts(tiny, tmp_path, monkeypatch, kind, seed, caplog):
    """Turns, edits, rewinds, loads and company. A random head is never right, and here it never gives up."""
    pair = (RANDOM | {"eagle": WIRED["eagle"], "wired head": WIRED["own head"]})[kind]
    monkeypatch.setattr(Odds, "_usual", lambda _: 0.7)

    def live(config):
        rng, seen, drafted, accepted = random.Random(seed), [], 0, 0
        with opened(tiny, pair, config) as model:
            chat = Conversation(model, system=words(200), seed=seed, temperature=0.3, logprobs=0, **ENDLESS)
            for turn, action in enumerate(["ask", *rng.sample(["ask", "again", "edit", "load", "company"], 5)]):
                if action == "edit":
                    chat.messages[1]["content"] += " the dog"
                elif action == "load":
                    chat.save(tmp_path / "chat")
                    chat.close()
                    chat = Conversation.load(tmp_path / "chat", model, **chat.options)
                other = model.complete("a cat", **ENDLESS) if action == "company" else None
                options = {"max_tokens": rng.randrange(20, 70)}
                again = action in ("again", "edit")
                result = (chat.regenerate(**options) if again else chat.stream(words(9, turn), **options)).result()
                if other:
                    other.cancel()
                seen.append(
                    ([(e.token, e.logprob) for e in result.logprobs], result.cached_tokens, result.sfi.slow_steps)
                )
                drafted, accepted = drafted + result.sfi.drafted, accepted + result.sfi.accepted
        return seen, drafted, accepted

    seen, drafted, accepted = live(CONFIG)
    assert seen == live(replace(CONFIG, draft=0))[0]
    assert (drafted > 50, accepted > 30 or kind == "own head", caplog.text) == (True, True, "")


def test_a_model_that_guesses_badly_is_soon_left_alone(tiny, monkeypatch, no_copies):
    monkeypatch.setattr("sfi_gguf.engine.guessing.Guessing._each", lambda _: 0.2)
    calls, guess = [], speculative.guess
    monkeypatch.setattr(speculative, "guess", lambda *args: calls.append(1) or guess(*args))
    with open_model(tiny(), draft_model=tiny(seed=1)) as model:
        model.complete("the cat", max_tokens=1000, seed=1, **ENDLESS).result()
    assert 10 < len(calls) < 60


def test_a_small_model_reads_only_a_window_of_a_long_prompt(tiny, monkeypatch, no_copies):
    read, follow = [], speculative.follow
    monkeypatch.setattr(speculative, "follow", lambda *args: read.append(args[2]) or follow(*args))
    with opened(tiny, WIRED["model"]) as model:
        assert model.complete(CYCLE * 25, max_tokens=60, temperature=0).result().sfi.accepted > 40
    assert guessers.LOOK_BACK <= sum(read) < guessers.LOOK_BACK + 60


@pytest.mark.parametrize("pair", [("gemma3", "gemma3"), ("mtp", None)])
def test_a_seed_repeats_where_drafts_round_otherwise(tiny, pair):
    with open_model(tiny(pair[0]), draft_model=pair[1] and tiny(pair[1])) as model:
        first, second = (
            model.complete(words(500), max_tokens=80, seed=3, logprobs=0, **ENDLESS).result() for _ in "ab"
        )
    assert (first.logprobs, first.sfi.drafted) == (second.logprobs, second.sfi.drafted)
    assert first.sfi.drafted > 0


def test_a_reply_goes_on_if_its_draft_model_fails(tiny, monkeypatch, caplog, no_copies):
    monkeypatch.setattr(speculative, "guess", lambda *_: 0)
    with opened(tiny, WIRED["model"]) as model:
        results = [model.complete(CYCLE[:3], max_tokens=20, temperature=0).result() for _ in range(2)]
    assert [(result.reply_tokens, result.sfi.drafted) for result in results] == [(20, 0)] * 2
    assert caplog.text.count("made no drafts") == 1


def test_what_cannot_draft_is_refused_by_name(tiny, tmp_path):
    with pytest.raises(ModelError, match=r"other\.gguf has another vocabulary than llama-model\.gguf"):
        open_model(tiny(), draft_model=write_marker_model(tmp_path / "other.gguf"))
    with pytest.raises(ModelError, match="is a head for another model than qwen3-model"):
        open_model(tiny("qwen3"), draft_model=tiny("wired-eagle"))
    with pytest.raises(ModelError, match="is a draft head, not a model"):
        open_model(tiny("wired-eagle"))


def test_it_counts_in_the_memory_plan_unless_it_is_not_used(tiny, monkeypatch, caplog):
    free, capacity = [], memory.Capacity
    monkeypatch.setattr(memory.host, "ram", lambda: memory.Ram(16 << 30, 8 << 30))
    monkeypatch.setattr(memory, "Capacity", lambda *a, **k: free.append(a[3].available) or capacity(*a, **k))
    for sfi in (None, CONFIG):
        open_model(tiny(), draft_model=tiny(), sfi=sfi, parallel=2).close()
    assert free[0] - free[1] > tiny().stat().st_size + 2 * draft_model._BUFFERS
    assert caplog.text.count("the draft model is not used") == 1


def test_the_command_line(tiny, capsys):
    assert main(["chat", str(tiny("wired")), "-md", str(tiny("wired-eagle")), "-n", "9", "--no-cache", "-p", "a"]) == 0
    for family, kinds in (("llama", "a draft model"), ("mtp", "its own head"), ("mamba", "none")):
        assert main(["info", str(tiny(family))]) == 0
        assert kinds in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("drafts"))
