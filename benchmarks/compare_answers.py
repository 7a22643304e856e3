"""Asks `sfi-gguf chat` about facts planted in a long document, with SFI and with dense attention, and scores both.

The model writes freely and greedily. A reply is right if it holds every value that was asked for, exactly.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from sfi_gguf.cli.options import MODEL_HELP, positive_int, seed
from sfi_gguf.measure import corpus
from sfi_gguf.measure.eval import tasks
from sfi_gguf.models import resolve
from sfi_gguf.runtime.weights import Weights

TASKS = ("needle", "multi-key", "multi-value", "json", "paraphrase")
PLANTED = 16  # for each task


def make_document(model: Path, prose: str, depth: int, seed: int) -> tasks.Document:
    """The first document of `sfi-gguf eval --cases 16` with that seed."""
    with closing(Weights(model, vocab_only=True)) as weights:

        def count(text: str) -> int:
            return len(weights.tokenize(text, special=False))

        return tasks.prose_document(prose, count=count, depth=depth, seed=seed * 1000, cases_per_task=PLANTED)


def ask(model: Path, file: Path, question: str, attention: str) -> str:
    command = [sys.executable, "-m", "sfi_gguf", "chat", str(model), "-f", str(file), "-p", question]
    command += ["--attention", attention, "--temp", "0", "-n", "64", "--reasoning", "off", "--no-history"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8")
    return done.stdout.strip() if done.returncode == 0 else sys.exit(done.stderr)


def is_right(reply: str, case: tasks.Case) -> bool:
    values = [case.answer, *(answer for _, answer in case.more)]
    return all(re.search(rf"\b{re.escape(value.strip())}\b", reply) for value in values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--text", metavar="FILE", help="the prose to use (default: Python's documentation)")
    parser.add_argument("--depth", type=positive_int, default=32000, help="tokens in the document (default: 32000)")
    parser.add_argument("--seed", type=seed, default=0)
    parser.add_argument("--cases", type=positive_int, default=4, help="for each of five tasks (default: 4)")
    args = parser.parse_args()

    model = resolve(args.model)
    document = make_document(model, corpus.prose_from(args.text), args.depth, args.seed)
    cases = [case for task in TASKS for case in [each for each in document.cases if each.task == task][: args.cases]]
    n_right, n_same = {"sfi": 0, "dense": 0}, 0
    with tempfile.TemporaryDirectory(prefix="sfi-gguf-") as folder:
        file = Path(folder, "document.txt")
        file.write_text(document.text, encoding="utf-8")
        for case in cases:
            replies = {attention: ask(model, file, case.question, attention) for attention in n_right}
            n_same += replies["sfi"] == replies["dense"]
            print(case.question)
            for attention, reply in replies.items():
                n_right[attention] += is_right(reply, case)
                print(f"  {attention:5} {'right' if is_right(reply, case) else 'wrong'} {reply!r}", flush=True)
    print("Of {}, right: {sfi} with SFI, {dense} with dense. The same reply: {}.".format(len(cases), n_same, **n_right))


if __name__ == "__main__":
    main()
