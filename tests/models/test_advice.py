"""Sampling defaults from a model's card. The numbers are those under "Best Practices" in each."""

import gguf
import pytest
from chat_tools import open_model

from sfi_gguf.chat import model as model_module
from sfi_gguf.chat import native
from sfi_gguf.models.presets import Presets

ON = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0}
OFF = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0}
PENALTY = {"presence_penalty": 1.5}
DEFAULT = {"general.name": "Qwen3 4B Instruct Awq", "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_M)}
CONVERTED = {"general.sampling.temp": 0.6000000238, "general.sampling.top_p": 0.949999988, "general.sampling.top_k": 20}


@pytest.fixture
def sampled(tiny, monkeypatch):
    """sampled(keys, **options) is what the sampler is told, for a Qwen3 file with this further metadata."""
    check, make, told = model_module.check_model, native.make, {}

    def spy(kind, parent, request):
        if kind == "writer":
            told.clear()
            told.update({name: value for name, value in request.items() if name in ON | PENALTY})
        return make(kind, parent, request)

    def run(keys, family="qwen3", **options):
        def with_keys(path):
            (header := check(path)).metadata.update(keys)
            return header

        monkeypatch.setattr(model_module, "check_model", with_keys)
        with open_model(tiny(family), n_ctx=256) as model:
            model.respond([{"role": "user", "content": "a"}], max_tokens=1, **options).result()
        return dict(told)

    monkeypatch.setattr(native, "make", spy)
    return run


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, ON | PENALTY),
        ({"reasoning": True, "reasoning_budget": 9}, ON | PENALTY),
        ({"reasoning": False}, OFF | PENALTY),
        ({"reasoning_budget": 0}, OFF | PENALTY),
        ({"template_kwargs": {"enable_thinking": False}}, OFF | PENALTY),
        ({"grammar": 'root ::= "a"'}, OFF | PENALTY),
        ({"temperature": 1, "presence_penalty": 0}, ON | {"temperature": 1, "presence_penalty": 0}),
    ],
)
def test_the_default_model_samples_as_its_card_says(sampled, options, wanted):
    assert sampled(DEFAULT, **options) == wanted


@pytest.mark.parametrize(
    ("keys", "on", "off"),
    [
        ({"general.file_type": int(gguf.LlamaFileType.MOSTLY_BF16)}, ON, OFF),
        ({"general.name": "Qwen3-0.6B", **CONVERTED}, ON | PENALTY, OFF | PENALTY),
        ({"general.name": "Qwen3-4B-Instruct-2507"}, OFF, OFF),
        ({"general.name": "Qwen3 30B A3B Thinking 2507"}, ON, ON),
        ({"general.sampling.temp": 1.0}, {}, {}),  # a fine-tune's own
        ({"general.sampling.temp": "warm"}, {}, {}),
        *(({"general.name": name}, {}, {}) for name in ("Qwen3 4B Base", "DeepSeek R1 0528 Qwen3 8B", 7)),
    ],
)
def test_other_files_get_their_own_advice_or_none(sampled, keys, on, off):
    assert (sampled(DEFAULT | keys), sampled(DEFAULT | keys, reasoning=False)) == (on, off)


def test_a_modelfile_wins_over_the_card(sampled, monkeypatch):
    monkeypatch.setattr(model_module, "presets_of", lambda name: Presets({"top_k": 3}))
    assert sampled(DEFAULT) == ON | PENALTY | {"top_k": 3}
