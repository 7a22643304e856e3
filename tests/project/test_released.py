"""Programs and stored files of earlier releases work unchanged. Each release's `write.py` in `released/` wrote them.

`test_docs.py` runs the programs of `released/e2169e5/manual.md` that need no server.
"""

import argparse
import functools
import gzip
import inspect
import io
import json
import pickle
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from server_tools import serving

import sfi_gguf
from sfi_gguf import Conversation, Document, Llama, Model, SfiConfig
from sfi_gguf.cli.main import build_parser, main

RELEASED = Path(__file__).with_name("released")
FIRST, LAST = "fe8b5ce", "e2169e5"
EXPECTED = {release: json.loads((RELEASED / release / "expected.json").read_bytes()) for release in (FIRST, LAST)}
SURFACE = json.loads((RELEASED / LAST / "surface.json").read_bytes())
MANUAL = (RELEASED / LAST / "manual.md").read_text(encoding="utf-8")
GREEDY = ["-n", "4", "--temp", "0", "-t", "1"]


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """A copy of what the test's `release` stored, as the current folder and the cache."""
    folder = shutil.copytree(RELEASED / release, tmp_path / "released")
    shutil.copytree(RELEASED / "converted-v1", folder / "converted-v1")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SFI_GGUF_CACHE", str(folder))
    monkeypatch.setenv("SFI_GGUF_DATA", str(folder / "data"))
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    return folder


def test_every_name_still_takes_its_parameters_in_their_order():
    for path, parameters in SURFACE["names"].items():
        if path == "SfiConfig.scouted":  # in no manual, and gone with the quota that it worked out
            continue
        value = functools.reduce(getattr, path.split("."), sfi_gguf)
        if parameters:
            assert [name for name in inspect.signature(value).parameters if name in parameters] == parameters, path
    assert set(SURFACE["options"]) <= sfi_gguf.Options.__annotations__.keys()


def test_every_flag_is_still_there():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, flags in SURFACE["flags"].items():
        assert set(flags) <= commands.choices[command]._option_string_actions.keys()


def test_every_command_of_the_manual_is_still_taken():
    commands = [shlex.split(line, comments=True)[1:] for line in re.findall(r"^sfi-gguf .*", MANUAL, re.MULTILINE)]
    assert len(commands) == 30
    for command in commands:
        assert callable(build_parser().parse_args(command).run)


