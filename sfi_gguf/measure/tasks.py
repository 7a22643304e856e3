"""The released names of the evaluation's documents."""

from sfi_gguf.measure.eval.tasks import MIN_DEPTH, Case, Document, code_document, given_reply, prose_document

__all__ = ["MIN_DEPTH", "Case", "Document", "code_document", "given_reply", "prose_document"]
