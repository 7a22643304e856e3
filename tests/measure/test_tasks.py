"""The documents and cases of an evaluation, checked with a stand-in tokenizer."""

import ast
import json
import random
import re
import sys
import uuid
from collections import Counter
from itertools import combinations

import pytest

from sfi_gguf.errors import InputError
from sfi_gguf.measure import corpus
from sfi_gguf.measure.eval.lookups import MAX_UUIDS
from sfi_gguf.measure.eval.tasks import MIN_DEPTH, code_document, prose_document
from sfi_gguf.measure.eval.wording import NEEDLES, NOUNS, PAIRS, PARAPHRASES

LOOKUPS = ("needle", "multi-key", "multi-value", "similar", "json", "paraphrase", "later-turn")
FUNCTION_WORDS = {"the", "is", "has"}
DEPTH = 7000

# Splits as byte-level BPE does before merging, with a token for each digit and each Chinese character.
tokens = re.compile(r" ?[A-Za-z]+| ?[^\s\w]+|\w|\s+(?!\S)|\s").findall


def count(text):
    return len(tokens(text))


def content_words(text):
    return set(re.findall(r"[a-z]+", text.lower())) - FUNCTION_WORDS


def of_task(document, task):
    cases = [case for case in document.cases if case.task == task]
    assert cases
    return cases


def make_prose(source, *, depth=DEPTH, seed=0, cases_per_task=25):
    return prose_document(source, count=count, depth=depth, seed=seed, cases_per_task=cases_per_task)


def find_once(document, pattern):
    """The only match of `pattern`, which must be out of the reach of sink and recent."""
    (match,) = re.finditer(pattern, document.text)
    assert count(document.text[: match.start()]) >= 50
    assert count(document.text[match.end() :]) >= 600
    return match


@pytest.fixture(scope="module")
def source():
    return corpus.prose()


@pytest.fixture(scope="module", params=[(DEPTH, 0), (DEPTH, 1), (2000, 2)], ids=str)
def document(request, source):
    depth, seed = request.param
    return make_prose(source, depth=depth, seed=seed)


@pytest.fixture(scope="module", params=[0, 1])
def code(request):
    return code_document(count=count, depth=DEPTH, seed=request.param, cases_per_task=25)


def test_unwrap_joins_lines_and_keeps_paragraphs():
    assert corpus.unwrap("\ufeffOne\r\n  two.  Three\r\n \r\n\r\nFour\n") == "One two. Three\n\nFour"
    assert corpus.unwrap("春眠不\n觉晓") == "春眠不觉晓"


def test_installed_prose_is_long_distinct_and_plain(source):
    paragraphs = source.split("\n\n")
    assert count(source) > 100_000
    assert len(set(paragraphs)) == len(paragraphs)
    assert not re.search(r"::=|>>>|\+----|[^\n]\n[^\n]", source)


