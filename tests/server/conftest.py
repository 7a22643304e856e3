import json

import pytest
from server_tools import CALLS, serving
from wired_models import write_marker_model, write_script_model

from sfi_gguf import Model

# The marker model as an embedding model, and with <unk>, <|im_start|> and a byte to fill in the middle with.
EXTRAS = {"llama.pooling_type": 1} | {
    f"tokenizer.ggml.fim_{n}_token_id": t for n, t in [("pre", 0), ("suf", 3), ("mid", 6)]
}


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="module")
def marker_model(tmp_path_factory):
    path = write_marker_model(tmp_path_factory.mktemp("server") / "marker.gguf", EXTRAS)
    with Model(path, n_ctx=8192, n_threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def marker(marker_model):
    with serving(marker_model, marker_model) as server:
        yield server


@pytest.fixture(scope="module")
def agent(tmp_path_factory, upstream):
    """It reasons, says a word, and makes CALLS, in Qwen3's format."""
    template = (upstream / "vendor/llama.cpp/models/templates/Qwen-Qwen3-0.6B.jinja").read_text(encoding="utf-8")
    calls = [f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': args})}\n</tool_call>" for name, args in CALLS]
    pieces = ["<think>\n", "Two ", "cities.", "\n</think>\n\n", "Looking.", *calls]
    path = write_script_model(tmp_path_factory.mktemp("server") / "agent.gguf", pieces, template)
    with Model(path, n_ctx=8192, n_threads=1) as model, serving(model) as server:
        yield server
