"""The benchmark of drafts."""

import json
from dataclasses import replace

import pytest
import stock_drafts

from sfi_gguf.chat.reply import UNSTARTED
from sfi_gguf.cli import bench as bench_command
from sfi_gguf.cli.main import main
from sfi_gguf.measure.bench import replies, report, requests


def test_a_reply_that_loops_adds_nothing_to_a_speed():
    def pair(seconds, loops):
        plain, drafted = (replace(UNSTARTED, reply_tokens=11, reply_seconds=each) for each in (1.0, seconds))
        return replies.Pair([1, 2], list(range(10, 21)), plain, drafted, loops)

    pairs = [pair(0.5, False), pair(0.01, True)]
    row = replies.summarize(pairs)
    assert (row["ratio"], row["loops"], stock_drafts.speed(pairs, [{1: 0.25, 64: 2.0}])) == (2, 1, 4)
    assert replies.summarize(pairs[1:])["ratio"] is None


def test_stock_gets_the_setting_that_suits_the_reply():
    prompt = list(range(200))
    copy = [(prompt, prompt[50:115])]  # 64 tokens follow the first
    assert stock_drafts.least_seconds(copy, [{1: 1.0, 64: 100.0}]) == 64
    assert stock_drafts.least_seconds(copy, [{1: 1.0, 64: 100.0}, {1: 5.0, 64: 7.0}]) == 7


def test_stock_is_given_a_speed_beside_ours(tiny, capsys):
    stock_drafts.main([str(tiny()), "--depth", "300", "-n", "16", "--rounds", "1", "--tasks", "story", "-t", "1"])
    task, temperature, ours, stock = capsys.readouterr().out.splitlines()[-1].split()
    assert (task, temperature) == ("story", "0.8")
    assert min(float(ours), float(stock)) > 0


def test_tasks_need_a_real_model(capsys):
    assert tuple(requests.MAKERS) == bench_command.TASKS
    assert main(["bench", "--tasks", "story"]) != 0
    assert "need a real MODEL" in capsys.readouterr().err


@pytest.mark.slow
def test_a_real_model_writes_every_task(smol, capsys):
    options = ["--depth", "1500", "-n", "40", "--rounds", "1", "--tasks", ",".join(bench_command.TASKS), "--json"]
    assert main(["bench", str(smol), *options]) == 0
    found = json.loads(capsys.readouterr().out)
    rows = {row["task"]: row for row in found["depths"][0]["tasks"] if row["temperature"] == 0}
    assert tuple(rows) == bench_command.TASKS
    assert rows["json"]["copied"] > 0.3 > rows["story"]["copied"]
    assert all(row["accepted"] <= row["drafted"] for row in rows.values() if row["ratio"])
    assert "draft=0" in report.render_replies(found)
