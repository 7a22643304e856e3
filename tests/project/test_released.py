"""Programs and stored files of release fe8b5ce work unchanged. `released/write.py` wrote them with that release."""

import argparse
import functools
import importlib
import inspect
import io
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest

from sfi_gguf import Conversation, Document, Llama, Model, SfiConfig
from sfi_gguf.cli.main import build_parser, main

RELEASED = Path(__file__).with_name("released")
EXPECTED, SURFACE = (json.loads((RELEASED / f"{name}.json").read_bytes()) for name in ("expected", "surface"))
GREEDY = ["-n", "4", "--temp", "0", "-t", "1"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SFI_GGUF_CACHE", str(folder))
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    return folder


def test_every_name_still_takes_its_parameters_in_their_order():
    for name, parameters in SURFACE["names"].items():
        module, path = name.split(":")
        value = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        if parameters:
            assert [name for name in inspect.signature(value).parameters if name in parameters] == parameters, name


def test_every_flag_is_still_there():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, flags in SURFACE["flags"].items():
        assert set(flags) <= commands.choices[command]._option_string_actions.keys()


@pytest.mark.parametrize("name", ["plain", "window"])
def test_a_conversation_goes_on_from_its_kv_with_its_converted_model(stored, name):
    with Model(f"tiny/{name}", n_threads=1) as model:
        chat = Conversation.load(f"{name}.json", model, max_tokens=4, temperature=0)
        assert chat.messages == json.loads((stored / f"{name}.json").read_bytes())["messages"]
        result = chat.ask("a dog")
    assert [result.text, result.cached_tokens] == EXPECTED[name]


def test_the_checkpoints_of_a_kv_file_serve_a_rewind(stored):
    with Model("tiny/window", n_threads=1) as model:
        result = Conversation.load("window.json", model, max_tokens=1).regenerate().result()
    assert result.prompt_tokens - result.cached_tokens <= 8


@pytest.mark.parametrize("arguments", [["tiny/plain", "-c", "2048", "-f", "document.txt"], ["--continue"]])
def test_the_prompt_cache_hits_and_a_recent_chat_goes_on(stored, capfd, arguments):
    assert main(["chat", *arguments, "-p", "the red dog", *GREEDY]) == 0
    status = capfd.readouterr().err
    assert re.search(r"context 1,\d\d\d", status)
    assert int(re.search(r"read ([\d,]+) in", status)[1].replace(",", "")) < 64


def test_a_pickled_state_loads(stored):
    old = pickle.loads((stored / "objects.pickle").read_bytes())
    assert (old["document"], old["result"].reply_tokens) == (Document("a.txt", "the cat"), 4)
    assert old["stats"].dense_steps == 13
    config = SfiConfig(recent=16, max_selected=24, echo=12, scout=0)
    llm = Llama(old["llama"].model_path, sfi=config, n_ctx=256, n_batch=8, n_threads=1, verbose=False)
    llm.load_state(old["state"])
    assert llm([*range(290, 390), 301], max_tokens=4, temperature=0)["choices"][0]["text"] == EXPECTED["state"]
    assert (llm.sfi_stats.dense_steps, llm.sfi_stats.slow_steps) == (1, 1)


def fields(value, path=()):
    """The path to each value, and whether that is a number."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {field for key, item in items for field in fields(item, (*path, key))}
    return {(path, isinstance(value, int | float) or value is None)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["bench", "tiny/plain", "--depth", "2200", "-n", "20", "--rounds", "1", "--batch", "8"],
        ["eval", "tiny/plain", "--depth", "2500", "--tasks", "prose", "--tokens", "20"],
    ],
)
def test_a_report_keeps_its_fields(stored, capfd, arguments):
    assert main([*arguments, "-t", "1", "--json"]) == 0
    released = fields(json.loads((stored / f"{arguments[0]}.json").read_bytes()))
    assert released - fields(json.loads(capfd.readouterr().out)) == set()
