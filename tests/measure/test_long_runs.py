"""`eval`'s tasks for long replies and long chats."""

import json
import re
from dataclasses import replace

import pytest
from engine_tools import SCOUTING
from tiny_models import CHAT_TEMPLATE
from wired_models import write_script_model

from sfi_gguf.cli.main import main
from sfi_gguf.measure.eval import agent_script, policies, problems, thinking

NEARSIGHTED = replace(SCOUTING, scout=0, echo=0, min_selected=1, max_selected=1)


def evaluate(capfd, model, *flags):
    assert main(["eval", str(model), "--policies", "default", "-t", "1", "--json", *map(str, flags)]) == 0
    results = json.loads(capfd.readouterr().out)["results"]
    return {each["measure"]: each["policies"] for each in results}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SFI_GGUF_CACHE", str(tmp_path))


def solve(problem):
    """From its words alone."""
    opening, listed, _ = problem.text.split("\n\n")
    steps = [line.partition(". ")[2] for line in listed.splitlines()]
    if problem.kind == "program":
        values = {name: int(value) for name, value in re.findall(r"(\w) = (\d+)", opening)}
        exec("\n".join(steps), {}, values)
        return sum(values.values())
    if problem.kind == "ledger":
        coins = {name: int(n) for name, n in re.findall(r"(\w+) has (\d+)", opening)}
        for step in steps:
            giver, taker = re.findall("|".join(coins), step)
            amount = coins[giver] // 2 if step.startswith("Half") else int(step.split()[-2])
            coins[giver], coins[taker] = coins[giver] - amount, coins[taker] + amount
            assert coins[giver] >= 0
        return max(coins.values())
    if problem.kind == "shuffle":
        digits = [None, *json.loads(re.search(r"\[.*\]", opening)[0])]
        for step in steps:
            a, b = map(int, re.findall(r"\d+", step)[:2])
            if step.startswith("Swap"):
                digits[a], digits[b] = digits[b], digits[a]
            else:
                digits[b] = (digits[b] + a) % 10
        return int("".join(map(str, digits[1:])))
    gone, heading = [0, 0, 0, 0], 0  # clockwise from north
    for step in steps:
        heading = (heading + {"right,": 1, "round,": 2, "left,": 3}[step.split()[1]]) % 4
        gone[heading] += int(step.split()[-2])
    return abs(gone[0] - gone[2]) + abs(gone[1] - gone[3])


@pytest.mark.parametrize("index", range(8))
def test_a_problems_answer_follows_from_its_words(index):
    problem = problems.make(index, n_tokens=4000, seed=3)
    assert solve(problem) == problem.answer
    assert problem == problems.make(index, n_tokens=4000, seed=3) != problems.make(index, n_tokens=4000, seed=4)


def test_an_agents_later_calls_need_what_only_a_much_earlier_result_has():
    chat = agent_script.chat(count=lambda text: len(text) // 3, depth=24_000, seed=1)
    assert 20_000 < sum(len(str(each.get("content") or "")) // 3 for each in chat) < 24_000
    turns, distances = [chat[at : at + 4] for at in range(0, len(chat), 4)], []
    for index, (request, call, _, _) in list(enumerate(turns))[3:]:
        *_, value = json.loads(call["tool_calls"][0]["function"]["arguments"]).values()
        assert value not in request["content"]
        distances.append(index - min(at for at, turn in enumerate(turns) if value in turn[2]["content"]))
    assert len(turns) >= 30 and min(distances) > 0 and min(distances[-8:]) > 12


@pytest.mark.slow
def test_reasoning_scores_steps_by_position_and_writes_dense_traces_once(capfd, tiny, monkeypatch):
    flags = ("--tasks", "reasoning", "--depth", 1700, "--reply", 2125, "--documents", 2)
    monkeypatch.setattr(thinking.Weights, "is_end", lambda *_: False)
    monkeypatch.setitem(policies.CONFIGS, "default", NEARSIGHTED)
    first = evaluate(capfd, tiny(n_ctx_train=8192), *flags)
    assert first["mean KL at 1,000"]["default"]["value"] > 0.05 < first["mean KL, last 1,000"]["default"]["value"]
    assert first["mean KL, last 1,000"]["default"]["n"] == 2000
    assert (first["right: all"]["default"]["n"], first["tokens: whole"]["dense"]["value"]) == (2, 2125)
    assert first["ended: whole"]["dense"]["value"] == 0

    monkeypatch.setitem(policies.CONFIGS, "default", replace(SCOUTING, recent=8000))  # which is dense
    again = evaluate(capfd, tiny(n_ctx_train=8192), *flags)
    assert ("dense" in first["seconds: whole"], "dense" in again["seconds: whole"]) == (True, False)
    assert again["mean KL, last 1,000"]["default"]["value"] < 1e-4
    assert "tokens against dense: whole" not in again  # a trace that was cut tells nothing of lengths


def test_a_trace_ends_with_its_reasoning_and_its_answer_is_checked(capfd, tmp_path, monkeypatch):
    template = CHAT_TEMPLATE.replace("{{ m['content']", "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}"
                                     "</think>{% endif %}{{ m['content']")  # fmt: skip
    model = write_script_model(tmp_path / "m.gguf", ["1,23", "4 ", "<think>", "so", "</think>", "unread"], template)
    for answer, share in ((1234, 1), (123, 0)):
        monkeypatch.setattr(problems, "make", lambda *_, answer=answer, **__: problems.Problem("", "Go.", answer))
        found = evaluate(capfd, model, "--tasks", "reasoning", "--depth", 100, "--cases", 2, "--no-cache")
        assert found["tokens against dense: whole"]["default"]["value"] == 1
        assert (found["right: all"]["default"]["n"], found["ended: fork"]["default"]["value"]) == (3, 1)
        assert found["right: all"]["default"]["high"] - found["right: all"]["default"]["low"] > 0.7  # one problem
        assert (found["tokens: whole"]["default"]["value"], found["right: all"]["default"]["value"]) == (5, share)


@pytest.mark.slow
def test_a_policy_that_cannot_look_back_writes_other_arguments(capfd, smol, monkeypatch):
    monkeypatch.setattr(agent_script, "N_TURNS", 6)
    monkeypatch.setitem(policies.CONFIGS, "default", NEARSIGHTED)
    found = evaluate(capfd, smol, "--tasks", "agent", "--depth", 1200)
    assert found["exact match"]["dense"]["n"] == 7
    assert found["exact match"]["dense"]["value"] > found["exact match"]["default"]["value"]
    assert found["same argument"]["default"]["value"] < 0.6


def test_long_tasks_run_by_themselves_and_within_the_models_length(capfd, tiny):
    assert main(["eval", str(tiny()), "--tasks", "reasoning,prose"]) == 1
    assert "run by themselves" in capfd.readouterr().err
    assert main(["eval", str(tiny()), "--tasks", "given-reply", "--depth", "5000"]) == 1
    assert "trained on 4,096 tokens; use --depth 4000" in capfd.readouterr().err
