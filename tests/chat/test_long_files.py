"""Files that are skimmed or read in parts. The model has a token for each byte, and says "walrus" to everything."""

import json
import re

import pytest
from chat_tools import book, n_read, open_model
from tiny_models import CHAT_TEMPLATE
from wired_models import write_script_model

from sfi_gguf import ContextError, Conversation, Coverage, Document, Source
from sfi_gguf.chat.attachments import attach
from sfi_gguf.chat.long.parts import sifted
from sfi_gguf.chat.responder import Responder
from sfi_gguf.chat.sources import Excerpt, Note, SourceFinder
from sfi_gguf.engine.prompt_cache import PromptCache

FACTS = {30: "The walrus is Wally.", 60: "The violin is old.", 80: "The ferry is late."}
BOOK = Document("book.txt", book(100, FACTS))
SHORTER = Document("short.txt", book(16))
SKIM = {"overflow": "skim", "skim_tokens": 1500, "temperature": 0}
PARTS = {"overflow": "parts", "temperature": 0}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_script_model(tmp_path_factory.mktemp("long") / "m.gguf", ["walrus"], CHAT_TEMPLATE)


@pytest.fixture
def model(path):
    with open_model(path, n_ctx=4608) as model:
        yield model


@pytest.fixture
def prompts(monkeypatch):
    """Of every reply, also those that the user does not see."""
    seen, chat_task = [], Responder.chat_task

    def spy(*arguments):
        seen.append((task := chat_task(*arguments)).prompt.text)
        return task

    monkeypatch.setattr(Responder, "chat_task", spy)
    return seen


def paragraphs(prompt):
    return [int(n) for n in re.findall(r"Paragraph p(\d+)x", prompt)]


def test_the_default_refuses_and_offers_both_ways_with_their_times(model):
    with pytest.raises(ContextError, match=r'--skim \(overflow="skim"\).* about \d+ s, and --whole.* about \d'):
        Conversation(model).ask("Why?", files=[BOOK])
    with pytest.raises(ContextError) as refusal:
        Conversation(model).ask(BOOK.text, files=[Document("a", "Short.")])
    assert "--skim" not in str(refusal.value)


def test_a_skim_has_the_opening_and_what_the_question_and_the_models_query_find(model, prompts):
    chat = Conversation(model, system="Be brief.", **SKIM)
    result = chat.ask("And the violin?", files=[BOOK])
    assert paragraphs(prompts[-1]) == [0, 30, 60]
    assert "--- book.txt:181-182 ---\nParagraph p60x" in prompts[-1]
    assert "Be brief." in prompts[-1] and "And the violin?<|im_end|>" in prompts[-1]
    assert (result.coverage, str(result.coverage)) == (Coverage("skim", 3, 98), "from 3 of 98 passages")
    assert chat.split(chat.messages[1]) == ([BOOK], "And the violin?")


def test_files_that_fit_are_read_whole_unless_a_skim_is_asked_for(model):
    fits = Document("a", book(7))
    assert Conversation(model, **SKIM).ask("Why?", files=[fits]).coverage is None
    assert Conversation(model, **PARTS).ask("Why?", files=[fits]).coverage is None
    assert Conversation(model, **SKIM).ask("Why?", files=[fits], skim=True).coverage.total == 5


def test_a_follow_up_reads_only_what_it_lacks_also_after_saving_and_until_the_context_is_full(model, prompts, tmp_path):
    chat = Conversation(model, **SKIM)
    first = chat.ask("violin", files=[BOOK])
    assert n_read(chat.regenerate().result()) == 1
    chat.save(tmp_path / "chat.json")
    chat.close()

    chat = Conversation.load(tmp_path / "chat.json", model, skim_tokens=1500, temperature=0)
    assert chat.split(chat.messages[0])[0] == [BOOK]
    second = chat.ask("ferry ferry")
    assert second.cached_tokens >= first.prompt_tokens
    assert 80 in paragraphs(prompts[-1]) and paragraphs(prompts[-1]).count(0) == 1
    assert second.coverage.used == len(paragraphs(prompts[-1])) > 3

    for n in range(5, 10):
        last = chat.ask(f"p{n}x p{n}1x")
        assert n in paragraphs(prompts[-1])
    assert 60 not in paragraphs(prompts[-1]) and "violin" in prompts[-1]
    assert (last.coverage.used, last.dropped_messages) == (len(paragraphs(prompts[-1])), 0)


def test_a_client_that_sends_its_history_again_is_not_read_again(model):
    messages = [{"role": "user", "content": attach([BOOK], "violin")}]
    first = model.respond(messages, documents=[BOOK], **SKIM).result()
    messages += [first.message, {"role": "user", "content": "ferry"}]
    assert model.respond(messages, documents=[BOOK], **SKIM).result().cached_tokens >= first.prompt_tokens


def test_many_files_are_listed_and_a_short_one_stays_whole(model, prompts):
    chat = Conversation(model, **SKIM)
    chat.ask("violin", files=[BOOK, SHORTER])
    chat.ask("Compare.", files=[Document("memo", "A memo of mine.")])
    assert "The files: book.txt, short.txt" in prompts[-1] and "A memo of mine." in prompts[-1]


