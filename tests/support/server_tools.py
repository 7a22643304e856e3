"""Real servers on a loopback port that the system picks, and a plain client for them."""

import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

from sfi_gguf.server import Models, Offer, Server, Settings, listen

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "clock")]
CALLS = [("weather", {"city": "Oslo"}), ("clock", {"city": "Lima"})]
TIMEOUT = 60  # only so that a hang fails


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def chunks_of(data):
    *events, done, end = data.decode("ascii").split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def events_of(data):
    """Those of a stream whose events have names."""
    *frames, end = data.decode("ascii").split("\n\n")
    events = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert (end, [frame.partition("\n")[0] for frame in frames]) == ("", [f"event: {e['type']}" for e in events])
    return events


def text_of(chunks):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return "".join(c["text"] if "text" in c else c.get("delta", c.get("message")).get("content", "") for c in choices)


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def chunks(self):
        assert self.status == 200, self.data
        return chunks_of(self.data) if self.headers.get_content_type() == "text/event-stream" else [self.json]

    @property
    def text(self):
        return text_of(self.chunks)

    @property
    def refusal(self):
        """(status, code), of an error in OpenAI's shape."""
        assert self.headers.get_content_type() == "application/json"
        assert {"message", "type", "param", "code"} <= self.json["error"].keys()
        return self.status, self.json["error"]["code"]


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def open(self, path, body=None, headers=(), method=None):
        """Sends a request, and gives its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, dict(headers))
        return connection

    def ask(self, *args, **kwargs):
        with closing(self.open(*args, **kwargs)) as connection:
            return read(connection)

    def chat(self, text, **fields):
        return self.ask(CHAT, {"messages": user(text), "max_tokens": 4, **fields})

    def wait_for_requests(self, count):
        wait_until(lambda: self.ask("/health").json["requests"] == count)


def read(connection):
    response = connection.getresponse()
    return Answer(response.status, response.headers, response.read())


class Spy:
    """A model that remembers its calls, and their replies."""

    def __init__(self, model):
        self._model, self.options, self.replies = model, [], []

    def __getattr__(self, name):
        return getattr(self._model, name)

    def respond(self, messages, *, on_progress, **options):
        self.options.append({name: value for name, value in options.items() if value is not None})
        self.replies.append(self._model.respond(messages, on_progress=on_progress, **options))
        return self.replies[-1]


@contextmanager
def serving(model, embedder=None, listed=list, **settings):
    """In a thread of this process. Replies are greedy unless a request says otherwise."""
    settings = Settings(port=0, **{"defaults": {"temperature": 0}, **settings})
    own = [each and Offer.of(each) for each in (model, embedder)]
    with listen(settings) as listener, closing(Models(settings, *own, listed)) as models:
        for offer in filter(None, own):
            models.load(offer)
        server, client = Server(models, listener), Client(listener.getsockname()[1])
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        client.stop = server.stop
        try:
            assert client.ask("/health").status == 200
            yield client
        finally:
            server.stop()
            thread.join(TIMEOUT)
            assert not thread.is_alive()


@contextmanager
def serve_command(model_path, folder, *flags, **environment):
    """`sfi-gguf serve` in a process of its own. The client also has `process` and `log`, the path of its output."""
    log = folder / "serve.log"
    command = [sys.executable, "-m", "sfi_gguf", "serve", *filter(None, [model_path]), "--port", "0", "-t", "1"]
    command += ["--temp", "0", *flags]
    environment = {**os.environ, "SFI_GGUF_CACHE": str(folder), "SFI_GGUF_API_KEY": "", **environment}
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(rb"http://127\.0\.0\.1:(\d+)/v1", log.read_bytes())

        try:
            client = Client(int(wait_until(address)[1]))
            client.process, client.log = process, log
            yield client
        finally:
            process.kill()
