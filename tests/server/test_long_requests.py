"""Files that do not fit, in each protocol that has files."""

import base64

import pytest
from chat_tools import book
from server_tools import CHAT, user
from wired_models import MARKERS

DATA = base64.b64encode(book(24, {15: f"The walrus is {MARKERS[3]}."}).encode()).decode()
FILE, WORDS = {"filename": "book.txt", "file_data": DATA}, {"type": "text", "text": "walrus?"}
DOCUMENT = {"type": "document", "title": "book.txt", "source": {"type": "base64", "data": DATA}}
BODIES = {
    CHAT: {"messages": user([{"type": "file", "file": FILE}, WORDS]), "max_tokens": 1},
    "/v1/messages": {"messages": user([DOCUMENT, WORDS]), "max_tokens": 1},
    "/v1/responses": {
        "input": user([{"type": "input_file", **FILE}, WORDS | {"type": "input_text"}]),
        "max_output_tokens": 1,
    },
}


@pytest.mark.parametrize("path", BODIES)
def test_a_file_is_refused_or_skimmed(marker, path):
    refused = marker.ask(path, BODIES[path])
    assert refused.status == 400 and "skim" in refused.json["error"]["message"]
    answer = marker.ask(path, BODIES[path] | {"overflow": "skim", "skim_tokens": 1100}).json
    assert answer["coverage"] == {"way": "skim", "used": 2, "total": 22}
    assert MARKERS[3] in str(answer)
    assert marker.ask(path, BODIES[path] | {"overflow": "all"}).status == 400


def test_a_file_in_a_message_of_its_own_is_skimmed(marker):
    messages = [*user([{"type": "file", "file": FILE}]), *user("walrus?")]
    assert marker.ask(CHAT, {"messages": messages, "max_tokens": 1, "overflow": "skim"}).json["coverage"]["total"] == 22


@pytest.mark.slow
def test_a_stream_tells_that_it_was_read_in_parts(marker):
    chunks = marker.ask(CHAT, BODIES[CHAT] | {"overflow": "parts", "stream": True}).chunks
    assert [chunk["coverage"] for chunk in chunks if "coverage" in chunk] == [{"way": "parts", "used": 3, "total": 3}]
