"""A byte-level BPE tokenizer.json as GGUF keys."""

from pathlib import Path
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from sfi_gguf.models.convert.architecture import Unsupported
from sfi_gguf.models.convert.checkpoint import TOKENIZER, read_json

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False}
_LLAMA3_SPLIT = {"type": "Split", "pattern": {"Regex": _LLAMA3_WORDS}, "behavior": "Isolated", "invert": False}

# llama.cpp has each way of splitting text built in, under a name. A wrong name gives a model that runs, only worse,
# so the steps and `ignore_merges` must match exactly.
_PRE_TOKENIZERS: dict[str, tuple[list[dict[str, Any]], bool]] = {
    "gpt-2": ([{**_BYTES, "use_regex": True}], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, {**_BYTES, "use_regex": True}], False),
    "llama-bpe": ([_LLAMA3_SPLIT, {**_BYTES, "use_regex": False}], True),
    "dbrx": ([{**_LLAMA3_SPLIT, "behavior": "Removed", "invert": True}, {**_BYTES, "use_regex": False}], False),
}


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        if not (folder / TOKENIZER).is_file():
            raise Unsupported(f"it has no {TOKENIZER}")
        tokenizer = read_json(folder / TOKENIZER)
        self.pre = _pre_tokenizer(tokenizer)
        self.adds_bos = _starts_with_special(tokenizer.get("post_processor") or {})
        known = {i: (text, TokenType.NORMAL) for text, i in tokenizer["model"]["vocab"].items()}
        for added in tokenizer.get("added_tokens", []):
            text = added["content"]
            control = added.get("special") or (text.startswith(("<|", "<｜")) and text.endswith(("|>", "｜>")))
            known[added["id"]] = (text, TokenType.CONTROL if control else TokenType.USER_DEFINED)
        if max(known) >= size:
            raise Unsupported(f"its tokenizer has token {max(known)}, but its vocab_size is {size}")
        self.tokens = [known.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(size)]
        self.special = SpecialVocab(folder, load_merges=True, n_vocab=size)

    def write_keys(self, writer: GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre)
        writer.add_token_list([text for text, _ in self.tokens])
        writer.add_token_types([kind for _, kind in self.tokens])
        writer.add_add_space_prefix(False)
        self.special.add_special_token.setdefault("bos", self.adds_bos)
        self.special.add_to_gguf(writer, quiet=True)


def _pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    model, pre = tokenizer["model"], tokenizer.get("pre_tokenizer") or {}
    if model.get("type") != "BPE" or model.get("byte_fallback"):
        raise Unsupported("its tokenizer is not byte-level BPE")
    # Offsets do not change the tokens.
    steps = [{k: v for k, v in step.items() if k != "trim_offsets"} for step in pre.get("pretokenizers", [pre])]
    for name, known in _PRE_TOKENIZERS.items():
        if known == (steps, bool(model.get("ignore_merges"))) and not tokenizer.get("normalizer"):
            return name
    raise Unsupported(f"its pre-tokenizer is none of {', '.join(_PRE_TOKENIZERS)}")


def _starts_with_special(processor: dict[str, Any]) -> bool:
    return any("SpecialToken" in (step.get("single") or [{}])[0] for step in processor.get("processors", [processor]))
