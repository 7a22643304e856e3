"""Where a reply looked."""

from dataclasses import replace

import numpy as np
import pytest
from chat_tools import open_model, words
from engine_tools import SCOUTING
from sample_files import make_pdf

from sfi_gguf import Conversation, Document, Source, read_files
from sfi_gguf.chat.attachments import attach
from sfi_gguf.chat.sources import SourceFinder, pasted
from sfi_gguf.policy import Costs
from sfi_gguf.runtime.native import PEAK


class Bytes:
    def piece(self, token):
        return bytes([token])


def sources(documents, *looks, prompt=None):
    """Each look is a text in the prompt, whose last byte gets that share of a head's attention."""
    prompt = f"<user>{prompt or attach(documents, 'Which key?')}</user>".encode()
    finder = SourceFinder(list(prompt), Bytes(), documents)
    for text, share in looks:
        row = prompt.index(text.encode()) + len(text.encode()) - 1
        finder.add(np.array([(row, share), (-1, 0)], PEAK), 0)
    return finder.sources()


def test_a_passage_is_whole_sentences_with_their_lines():
    note = Document("a.txt", "Été à Łódź. 大きい猫。\nIt rained. The key is\nunder the pot. We left.\n", first_line=3)
    (source,) = sources([Document("b", "Other text."), note], ("under", 0.9))
    assert source == Source("a.txt", None, (4, 5), "The key is\nunder the pot.")
    assert str(source) == "a.txt:4-5"


def test_a_passage_stays_on_its_page_and_in_its_file():
    pdf = Document("a.pdf", "--- Page 1 ---\nno end here\n\n--- Page 7 ---\nthe key\n\n--- Page 8 ---\nnor here")
    (source,) = sources([pdf, Document("b", "more")], ("the key", 0.9))
    assert (source.text, str(source)) == ("the key", "a.pdf p. 7")


def test_code_is_cut_at_lines_and_one_long_line_at_words():
    code = Document("a.py", "\n".join(f"x{n} = {n}" for n in range(200)))
    assert sources([code], ("x77 =", 0.9))[0] == Source("a.py", None, (78, 78), "x77 = 77")
    assert "needle" in sources([Document("a", "hay " * 900 + "needle " + "hay " * 900)], ("needle", 0.9))[0].text


def test_at_most_three_the_best_first_and_none_that_is_faint_or_no_document():
    text = Document("a", "".join(f"This is the sentence with number {n} in it. " for n in range(9)))

    def found(*shares):
        looks = [("Which", 1.0), ("End of a", 1.0), *((f"number {n}", share) for n, share in enumerate(shares))]
        return [int(source.text.split()[-3]) for source in sources([text], *looks)]

    assert found(0.5, 0.9, 0.6, 0.7) == [1, 3, 2]
    assert found(0.1, 0.9) == [1]
    assert found() == []


def test_a_document_that_was_trimmed_or_dropped():
    (source,) = sources([Document("gone", "x y"), Document("a", "\n\n one two")], ("two", 1), prompt="one two")
    assert source == Source("a", None, (3, 3), "one two")


def test_long_messages_stand_for_documents():
    long = "word " * 300
    turns = [("system", "Hi"), ("user", f"{long}\nWhy?"), ("assistant", long), ("tool", long)]
    found = pasted([{"role": role, "content": content} for role, content in turns])
    assert found == [Document("messages[1]", long), Document("messages[3]", long)]


@pytest.mark.parametrize("n_words", [30, 1500])  # dense steps; and slow and fast ones, in a context that grows
def test_drafts_leave_the_same_trail(tiny, monkeypatch, n_words):
    monkeypatch.setattr(Costs, "_fit", lambda _: [1.0] + [0.5 - n / 1000 for n in range(15)])
    finders, add = [], SourceFinder.add
    monkeypatch.setattr(SourceFinder, "add", lambda self, *step: (finders[-1].append(step), add(self, *step)))
    results = []
    for draft in (0, 15):
        finders.append([])
        with open_model(tiny(), sfi=replace(SCOUTING, draft=draft)) as model:
            chat = Conversation(model, temperature=0, max_tokens=60)
            results.append(chat.ask("the cat", files=Document("a", words(n_words))))
    plain, drafted = results
    assert drafted.sfi.drafted > drafted.sfi.accepted > 0
    assert plain.text == drafted.text
    assert plain.sources == drafted.sources != ()
    alone, together = (np.array([peaks["share"] for peaks, _ in finder]) for finder in finders)
    assert len(alone) == 59
    np.testing.assert_allclose(alone, together, rtol=0.05)


def test_without_the_op_there_are_none(tiny):
    with open_model(tiny(), sfi=None) as model:
        assert Conversation(model, max_tokens=5).ask("the cat", files=Document("a", words(30))).sources == ()


def test_a_real_model_looks_at_the_fact_also_after_a_save_and_through_respond(smol, tmp_path):
    pages = ["It rained all day, and the river rose.\n" * 5, "The cat is called Marzipan.", "The shop shuts at six."]
    (tmp_path / "diary.pdf").write_bytes(make_pdf(*pages))
    documents = [Document("menu.txt", "Soup costs four coins."), *read_files(tmp_path / "diary.pdf")]
    with open_model(smol) as model:
        chat = Conversation(model, temperature=0, max_tokens=16)
        first = chat.ask("What is the cat called?", files=documents).sources[0]
        assert (first.file, first.page, first.text) == (str(tmp_path / "diary.pdf"), 2, pages[1])
        chat.save(tmp_path / "chat")
        assert Conversation.load(tmp_path / "chat", model, **chat.options).regenerate().result().sources[0] == first
        assert model.respond(chat.messages[:1], documents=documents, **chat.options).result().sources[0] == first
