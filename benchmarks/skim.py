"""Skimming: the time and memory of its index, or its first token against that of reading the text whole."""

import argparse
import time
from pathlib import Path

import psutil

from sfi_gguf import Conversation, Document, Model
from sfi_gguf.chat.long.index import Index

BYTES_PER_TOKEN = 4.2


def indexing(text: str, n_tokens: int) -> None:
    length = int(n_tokens * BYTES_PER_TOKEN)
    document, process = Document("book.txt", (text * (length // len(text) + 1))[:length]), psutil.Process()
    before, began = process.memory_info().rss, time.perf_counter()
    index = Index([document])
    seconds, n_bytes = time.perf_counter() - began, process.memory_info().rss - before
    print(f"{len(index.passages):,} passages in {seconds:.1f} s and {n_bytes / 1e6:.0f} MB")


def first_token(model: Model, text: str, n_tokens: int, question: str) -> None:
    document = Document("book.txt", text[: len(text) * n_tokens // model.count_tokens(text)])
    for skim in (True, False):
        with Conversation(model, reasoning=False) as chat:
            began = time.perf_counter()
            result = chat.ask(question, files=[document], skim=skim, max_tokens=1)
            print(f"{result.coverage or 'whole'}: {result.prompt_tokens:,} tokens, {time.perf_counter() - began:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", help="time the first token on this, and not the index")
    parser.add_argument("--tokens", type=int, default=32000, help="for the index, the text is repeated to so many")
    parser.add_argument("--question", default="Where does the story begin?")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8")
    if not args.model:
        return indexing(text, args.tokens)
    with Model(args.model, n_threads=args.threads, n_gpu_layers=0) as model:
        return first_token(model, text, args.tokens, args.question)


if __name__ == "__main__":
    main()