def test_a_python_without_docs_or_source_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(corpus.sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setitem(sys.modules, "pydoc_data.topics", None)
    with pytest.raises(InputError, match="--text"):
        corpus.prose.__wrapped__()
    with pytest.raises(InputError, match="--depth"):
        code_document(count=count, depth=DEPTH, seed=0, cases_per_task=1)


@pytest.mark.parametrize("depth", [MIN_DEPTH, 3000, DEPTH])
def test_text_fills_the_depth_and_runs_on_into_its_continuation(source, depth):
    prose = make_prose(source, depth=depth, seed=depth)
    code = code_document(count=count, depth=depth, seed=depth, cases_per_task=25)
    code_source = corpus.code(count=count, tokens=2 * depth + 1000, seed=depth)
    for document, origin in [(prose, source), (code, code_source)]:
        assert depth - 40 <= count(document.text) <= depth
        assert count(document.continuation) >= 1000
        assert "".join(tokens(document.text)[-600:]) + document.continuation in origin
    assert (prose.continuation_task, code.continuation_task) == ("prose", "code")
    assert {case.task for case in prose.cases} == {"quote", *LOOKUPS}


@pytest.mark.parametrize("cases_per_task", [1, 25])
def test_a_long_document_has_the_cases_asked_for(source, cases_per_task):
    found = Counter(case.task for case in make_prose(source, cases_per_task=cases_per_task).cases)
    assert 0 < found.pop("quote") <= cases_per_task
    fewer = {"json": min(cases_per_task, MAX_UUIDS), "similar": min(cases_per_task, 12)}
    assert found == dict.fromkeys(LOOKUPS, cases_per_task) | fewer


def test_much_of_the_text_stays_prose(document, source):
    sentences = re.split(r"(?<=\.) |\n", document.text)
    real = sum(count(sentence) for sentence in sentences if len(sentence) > 5 and sentence in source)
    assert real >= 0.45 * count(document.text)


def test_answers_start_at_a_token_boundary(document, code):
    for case in document.cases + code.cases:
        assert tokens(case.lead + case.answer) == tokens(case.lead) + tokens(case.answer)


def test_quotes_are_undisturbed_source_with_a_unique_start(document, source):
    for case in of_task(document, "quote"):
        find_once(document, re.escape(case.lead))
        find_once(document, re.escape(case.lead + case.answer))
        assert case.lead + case.answer in source
        assert case.lead in case.question
        assert 40 <= count(case.answer) <= 56


@pytest.mark.parametrize("task", ["needle", "multi-key", "later-turn"])
def test_a_lead_has_one_ending_in_the_document(document, task):
    for case in of_task(document, task):
        assert find_once(document, re.escape(case.lead) + r"( \d+)")[1] == case.answer


def test_multi_value_asks_for_each_value_of_its_key(document):
    for case in of_task(document, "multi-value"):
        key = case.lead.split()[1]
        ((joint, second_answer),) = case.more
        first, second = (find_once(document, rf"The {key} {lead.split()[-1]}( \d+)") for lead in (case.lead, joint))
        assert (case.answer, second_answer) == (first[1], second[1])
        assert first.end() + 20 < second.start()
        assert key in case.question
        assert not re.search(r"\d", case.lead + joint)


@pytest.mark.parametrize(("depth", "n_cases"), [(MIN_DEPTH, 1), (DEPTH, 5)])
def test_the_answers_that_need_the_whole_document_follow_from_it(source, depth, n_cases):
    document = prose_document(source, count=count, depth=depth, seed=0, cases_per_task=5, gathering=True)
    assert [len(of_task(document, task)) for task in ("commonest", "chain")] == [n_cases] * 2
    for case in of_task(document, "commonest"):
        votes = Counter(re.findall(rf"best {case.lead.split()[1]} goes to( \w+)", document.text))
        (winner, most), (_, next_most) = votes.most_common(2)
        assert (winner, most > next_most) == (case.answer, True)
    for case in of_task(document, "chain"):
        owner = case.lead.split()[3]
        for _ in range(2):
            owner = find_once(document, rf"{owner} uses the same PIN as (\w+)")[1]
        assert find_once(document, rf"The PIN of {owner} is( \d+)")[1] == case.answer


def test_json_cases_match_their_records(document):
    cases = of_task(document, "json")
    for case in cases:
        key = case.lead.split('"')[1]
        assert json.loads(find_once(document, rf'\{{"{key}[^}}]+\}}')[0]) == {key: case.answer}
        assert uuid.UUID(key).version == 4
        assert key in case.question
    assert len({case.answer for case in cases}) == len(cases)


def test_a_paraphrase_shares_no_content_word_with_its_fact(document):
    written_as = {asked: written for written, asked in PARAPHRASES}
    for case in of_task(document, "paraphrase"):
        find_once(document, case.answer + r"\b")
        fact = find_once(document, rf"The ([\w ]+) is called (?={case.answer}\.)")
        assert fact[1] == written_as[case.lead.removeprefix("The name of the ").removesuffix(' is "')]
        assert not content_words(fact[0]) & content_words(f"{case.question} {case.lead}")


def test_no_paraphrase_uses_the_words_of_any_fact():
    written, asked = (content_words(" ".join(column)) for column in zip(*PARAPHRASES, strict=True))
    assert not written & asked


def test_no_two_needles_are_worded_alike():
    for (one, _, _), (other, _, _) in combinations(NEEDLES, 2):
        assert not content_words(one) & content_words(other)


def test_no_pair_shares_a_word_with_another_fact():
    others = content_words(" ".join([*map(" ".join, NEEDLES + PARAPHRASES), *NOUNS]))
    words = [word for pair in PAIRS for word in content_words(" ".join(pair))]
    assert len(set(words) - others) == len(words)


def test_a_later_turn_follows_a_true_exchange_about_a_distant_fact(document):
    cases = of_task(document, "later-turn")
    places = sorted(document.text.index(case.lead + case.answer) for case in cases)
    for case in cases:
        question, reply = case.earlier
        assert question != case.question
        earlier, asked = find_once(document, re.escape(reply)).start(), document.text.index(case.lead + case.answer)
        assert abs(places.index(earlier) - places.index(asked)) >= max(len(cases) // 4, 1)


def test_a_rename_changes_one_parameter_of_a_function_in_the_document(code):
    assert len(code.cases) == 25
    for case in code.cases:
        name, old, new = re.findall(r"`(\w+)`", case.question)
        renamed = case.lead.removeprefix("```python\n") + case.answer
        find_once(code, rf"def {name}\(")
        find_once(code, re.escape(re.sub(rf"\b{new}\b", old, renamed)) + r"\n\n+\S")
        assert new in {node.arg for node in ast.walk(ast.parse(renamed)) if isinstance(node, ast.arg)}
        assert not re.search(rf"\b{old}\b", renamed)
        assert count(case.answer) <= 80


def test_the_seed_decides_the_document(source):
    for make in (
        lambda seed: make_prose(source, depth=2000, seed=seed),
        lambda seed: code_document(count=count, depth=2000, seed=seed, cases_per_task=3),
    ):
        assert make(5) == make(5)
        assert make(5).continuation != make(6).continuation
        assert make(5).cases != make(6).cases


@pytest.mark.parametrize(("letters", "gap"), [("abcdefgh", " "), ("春眠不觉晓处闻啼鸟", "。")])
def test_text_without_english_sentences_still_works(letters, gap):
    rng = random.Random(0)
    text = gap.join("".join(rng.choices(letters, k=6)) for _ in range(5000))
    document = make_prose(text, depth=3000)
    assert 2960 <= count(document.text) <= 3000
    for case in of_task(document, "quote") + of_task(document, "needle"):
        find_once(document, re.escape(case.lead + case.answer))


def test_unusable_input_is_refused(source):
    for text in ("", "Too short. " * 100):
        with pytest.raises(InputError, match="longer --text"):
            make_prose(text)
    with pytest.raises(InputError, match="no break"):
        make_prose("1" * 20_000)
    with pytest.raises(InputError, match="depth of 500"):
        make_prose(source, depth=500)
    with pytest.raises(InputError, match="not 0"):
        make_prose(source, cases_per_task=0)