@pytest.mark.parametrize("release", [LAST])
def test_the_manuals_http_client_gets_its_answers(stored, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "*")
    code = re.search(r"^## docs/server.md\s+```python\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)[1]
    before, after = code.split("http://127.0.0.1:8080")
    with (
        Model("tiny/plain", n_threads=1) as model,
        serving(model, defaults={"temperature": 0, "max_tokens": 4}) as server,
    ):
        exec(before + server.url + after, {})
        answer = model.respond([{"role": "user", "content": "Hi"}], temperature=0, max_tokens=4).result().text
    assert capsys.readouterr().out == f"{answer}\n{answer}" != "\n"


@pytest.mark.parametrize("release", [FIRST])
@pytest.mark.parametrize("name", ["plain", "window"])
def test_a_conversation_goes_on_from_its_kv_with_its_converted_model(stored, name):
    with Model(f"tiny/{name}", n_threads=1) as model:
        chat = Conversation.load(f"{name}.json", model, max_tokens=4, temperature=0)
        assert chat.messages == json.loads((stored / f"{name}.json").read_bytes())["messages"]
        result = chat.ask("a dog")
    assert [result.text, result.cached_tokens] == EXPECTED[FIRST][name]


@pytest.mark.parametrize("release", [LAST])
@pytest.mark.parametrize(("name", "kv"), [("plain", "q8_0"), ("window", "f16"), ("hybrid", "f16")])
def test_one_with_a_file_tools_and_fast_steps_does_too(stored, name, kv):
    config = SfiConfig(recent=16, min_selected=24, max_selected=24, echo=12, scout=16)
    saved = json.loads((stored / f"{name}.json").read_bytes())
    with Model(f"tiny/{name}", n_threads=1, sfi=config, type_k=kv, type_v=kv) as model:
        chat = Conversation.load(f"{name}.json", model, max_tokens=4, temperature=0, tool_choice="none")
        chat.save("again.json", kv=False)
        (document,), words = chat.split(chat.messages[1])
        result = chat.ask("a dog")
    assert saved.items() <= json.loads((stored / "again.json").read_bytes()).items()
    assert (document.name, words) == ("a.txt", "the key")
    assert [result.text, result.cached_tokens] == EXPECTED[LAST][name]


@pytest.mark.parametrize(("release", "name"), [(FIRST, "window"), (LAST, "window"), (LAST, "hybrid")])
def test_the_checkpoints_of_a_kv_file_serve_a_rewind(stored, name):
    with Model(f"tiny/{name}", n_threads=1) as model:
        result = Conversation.load(f"{name}.json", model, max_tokens=1, tool_choice="none").regenerate().result()
    assert result.prompt_tokens - result.cached_tokens <= 8


@pytest.mark.parametrize(("release", "n_ctx", "thousands"), [(FIRST, "2048", 1), (LAST, "4096", 2)])
@pytest.mark.parametrize("is_new", [True, False])
def test_the_prompt_cache_hits_and_a_recent_chat_goes_on(stored, capfd, n_ctx, thousands, is_new):
    arguments = ["tiny/plain", "-c", n_ctx, "-f", "document.txt"] if is_new else ["--continue"]
    assert main(["chat", *arguments, "-p", "the red dog", *GREEDY]) == 0
    status = capfd.readouterr().err
    assert re.search(rf"context {thousands},\d\d\d", status)
    assert int(re.search(r"read ([\d,]+) in", status)[1].replace(",", "")) < 64


@pytest.mark.parametrize("release", [LAST])
def test_a_state_with_sparsely_read_rows_loads(stored):
    state = pickle.loads(gzip.decompress((stored / "state.pickle.gz").read_bytes()))
    llm = Llama("converted-v1/tiny/plain-Q8_0.gguf", n_ctx=2560, n_batch=512, n_threads=1, verbose=False)
    llm.load_state(state)
    assert (state.sfi_format_version, llm.save_state().sfi_first_sparse) == (2, 2048)
    prompt = [*(290 + i % 100 for i in range(2450)), 301]
    assert llm(prompt, max_tokens=4, temperature=0)["choices"][0]["text"] == EXPECTED[LAST]["state"]
    assert (llm.sfi_stats.dense_steps, llm.sfi_stats.slow_steps) == (1, 1)


class WithoutLlama(pickle.Unpickler):
    """The file also holds a pickled `Llama`, which is no stored format. Its settings are read as plain attributes."""

    def find_class(self, module, name):
        return SimpleNamespace if name == "Llama" else super().find_class(module, name)


@pytest.mark.parametrize("release", [FIRST])
def test_a_pickled_state_loads(stored):
    old = WithoutLlama(io.BytesIO((stored / "objects.pickle").read_bytes())).load()
    assert (old["document"], old["result"].reply_tokens) == (Document("a.txt", "the cat"), 4)
    assert old["stats"].dense_steps == 13
    config = SfiConfig(recent=16, max_selected=24, echo=12, scout=0)
    llm = Llama(old["llama"].model_path, sfi=config, n_ctx=256, n_batch=8, n_threads=1, verbose=False)
    llm.load_state(old["state"])
    assert llm([*range(290, 390), 301], max_tokens=4, temperature=0)["choices"][0]["text"] == EXPECTED[FIRST]["state"]
    assert (llm.sfi_stats.dense_steps, llm.sfi_stats.slow_steps) == (1, 1)


def fields(value, path=()):
    """The path to each value, and whether that is a number."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {field for key, item in items for field in fields(item, (*path, key))}
    return {(path, isinstance(value, int | float) or value is None)}


@pytest.mark.slow
@pytest.mark.parametrize("release", [LAST])
@pytest.mark.parametrize(
    "arguments",
    [
        ["bench", "tiny/plain", "--depth", "2200", "-n", "20", "--rounds", "1", "--batch", "8"],
        ["eval", "tiny/plain", "--depth", "2500", "--tasks", "prose", "--tokens", "20"],
    ],
)
def test_a_report_keeps_its_fields(stored, capfd, arguments):
    assert main([*arguments, "-t", "1", "--json"]) == 0
    report = fields(json.loads(capfd.readouterr().out))
    for release in (FIRST, LAST):
        assert fields(json.loads((RELEASED / release / f"{arguments[0]}.json").read_bytes())) - report == set()
