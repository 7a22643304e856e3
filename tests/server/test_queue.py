"""Many clients, slow clients and clients that leave; and the command from start to SIGTERM."""

import http.client
import importlib.util
import json
import random
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from server_tools import CHAT, TEXT, Spy, chunks_of, read, serve_command, serving, text_of, user
from wired_models import MARKERS, MIXED, NO_MARKER, write_marker_model

from sfi_gguf import Model
from sfi_gguf.cli.main import main

A, B = MARKERS[:2]
ENDLESS = {"messages": user(A)}
LONG_PROMPT = {"messages": user(A + "x" * 120_000)}  # minutes of reading
TOO_LONG = {"prompt": [70] * 140_000}
IMPATIENT = {"status_seconds": 0.05, "heartbeat_seconds": 0.05}

either_way = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_marker_model(tmp_path_factory.mktemp("server") / "marker.gguf")


@pytest.fixture
def model(path):
    with Model(path, n_threads=1, parallel=1) as model:
        yield Spy(model)


def occupy(server):
    """Gives the connection of a request that keeps the model."""
    connection = server.open(CHAT, {**LONG_PROMPT, "stream": True})
    assert connection.getresponse().status == 200
    return closing(connection)


@pytest.mark.slow
def test_a_full_queue_is_a_429_and_a_client_that_leaves_gives_up_its_place(model):
    with serving(model, queue=1) as server, occupy(server) as running:
        with closing(server.open(CHAT, ENDLESS)):
            server.wait_for_requests(2)
            refused = server.chat(B, stream=True)
            assert (refused.refusal, refused.headers["Retry-After"]) == ((429, "queue_full"), "5")
        server.wait_for_requests(1)
        with closing(server.open(CHAT, {"messages": user(B), "max_tokens": 2})) as waiting:
            server.wait_for_requests(2)
            running.close()
            assert read(waiting).text == B * 2
    results = [reply.result() for reply in model.replies]
    assert [(r.finish_reason, r.reply_tokens) for r in results] == [("cancelled", 0), ("cancelled", 0), ("length", 2)]


@either_way
@pytest.mark.parametrize("sent", [ENDLESS, LONG_PROMPT], ids=["writing", "reading"])
def test_a_client_that_disconnects_frees_the_model(model, sent, stream):
    with serving(model, heartbeat_seconds=0.2) as server:
        with closing(server.open(CHAT, {**sent, "stream": stream})) as connection:
            assert connection.getresponse().read(1)
        assert server.chat(B).text == B * 4
        assert model.replies[0].result().finish_reason == "cancelled"


@pytest.mark.slow
def test_a_client_that_stops_reading_frees_the_model_and_is_told(model):
    with serving(model, stall_seconds=0.2) as server, closing(server.open(CHAT, {**ENDLESS, "stream": True})) as idle:
        response = idle.getresponse()
        assert server.chat(B).text == B * 4
        *written, error = chunks_of(response.read())
    assert set(text_of(written)) == {A} and error["error"]["code"] == "client_stalled"


@either_way
def test_a_waiting_client_gets_heartbeats_and_then_its_answer(model, stream):
    sent = {"messages": user(B), "max_tokens": 2, "stream": stream}
    with serving(model, **IMPATIENT) as server, occupy(server) as running, closing(server.open(CHAT, sent)) as waiting:
        response = waiting.getresponse()
        early = b"".join(response.readline() for _ in range(8)) if stream else response.read(4)
        running.close()
        data = early + response.read()
    assert text_of(chunks_of(data) if stream else [json.loads(data)]) == B * 2
    assert early.count(b'"delta":{}') == 3 if stream else early == b"    "


@either_way
def test_an_error_found_after_a_wait_in_the_queue_has_its_status(model, stream):
    with serving(model, heartbeat_seconds=0.01) as server:
        with occupy(server):
            waiting = server.open(TEXT, {**TOO_LONG, "stream": stream})
            for _ in range(20):
                assert server.ask("/health").status == 200
        with closing(waiting):
            assert read(waiting).refusal == (400, "context_length_exceeded")


@either_way
def test_n_replies_run_together_and_their_prompt_is_read_once(path, stream):
    with Model(path, n_threads=1) as model, serving(spy := Spy(model)) as server:
        sent = {"messages": user(A + "x" * 500), "max_tokens": 3, "n": 6, "stream": stream}
        assert server.ask(CHAT, sent).text == A * 18
    results = [reply.result() for reply in spy.replies]
    assert [result.prompt_tokens - result.cached_tokens for result in results[1:]] == [1] * 5


@either_way
def test_a_reply_cut_short_after_its_200_cannot_pass_for_an_answer(model, stream):
    with serving(model, **IMPATIENT) as server, closing(server.open(CHAT, {**ENDLESS, "stream": stream})) as connection:
        response = connection.getresponse()
        server.stop()
        if stream:
            *written, error = chunks_of(response.read())
            assert not any(chunk["choices"][0]["finish_reason"] for chunk in written)
        else:
            with pytest.raises(http.client.IncompleteRead) as caught:
                response.read()
            error = json.loads(caught.value.partial)
    assert error["error"]["code"] == "shutting_down"


