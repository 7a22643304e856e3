"""How well long files are answered without reading them whole: by a skim, and in parts."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sfi_gguf.chat.attachments import attach
from sfi_gguf.chat.conversation import Conversation
from sfi_gguf.chat.document import Document, read_files
from sfi_gguf.chat.events import Message
from sfi_gguf.chat.long import search
from sfi_gguf.chat.long.aside import GREEDY
from sfi_gguf.chat.long.index import Index
from sfi_gguf.chat.long.parts import key_of
from sfi_gguf.chat.long.shelf import Shelf
from sfi_gguf.chat.long.skim import choose, shown
from sfi_gguf.chat.model import Model, responder_of
from sfi_gguf.chat.pace import SKIM_TOKENS
from sfi_gguf.chat.task import Picked
from sfi_gguf.errors import InputError
from sfi_gguf.measure import corpus
from sfi_gguf.measure.eval.book_cases import LISTING, Book, Question, holds, labelled, planted
from sfi_gguf.measure.eval.run import FORMAT_VERSION, Evaluation
from sfi_gguf.measure.eval.scorecard import Scorecard

_WIDE = 5700  # tokens of passages, for a prompt of under 6,000

_Observed = Iterator[tuple[str, str, list[bool], float]]  # a measure, a column, its values, and the share done


def run(
    path: Path, text: str | None, questions: str | None, evaluation: Evaluation, progress: Callable[[str, float], None]
) -> dict[str, Any]:
    """As `run.run`. `text` is a file to plant facts in, or a folder. `questions` is a JSON file."""
    card, columns, complete = Scorecard(), dict[str, None](), False
    with Model(
        path, n_threads=evaluation.threads, n_gpu_layers=evaluation.gpu_layers, cache_dir=evaluation.cache
    ) as model:
        if text and os.path.isdir(text):  # noqa: PTH112
            book = Book(read_files(text), [], [])
        else:
            book = planted(
                corpus.prose_from(text), count=model.count_tokens, depth=evaluation.depth, seed=evaluation.seed
            )
        book = book._replace(questions=book.questions + (labelled(questions, book.documents) if questions else []))
        if not book.questions:
            raise InputError("no facts are planted in a folder; give --questions whose evidence is in it")
        depth = sum(model.count_tokens(each.text) for each in book.documents)
        book = book._replace(questions=_in_turns(book.questions, evaluation.cases))
        try:
            for index, task in enumerate(evaluation.tasks):
                for measure, column, values, share in _TASKS[task](model, book):
                    card.add(task, measure, column, values)
                    columns[column] = None
                    progress(task, (index + share) / len(evaluation.tasks))
            complete = True
        except KeyboardInterrupt:
            if not columns:
                raise
    return {
        "format_version": FORMAT_VERSION,
        "model": path.name,
        "depth": depth,
        "seed": evaluation.seed,
        "complete": complete,
        "policies": list(columns),
        "results": [result for result in card.results() if result["policies"]],
    }


def _found(model: Model, book: Book) -> _Observed:
    """Whether a skim's prompt has all the evidence. Only the query is written."""
    index = Index(book.documents)

    def count(texts: Sequence[str]) -> list[int]:
        return [*map(model.count_tokens, texts)]

    for start in range(0, len(book.questions), model.parallel):
        questions = book.questions[start : start + model.parallel]
        shelves = [Shelf(_messages(book.documents, each), book.documents) for each in questions]
        options = GREEDY | search.QUERY_OPTIONS
        replies = [model.respond(search.query_prompt(each.request, each.exchange), **options) for each in shelves]
        for question, shelf, query in zip(questions, shelves, [each.result().text for each in replies], strict=True):
            columns = [("skim", query, SKIM_TOKENS), (f"{_WIDE} tokens", query, _WIDE), ("no query", "", SKIM_TOKENS)]
            for column, words, n_tokens in columns:
                picked = {shelf.turns[-1].key: Picked(choose(shelf, index, words, n_tokens, count), n_tokens)}
                texts = [each.text for each in shown(shelf, index, picked).documents]
                share = (start + len(questions)) / len(book.questions)
                yield f"found: {question.kind}", column, [holds(texts, question.evidence)], share


def _answered(model: Model, book: Book) -> _Observed:
    """Each question in a chat of its own."""
    for half, (column, skim) in enumerate((("whole", False), ("skim", True))):
        for index, question in enumerate(book.questions):
            messages = _messages(book.documents, question)
            reply = model.respond(
                messages, documents=book.documents, **GREEDY | {"skim": skim, "max_tokens": 60}
            ).result()
            is_right = question.answer.casefold() in reply.text.casefold()
            for measure in ("right: all", f"right: {question.kind}"):
                yield measure, column, [is_right], (half + (index + 1) / len(book.questions)) / 2


def _listed(model: Model, book: Book) -> _Observed:
    """The planted passwords in the notes on the parts, and in the reply from those."""
    if not book.passwords:
        raise InputError("book-parts needs a --text that is a file")
    with Conversation(model, **GREEDY | {"overflow": "parts"}) as chat:
        reply = chat.ask(LISTING, files=book.documents, max_tokens=1000)
        if not reply.coverage:
            raise InputError(f"book-parts needs a --depth beyond the model's context, which is {model.n_ctx:,}")
        key = key_of(responder_of(model), Shelf(chat.messages, book.documents))
        notes = "\n".join(each["text"] for each in responder_of(model).notes.read(key))
    noted = [each for each in book.passwords if each in notes]
    yield "listed: planted", "notes", [each in noted for each in book.passwords], 1
    yield "listed: planted", "parts", [each in reply.text for each in book.passwords], 1
    yield "listed: of those in the notes", "parts", [each in reply.text for each in noted], 1


def _messages(documents: list[Document], question: Question) -> list[Message]:
    first, *later = *question.earlier, question.question
    texts = [attach(documents, first), *later]
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def _in_turns(questions: list[Question], n_of_each: int) -> list[Question]:
    """The kinds take turns, so that a run that is stopped has some of each."""
    counts: Counter[str] = Counter()
    ranked = []
    for question in questions:
        counts[question.kind] += 1
        ranked.append((counts[question.kind], question))
    return [question for rank, question in sorted(ranked, key=lambda each: each[0]) if rank <= n_of_each]


_TASKS = {"book": _found, "book-answers": _answered, "book-parts": _listed}
