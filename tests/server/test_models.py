"""Several models behind one server: their names, their memory, and how long they stay."""

import gc
import math
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import ollama
import openai
import psutil
import pytest
from model_files import write_model
from server_tools import CHAT, read, serve_command, serving, user, wait_until
from tiny_models import CHAT_TEMPLATE, write_encoder
from wired_models import MARKERS, write_marker_model, write_script_model

from sfi_gguf import Model
from sfi_gguf.cli.main import main
from sfi_gguf.durations import seconds_of
from sfi_gguf.runtime import host
from sfi_gguf.server import Offer

MB = 1 << 20
NAMES = ("me/a", "me/b", "me/c")
ENDLESS = {"model": "me/endless", "messages": user(MARKERS[0]), "stream": True}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = {name: write_script_model(folder / f"{name[-1]}.gguf", [f"I am {name}"], CHAT_TEMPLATE) for name in NAMES}
    paths["me/endless"] = write_marker_model(folder / "endless.gguf")
    paths["me/vectors"] = write_encoder(folder / "vectors.gguf", 512, pooling=1)
    (folder / "broken.gguf").write_bytes(paths["me/a"].read_bytes()[:-500])
    paths["me/unheard"] = write_model(folder / "unheard.gguf", arch="unheard-of")
    return paths | {"me/broken": folder / "broken.gguf"}


@pytest.fixture
def listed(files, tmp_path):
    def offer(name, path):
        return Offer(name, path, lambda: Model(path, n_ctx=8192, n_threads=1, cache_dir=tmp_path))

    return [offer(*each) for each in files.items()].copy


