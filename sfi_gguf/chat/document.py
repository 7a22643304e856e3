"""Attachments, and the message that they make."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from sfi_gguf.chat.inputs.read import label, read_document
from sfi_gguf.errors import InputError


@dataclass(frozen=True)
class Document:
    """Text to attach to a message, and what to call it among others."""

    name: str
    text: str


File: TypeAlias = str | os.PathLike[str] | Document


def attach(files: Iterable[File], text: str) -> str:
    """A user message: the files, then `text`, so that another question about them reuses what was read."""
    documents = [as_document(file) for file in files]
    if len(documents) == 1:  # without its name, the prompt cache also knows a copy of it, or the same text from a pipe
        parts = [documents[0].text]
    else:
        parts = [f"--- File: {document.name} ---\n{document.text}\n--- End of file ---" for document in documents]
    return "\n\n".join(filter(None, [*parts, text]))


def as_document(file: File) -> Document:
    if isinstance(file, Document):
        return file
    if not isinstance(file, str | os.PathLike):
        raise InputError(f"a file must be a path or a Document, not {file!r:.60}")
    return Document(label(os.fspath(file)), read_document(file))
