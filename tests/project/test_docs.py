"""The README's and the manual's claims that a change could quietly break."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
from engine_tools import load

import sfi_gguf.chat.conversation
import sfi_gguf.chat.model
from sfi_gguf import SfiConfig
from sfi_gguf.chat.options import checked

ROOT = Path(__file__).resolve().parents[2]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_readmes_first_command_reads_a_long_text_that_fits_its_model(granite):
    command = re.search(r"^sfi-gguf chat (?:.*\\\n)*.*", read("README.md"), re.MULTILINE)[0]
    text = "".join(map(read, re.findall(r"-f (\S+)", command)))
    assert "granite-4.0-350m" in command
    assert 12_000 < len(load(granite, vocab_only=True).tokenize(text.encode())) < 30_000


def test_the_manual_gives_every_setting_with_its_default():
    documented = {}
    for names, values in re.findall(r"^\| (`[a-z_`, ]+`) \| ([\w`, ]+) \|", read("docs/llama.md"), re.MULTILINE):
        documented |= zip(names.replace("`", "").split(", "), values.replace("`", "").split(", "), strict=False)
    defaults = {name: str(value) for name, value in dataclasses.asdict(SfiConfig()).items()}
    assert {name: documented.get(name) for name in defaults} == defaults


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
        assert [target for target in targets if not (page.parent / target).exists()] == [], page


PAGES = ("README.md", "docs/python.md", "docs/formats.md", "docs/llama.md", "docs/embedding.md")
# A program that the last release's manual shares with today's runs once. Clients of the server have tests of their own.
EXAMPLES = {
    code: f"{page}-{i}"
    for page in ("tests/project/released/e2169e5/manual.md", *PAGES)
    for i, code in enumerate(re.findall(r"^```python\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL))
    if "http://" not in code
}


@pytest.mark.parametrize("code", EXAMPLES, ids=EXAMPLES.get)
def test_the_examples_run(code, smol, tmp_path, monkeypatch, capsys):
    document = "I, Ishmael, tell this story. It begins in the harbour of New Bedford."
    (tmp_path / "novel.txt").write_text(document)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sfi_gguf.runtime.host.default_threads", lambda: 1)  # several crawl on a busy machine
    # The small model may ramble, so its replies are greedy and cut short.
    for module in (sfi_gguf.chat.conversation, sfi_gguf.chat.model):
        monkeypatch.setattr(module, "checked", lambda given: checked({"max_tokens": 40, "temperature": 0, **given}))
    code = re.sub(r'"(Qwen/[^"]+|model\.gguf)"', lambda _: repr(str(smol)), code).replace(
        "n_ctx=32768", "n_ctx=128, n_threads=1"
    )
    exec(code, {"document": document})
    assert bool(capsys.readouterr().out.strip()) == ("print(" in code)


def test_the_manual_names_every_option_argument_and_public_name():
    page = read("docs/python.md")
    names = [*sfi_gguf.Options.__annotations__, *inspect.signature(sfi_gguf.Model).parameters, *sfi_gguf.__all__]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []
