"""`eval`'s task for sources, and what differs without the CPU op."""

from dataclasses import replace

from sfi_gguf.chat.sources import SourceFinder
from sfi_gguf.engine import kv_file
from sfi_gguf.measure import corpus
from sfi_gguf.measure.eval import policies, run

SETTINGS = {"depth": 1400, "seed": 0, "documents": 1, "cases": 2, "enough": None, "tokens": 1, "reply": 200}


def test_the_fact_is_the_first_source_and_another_passage_does_not_count(smol, monkeypatch):
    sources = SourceFinder.sources
    monkeypatch.setattr(
        SourceFinder, "sources", lambda self: (replace(sources(self)[0], text="Other."), sources(self)[0])
    )
    evaluation = run.Evaluation(
        policies=tuple(policies.named("default")), tasks=("sources",), threads=1, cache=None, **SETTINGS
    )
    report = run.run(smol, corpus.prose(), evaluation, lambda *_: None)
    found = {result["measure"]: result["policies"]["default"] for result in report["results"]}
    assert found["any source"]["n"] == round(found["exact match"]["value"] * found["exact match"]["n"]) >= 3
    assert (found["first source"]["value"], found["any source"]["value"]) == (0, 1)


def test_another_op_has_sources_and_stores_no_reading_as_sparse(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SFI_GGUF_OP", "portable")
    evaluation = run.Evaluation(
        policies=tuple(policies.named("default")), tasks=("prose", "sources"), threads=1, cache=tmp_path, **SETTINGS
    )
    report = run.run(tiny(), corpus.prose(), evaluation, lambda *_: None)
    assert {result["task"] for result in report["results"]} == {"prose", "sources"}
    assert {"sparse" in kv_file.peek(path).key for path in tmp_path.glob("*.sfi-kv")} == {False}
