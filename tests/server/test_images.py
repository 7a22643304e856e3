"""An image reaches the model through each API, and only from the request itself."""

import base64

import pytest
from chat_tools import open_model
from server_tools import CHAT, serving
from tiny_projectors import count_encodings, image_part, png, seeing_model, url_of

QUESTION, LIMIT = "the cat", {"options": {"num_predict": 8}, "stream": False}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with (
        open_model(seeing_model(tmp_path_factory.mktemp("server") / "m", "qwen2vl")) as model,
        serving(model) as client,
    ):
        yield client


def plain(data):
    return base64.b64encode(data).decode()


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": plain(data)}}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def requests(data):
    text, item = {"type": "text", "text": QUESTION}, {"type": "input_image", "image_url": url_of(data)}
    return {
        CHAT: {"messages": user(image_part(data), text), "max_tokens": 8},
        "/v1/responses": {"input": user(item, text), "max_output_tokens": 8},
        "/v1/messages": {"messages": user(block(data), text), "max_tokens": 8},
        "/api/chat": {"messages": [{"role": "user", "content": QUESTION, "images": [plain(data)]}], **LIMIT},
        "/api/generate": {"prompt": QUESTION, "images": [plain(data)], **LIMIT},
    }


def test_each_api_gives_the_same_answer_from_one_encoding(server, monkeypatch):
    encoded = count_encodings(monkeypatch)
    chat, response, message, ollama, generated = (server.ask(*each).json for each in requests(png(1)).items())
    texts = {response["output"][0]["content"][0]["text"], message["content"][0]["text"], ollama["message"]["content"]}
    assert texts == {chat["choices"][0]["message"]["content"]} == {generated["response"]}
    assert encoded == [192]
    assert server.ask(CHAT, requests(png(2))[CHAT]).text not in texts


def test_a_tools_result_may_be_an_image(server, monkeypatch):
    encoded, asked = count_encodings(monkeypatch), {"role": "user", "content": "look"}
    call = {"id": "a", "type": "function", "function": {"name": "shoot", "arguments": {}}}
    called = [asked, {"role": "assistant", "content": "", "tool_calls": [call]}]
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "shoot"}]}
    items = [asked, {"type": "function_call", "call_id": "a", "name": "shoot", "arguments": "{}"}]
    output = {
        "type": "function_call_output",
        "call_id": "a",
        "output": [{"type": "input_image", "image_url": url_of(png(4))}],
    }
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(png(5))]}
    bodies = {
        CHAT: {"messages": [*called, {"role": "tool", "content": [image_part(png(3))]}], "max_tokens": 1},
        "/v1/responses": {"input": [*items, output], "max_output_tokens": 1},
        "/v1/messages": {"messages": [asked, used, *user(result)], "max_tokens": 1},
        "/api/chat": {"messages": [*called, {"role": "tool", "images": [plain(png(6))]}], **LIMIT},
    }
    assert [server.ask(*each).status for each in bodies.items()] == [200] * 4
    assert encoded == [192] * 4


@pytest.mark.parametrize("path", requests(b""))
def test_a_damaged_image_is_refused(server, path):
    answer = server.ask(path, requests(png()[:200])[path])
    assert answer.status == 400 and b"image 1 is a damaged picture" in answer.data


def test_no_url_is_fetched_and_an_old_one_does_not_end_the_chat(server, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    for url in (f"{server.url}/health", (tmp_path / "a.png").as_uri()):
        messages = user({"type": "image_url", "image_url": {"url": url}})
        assert "fetches no URL" in server.ask(CHAT, {"messages": messages}).json["error"]["message"]
        messages += [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
        assert server.ask(CHAT, {"messages": messages, "max_tokens": 1}).json["usage"]["prompt_tokens"] < 150


def test_clients_are_told_that_it_sees(server):
    assert "vision" in server.ask("/api/show", {"model": "tiny"}).json["capabilities"]
    assert server.ask("/props").json["modalities"]["vision"]
