"""Shared by the tests of `Model` and `Conversation`."""

import numpy as np
import tiny_models

from sfi_gguf import Model


def open_model(path, **options):
    return Model(path, **{"n_threads": 1, **options})


def words(n, seed=0):
    """A text of `n` tokens for a tiny model."""
    return " ".join(np.random.default_rng(seed).choice(tiny_models.WORDS, n))


def n_read(result):
    return result.prompt_tokens - result.cached_tokens


def slots(model):
    return model._responder.pool.slots.all


def contexts(model):
    return [slot.context for slot in slots(model)]


def book(n_paragraphs, facts=()):
    """Paragraphs of about 400 bytes, each with its number. `facts` has further sentences for some of them."""
    filler = "It-rained-all-day,-and-nothing-happened." * 9  # a wired model spells a space with three tokens
    facts = dict(facts)
    return "\n\n".join(f"Paragraph p{n}x. {filler}\n{facts.get(n, 'So it went.')}" for n in range(n_paragraphs))