def test_the_marker_model_shows_a_foreign_row_and_a_lost_one(model):
    def first(text):
        return model.complete(text, temperature=0, max_tokens=1).result().text

    assert [first(A + "x" * 900), first(B + A + "x" * 900), first("x" * 900)] == [A, MIXED, NO_MARKER]


def mixed_request(server, number):
    """Prompts share prefixes of many lengths, so that contexts are rewound, copied and dropped. True if it finished."""
    rng, marker = random.Random(number), MARKERS[number % len(MARKERS)]
    text = rng.choice("abc") * rng.choice([0, 40, 200, 700]) + marker + "z" * rng.randrange(1, 100)
    stream, n_tokens, dropped = rng.random() < 0.5, rng.randrange(1, 24), number % 10 == 0
    # The ballast would show in the server's memory if requests were kept.
    chat = {"messages": user(text), "chat_template_kwargs": {"ballast": "b" * 300_000}}
    path, sent = (CHAT, chat) if rng.random() < 0.7 else (TEXT, {"prompt": text})
    sent |= {"stream": stream, "max_tokens": -1 if dropped else n_tokens, "dense": rng.random() < 0.2}
    if dropped:
        with closing(server.open(path, sent)) as connection:
            if stream:
                assert connection.getresponse().read(rng.randrange(1, 3000))
            else:
                connection.sock.settimeout(rng.uniform(0.001, 0.3))
                with pytest.raises(TimeoutError):
                    connection.getresponse()
    elif number % 10 == 1:
        constant = {"type": "json_schema", "json_schema": {"schema": {"const": marker}}}
        assert json.loads(server.ask(path, sent | {"response_format": constant, "max_tokens": 64}).text) == marker
    else:
        assert server.ask(path, sent).text == marker * n_tokens
    return not dropped


@pytest.mark.slow
def test_sixteen_clients_and_a_thousand_requests(path, tmp_path):
    with serve_command(path, tmp_path) as server, ThreadPoolExecutor(16) as clients:

        def run(numbers):
            """The least of several readings of memory, since the idle contexts vary by tens of MB."""
            finished, resident = 0, []
            for start in range(0, len(numbers), 100):
                finished += sum(clients.map(lambda number: mixed_request(server, number), numbers[start : start + 100]))
                server.wait_for_requests(0)
                time.sleep(0.3)  # freed memory is given back after the last reply
                resident.append(psutil.Process(server.process.pid).memory_info().rss)
            return finished, min(resident[-3:])

        _, warm = run(range(500))
        finished, after = run(range(500, 1000))
    print(f"resident memory: {warm / 1e6:.1f} MB warm, {after / 1e6:.1f} MB after")
    assert finished == 450
    assert after - warm < 20e6
    log = server.log.read_text(encoding="utf-8")
    assert log.count("499 client_disconnected") >= 100 and " 500 " not in log


@pytest.mark.skipif(sys.platform == "win32", reason="signals")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
@pytest.mark.slow
def test_a_signal_ends_the_command_cleanly_and_its_log_has_no_prompt(path, tmp_path, number, status):
    key, private = {"Authorization": "Bearer secret"}, "private words"
    with serve_command(path, tmp_path, "-n", "3", "-np", "1", SFI_GGUF_API_KEY="secret") as server:
        assert server.chat(A).refusal == (401, "invalid_api_key")
        assert server.ask(CHAT, {"messages": user(A + private)}, key).text == A * 3
        assert server.ask(CHAT, {"messages": [{"role": private, "content": private}]}, key).status == 400
        with closing(server.open(CHAT, {**LONG_PROMPT, "stream": True}, key)) as running:
            response = running.getresponse()
            with closing(server.open(CHAT, LONG_PROMPT, key)) as waiting:
                server.wait_for_requests(2)
                server.process.send_signal(number)
                assert read(waiting).refusal == (503, "shutting_down")
            assert chunks_of(response.read())[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(60) == status
    log = server.log.read_text(encoding="utf-8")
    assert re.search(r"\d\d:\d\d:\d\d /v1/chat/completions 200 in [\d.]+ s.*reply 3 tokens", log)
    assert "400 invalid_value: messages[0].role must be one of" in log
    assert [word for word in (private, A, "secret", "Traceback") if word in log] == []


def test_a_port_in_use_is_told_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "missing.gguf", "--port", str(taken.getsockname()[1])]) == 1
    assert "choose another --port" in capsys.readouterr().err


def test_without_the_extra_it_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["serve", "missing.gguf", "--port", "0"]) == 1
    assert "sfi-gguf[server]" in capsys.readouterr().err


def test_help_loads_no_web_framework():
    code = "import sys, sfi_gguf.cli.main as m; m.main(['serve', '--help']); sys.exit('fastapi' in sys.modules)"
    assert (
        "--api-key" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.slow
def test_the_benchmark_runs(path):
    script = Path(__file__).parents[2] / "benchmarks" / "server.py"
    command = [sys.executable, script, path, "-n", "8", "--rounds", "2", "-t", "1"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split()[0] for line in lines[-3:]] == ["1", "2", "median"] and lines[-1].endswith("%")