@pytest.fixture
def room_for(monkeypatch):
    """A tiny model counts as 130 MB, and a context as a few."""
    return lambda n: monkeypatch.setattr(host, "ram", lambda: host.Ram(1 << 40, (n * 140 + 60) * MB * 8 // 7))


def loaded(server):
    return sorted(each.model for each in ollama.Client(server.url).ps().models)


def test_a_request_names_a_model_and_lists_load_none(listed):
    with serving(None, listed=listed) as server:
        theirs, gpt = ollama.Client(server.url), openai.OpenAI(base_url=server.url + "/v1", api_key="-")
        sound = [*NAMES, "me/endless", "me/vectors", "me/unheard"]
        assert [each.model for each in theirs.list().models] == [each.id for each in gpt.models.list()] == sound
        assert theirs.show("me/vectors").capabilities == ["embedding"]
        assert (gpt.models.retrieve("me/b").id, loaded(server)) == ("me/b", [])
        assert theirs.chat("ME/A:latest", user("Hi")).message.content == "I am me/a"
        answer = gpt.chat.completions.create(model="me/b", messages=user("Hi"))
        assert (answer.model, answer.choices[0].message.content) == ("me/b", "I am me/b")
        assert loaded(server) == ["me/a", "me/b"]
        assert server.ask("/props").json["model_alias"] == "me/b"  # the last one used


def test_an_unknown_name_is_a_404_that_lists_some_and_never_a_path(listed, files):
    with serving(None, listed=listed) as server:
        for name in ("me/bb", str(files["me/a"]), "../a.gguf", None):
            answer = server.chat("Hi", model=name)
            assert answer.refusal == (404, "model_not_found")
            assert "me/b" in answer.json["error"]["message"]
        assert (server.ask("/api/show", {"model": "x"}).status, loaded(server)) == (404, [])


def test_with_a_model_of_its_own_an_unknown_name_goes_to_that(listed, files):
    with Model(files["me/a"], n_threads=1) as model, serving(model, listed=listed) as server:
        assert [server.chat("Hi", model=name).json["model"] for name in ("gpt-5", "me/a", "me/b")] == ["a", "a", "me/b"]
        assert loaded(server) == ["a", "me/b"]


def test_a_tag_may_be_left_out_where_that_leaves_one_model(files):
    def offer(name, path):
        return Offer(name, path, lambda: Model(path, n_threads=1))

    offers = [*map(offer, ("x:1b", "x:latest", "y:Q8_0", "z:1b", "z:3b"), files.values())]
    with serving(None, listed=offers.copy) as server:
        assert [server.chat("Hi", model=name).json.get("model") for name in "xyz"] == ["x:latest", "y:Q8_0", None]


def test_an_embedding_model_is_served_by_its_name(listed, files):
    with serving(None, listed=listed) as server, Model(files["me/vectors"], n_threads=1) as model:
        answer = ollama.Client(server.url).embed("me/vectors", ["the cat", "a dog"])
        np.testing.assert_allclose(answer.embeddings, model.embed(["the cat", "a dog"]), atol=1e-5)
        assert "embedding model" in server.chat("Hi", model="me/vectors").json["error"]["message"]
        assert server.ask("/v1/embeddings", {"model": "me/a", "input": "a"}).refusal == (400, "no_embedding_model")


def test_the_longest_idle_goes_first_and_comes_back_with_its_long_prompt(listed, room_for):
    room_for(2)
    with serving(None, listed=listed) as server:
        first = server.chat("x" * 3000, model="me/a").json["usage"]
        for name in ("me/b", "me/c"):
            assert server.chat("Hi", model=name).text == f"I am {name}"
        assert loaded(server) == ["me/b", "me/c"]
        again = server.chat("x" * 3000, model="me/a").json["usage"]
        assert again["prompt_tokens_details"]["cached_tokens"] == first["prompt_tokens"] - 1
        assert loaded(server) == ["me/a", "me/c"]


def test_a_long_prompt_takes_the_memory_of_an_idle_model(listed, room_for, monkeypatch):
    room_for(2)
    monkeypatch.setattr(
        "sfi_gguf.engine.memory.Capacity.ram_for", lambda _, shapes: sum(s.size for s in shapes) * 14_000
    )
    monkeypatch.setattr("sfi_gguf.engine.memory.Capacity.fits", lambda *_: True)
    with serving(None, listed=listed) as server:
        assert [server.chat("Hi", model=name).status for name in ("me/a", "me/b")] == [200, 200]
        assert loaded(server) == ["me/a", "me/b"]
        assert (server.chat("x" * 7000, model="me/b").status, loaded(server)) == (200, ["me/b"])


def test_a_running_reply_is_never_cut_and_one_that_waits_for_its_memory_then_runs(listed, room_for):
    room_for(1)
    with serving(None, listed=listed) as server, closing(server.open(CHAT, ENDLESS)) as running:
        response = running.getresponse()
        assert response.read(500)
        with closing(server.open(CHAT, {"model": "me/b", "messages": user("Hi")})):
            assert response.read(20_000)  # that one leaves
        with closing(server.open(CHAT, {"model": "me/a", "messages": user("Hi")})) as waiting:
            assert ollama.Client(server.url).generate("me/endless", keep_alive=0).done_reason == "unload"
            assert b"error" not in response.read(50_000) and loaded(server) == ["me/endless"]
            response.close(), running.close()
            assert (read(waiting).text, loaded(server)) == ("I am me/a", ["me/a"])


def test_a_model_that_fails_to_load_harms_no_other(listed, room_for):
    room_for(1)
    with serving(None, listed=listed) as server:
        assert server.chat("Hi", model="me/a").status == 200
        failed = server.chat("Hi", model="me/broken")
        assert (failed.refusal, "half-finished" in failed.json["error"]["message"]) == ((500, "model_error"), True)
        assert (server.chat("Hi", model="me/unheard").status, loaded(server)) == (500, ["me/a"])


def test_a_model_on_the_command_line_that_cannot_load_is_one_line(files, capfd):
    assert main(["serve", str(files["me/a"]), "--port", "0", "--no-cache", "--lora", str(files["me/b"])]) == 1
    assert "is not a LoRA adapter" in capfd.readouterr().err


def test_keep_alive(listed, files):
    with Model(files["me/a"], n_threads=1) as model, serving(model, listed=listed) as server:
        client = ollama.Client(server.url)
        assert client.generate("me/b").done_reason == "load"
        soon, never = (each.expires_at.year for each in client.ps().models)
        assert soon < 2900 < never
        assert client.generate("me/b", keep_alive=-1).done and server.chat("Hi", model="me/b").status == 200
        assert all(each.expires_at.year > 2900 for each in client.ps().models)
        assert client.generate("me/b", keep_alive=0).done_reason == "unload" and loaded(server) == ["a"]
        assert client.chat("me/c", user("Hi"), keep_alive="50ms").message.content == "I am me/c"
        wait_until(lambda: loaded(server) == ["a"])
        assert server.ask("/api/chat", {"messages": user("Hi"), "keep_alive": "soon"}).status == 400
    with serving(None, listed=listed, keep_alive=0.05) as server:
        assert server.chat("Hi", model="me/a").status == 200
        wait_until(lambda: loaded(server) == [])


def test_unloaded_models_do_not_pile_up(files):
    def load():
        made.add(model := Model(files["me/a"], n_threads=1))
        return model

    def are_gone():
        gc.collect()
        return len(made) <= 1  # the last request is kept until the next

    made = weakref.WeakSet()
    with serving(None, listed=[Offer("me/a", files["me/a"], load)].copy) as server:
        for _ in range(3):
            ollama.Client(server.url).chat("me/a", user("Hi"), keep_alive=0)
            wait_until(lambda: not loaded(server))
        wait_until(are_gone)


def test_times_as_ollama_writes_them():
    given = ("300", "5m", "1h30m", "1.5s", "0", "0s", "-1", "-1m", "-0")
    assert [*map(seconds_of, given)] == [300, 300, 5400, 1.5, 0, 0, math.inf, math.inf, 0]
    for wrong in ("", "m", "5 minutes", "nan", "--1", "1d"):
        with pytest.raises(ValueError):
            seconds_of(wrong)


@pytest.mark.slow
def test_two_hundred_requests_alternate_among_three_models_with_room_for_two(listed, room_for):
    def run(numbers):
        for number, answer in zip(numbers, clients.map(ask, numbers), strict=True):
            assert answer.text == f"I am {NAMES[number % 3]}"
        assert len(loaded(server)) == 2
        return psutil.Process().memory_info().rss, psutil.Process().num_threads()

    def ask(number):
        return server.chat("Hi", model=NAMES[number % 3], stream=number % 2 == 0)

    room_for(2)
    with serving(None, listed=listed) as server, ThreadPoolExecutor(3) as clients:
        warm, after = run(range(60)), run(range(60, 200))
    assert after[0] - warm[0] < 40 * MB and after[1] <= warm[1] + 6


@pytest.mark.slow
def test_the_command_needs_no_model_and_serves_presets_and_what_list_has(files, tmp_path):
    (tmp_path / "converted-v1/me").mkdir(parents=True)
    shutil.copy(files["me/a"], tmp_path / "converted-v1/me/a-Q8_0.gguf")
    settings = f"""
        [presets.marked]
        model = '{files["me/endless"]}'
        system = "{MARKERS[7]}"
        predict = 3
        [presets.far]
        model = "me/not-here"
    """
    (tmp_path / "settings.toml").write_text(settings, encoding="utf-8")
    folders = {name: str(tmp_path) for name in ("HF_HUB_CACHE", "OLLAMA_MODELS", "HOME")}
    with serve_command(None, tmp_path, SFI_GGUF_SETTINGS=str(tmp_path / "settings.toml"), **folders) as server:
        assert [each["id"] for each in server.ask("/v1/models").json["data"]] == ["marked", "me/a"]
        assert server.ask(CHAT, {"model": "marked", "messages": user("Hi")}).text == MARKERS[7] * 3
        assert server.chat("Hi", model="me/a").text == "I am me/a"
        for name in ("far", "me/not-here", str(files["me/b"])):
            assert server.chat("Hi", model=name).refusal == (404, "model_not_found")
