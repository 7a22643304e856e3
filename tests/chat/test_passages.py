"""Cutting files into passages, and finding them."""

import itertools

import pytest
from chat_tools import book
from hypothesis import given
from hypothesis import strategies as st

from sfi_gguf import Document
from sfi_gguf.chat.long.index import Index
from sfi_gguf.chat.long.passages import SIZE, cut, excerpts
from sfi_gguf.chat.long.search import ranked

PIECES = ["word " * 50, "x" * 700, "猫" * 150, ". ", "\n", "\n\n", "\n\ndef f():\n", "\n--- Page 7 ---\n"]


def texts(document):
    return [excerpts([document], [each])[0] for each in cut([document])]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_passages_are_bounded_lose_no_text_and_know_their_lines(text):
    found = texts(Document("a", text, first_line=3))
    assert "".join("".join(each.text for each in found).split()) == "".join(text.replace("--- Page 7 ---", "").split())
    for each in found:
        assert 0 < len(each.text) <= 2 * SIZE
        assert each.text.split("\n")[0] in text.split("\n")[each.first_line - 3]


def test_a_passage_ends_with_its_function_or_its_page():
    functions = [f"def f{n}():\n" + "    x = 1  # It is so. Truly.\n\n" * (9 + 4 * n) + "    pass" for n in range(6)]
    assert [each.text for each in texts(Document("a.py", "\n\n\n".join(functions)))] == functions
    pages = texts(Document("a.pdf", "--- Page 1 ---\nOne.\n\n--- Page 4 ---\nFour."))
    assert [(each.place, each.text) for each in pages] == [("a.pdf p. 1", "One."), ("a.pdf p. 4", "Four.")]


FOUND = {
    "The walruses were swimming.": "Does a walrus swim?",
    "Le café était fermé.": "CAFE",
    "def parseHTTPHeader(text):": "How is an http header handled?",
    "user = getUserName()": "getusername",
    "MAX_RETRY_COUNT = 3": "How many retries?",
    "灯台守は毎晩ランプを磨いた。": "ランプを磨くのは誰？",
    "图书馆的钥匙藏在花盆下面。": "钥匙在哪里？",
    "กุญแจอยู่ใต้กระถางต้นไม้": "กุญแจอยู่ที่ไหน",
    "Ключ лежит под лестницей.": "Где лестница?",
    "चाबी गमले के नीचे है।": "चाबी कहाँ?",
    "It was NEAR the gate.": 'gate" NEAR( * -x: ^ \0 \ud800',
}


def test_words_are_found_in_any_script_and_inside_identifiers():
    index = Index([Document("a", book(60, zip(itertools.count(5, 4), FOUND)))])
    for fact, question in FOUND.items():
        assert fact in index.text(index.search(question).most_common(1)[0][0]), question


def test_a_file_is_found_by_its_name():
    index = Index([Document(f"src/{name}.py", book(1)) for name in ("tax", "shipping_rates", "users")])
    assert list(index.search("Explain the rates")) == [1]


@pytest.fixture(scope="module")
def lockers():
    facts = {n: f"The locker of Name{n}z is red." for n in range(20, 80)} | {10: "The otter belongs to Name55z."}
    return Index([Document("a", book(100, facts))])


def test_the_exchange_before_a_question_says_who_is_meant(lockers):
    assert ranked(lockers, "And her locker?", "", ("Who swam?", "Name61z did."))[0] == 61


def test_a_name_in_the_best_passage_leads_to_a_second(lockers):
    assert {10, 55} <= set(ranked(lockers, "What colour is the locker of the otter's owner?", "", None)[:6])


def test_where_nothing_is_found_the_passages_are_spread_out(lockers):
    assert {number // 25 for number in ranked(lockers, "Summarise!", "", None)[:6]} == {0, 1, 2, 3}


def test_one_synonym_for_each_key_word_beats_many_for_one():
    facts = {3: "A craft, a boat and a barge.", 9: "The enormous vessel sank.", 15: "The vessel was gone."}
    index = Index([Document("a", book(30, facts))])
    assert ranked(index, "Which huge ship?", "huge: enormous vast\nship: vessel craft boat barge", None)[0] == 9