def test_a_file_that_comes_with_a_later_question_is_seen_whatever_the_search_finds(model, prompts):
    chat = Conversation(model, **SKIM)
    chat.ask("violin", files=[BOOK])
    chat.ask("ferry", files=[Document("essay", book(7).replace("Paragraph", "Essay"))])
    assert "Essay p0x" in prompts[-1]


def test_turns_that_are_sent_at_once_keep_their_order(model):
    chat = Conversation(model, temperature=0)
    replies = [chat.stream("one", files=[BOOK], **SKIM), chat.stream("two", overflow="drop")]
    assert [reply.result().finish_reason for reply in replies] == ["stop", "stop"]
    assert [chat.split(message)[1] for message in chat.messages[::2]] == ["one", "two"]


def test_sources_point_into_the_original_file():
    class Bytes:
        def piece(self, token):
            return bytes([token])

    def source(document):
        prompt = f"<user>{document.text}</user>".encode()
        finder = SourceFinder(list(prompt), Bytes(), [document])
        finder._scores[prompt.index(b"key")] = 1
        return next(iter(finder.sources()), None)

    found = source(Excerpt("a.pdf", "It rained.\nThe key is here.", first_line=500, page=12))
    assert found == Source("a.pdf", 12, (501, 501), "The key is here.")
    other = Source("a.pdf", 3, (9, 9), "The ferry is late.")
    assert source(Note("a.pdf p. 1 to a.pdf p. 20", "The key was here.", origins=(other, found))) == found
    assert source(Note("a.pdf p. 1 to a.pdf p. 20", "The key was here.", origins=(other,))) is None


def test_parts_cover_every_paragraph_once_and_the_reply_has_a_note_on_each(model, prompts):
    progress = []
    chat = Conversation(model, system="Be brief.", **PARTS)
    result = chat.ask("Who?", files=[SHORTER], on_progress=lambda *counts: progress.append(counts))
    *parts, last = prompts
    assert [n for part in parts for n in paragraphs(part)] == list(range(16))
    assert all("Request: Who?" in part for part in parts)
    assert result.coverage == Coverage("parts", 4, 4) and last.count("walrus") == len(parts) == 4
    assert "Be brief." in last and "--- short.txt:1-11 ---\nwalrus" in last
    reading = [done for done, total in progress if total > len(SHORTER.text)]
    assert reading == sorted(reading) and (reading[0], reading[-1]) == (0, progress[0][1])

    chat.regenerate().result()
    assert len(prompts) == 6


def test_notes_that_do_not_fit_are_merged_in_rounds(tmp_path, prompts):
    path = write_script_model(tmp_path / "m.gguf", ["walrus " * 20], CHAT_TEMPLATE)
    with open_model(path, n_ctx=2048) as model:
        result = (chat := Conversation(model, **PARTS)).ask("Who?", files=[SHORTER])
        n_prompts = len(prompts)
        chat.regenerate().result()
        assert len(prompts) == n_prompts + 1  # the merges are kept too
    merges = [prompt for prompt in prompts if "Merge these notes" in prompt]
    n_used = [prompt.count("---\nwalrus") for prompt in (*merges, prompts[-1])]
    assert sum(n_used) == result.coverage.total + len(merges)  # each note goes into one merge, or into the reply
    assert n_used[-1] < len(merges) < result.coverage.total


@pytest.mark.parametrize("written", ["None", "None\nIt is about rain.", "None. There is no key.", "None of them fits."])
def test_where_the_model_looked_stands_in_for_a_note_that_finds_nothing(written):
    note = Note("a", written, origins=(Source("a", None, (1, 2), "The key\nis here."),))
    assert sifted(note).text == (written if "fits" in written else "The key is here.")


def interrupt(path, monkeypatch, **settings):
    """Cancels a reading as its third part begins."""
    with open_model(path, n_ctx=4608, **settings) as model, monkeypatch.context() as patch:
        submit, started = Responder.submit, []

        def cancel_the_third(*arguments):
            started.append(channel := submit(*arguments))
            if len(started) == 3:
                channel.cancel()
            return channel

        patch.setattr(Responder, "submit", cancel_the_third)
        chat = Conversation(model, **PARTS)
        assert chat.ask("Who?", files=[SHORTER]).finish_reason == "cancelled"
        assert chat.messages == []


@pytest.mark.parametrize(("damage", "n_parts"), [({}, 2), ({"format_version": 2}, 4), ({"notes": [1]}, 4)])
def test_a_reading_goes_on_in_another_process(path, monkeypatch, prompts, tmp_path, damage, n_parts):
    interrupt(path, monkeypatch, cache_dir=tmp_path)
    (notes,) = tmp_path.glob("*.sfi-*")  # and no part's KV
    notes.write_text(json.dumps(json.loads(notes.read_text()) | damage))
    prompts.clear()
    with open_model(path, n_ctx=4608, cache_dir=tmp_path) as model:
        Conversation(model, **PARTS).ask("Who?", files=[SHORTER])
    assert (len(prompts) - 1, prompts[-1].count("walrus")) == (n_parts, 4)


def test_notes_are_not_written_to_a_cache_that_is_only_read_and_go_when_it_is_cleared(path, monkeypatch, tmp_path):
    interrupt(path, monkeypatch, cache_dir=tmp_path, cache_bytes=0)
    assert list(tmp_path.iterdir()) == []
    interrupt(path, monkeypatch, cache_dir=tmp_path)
    PromptCache(tmp_path).clear()
    assert list(tmp_path.iterdir()) == []
