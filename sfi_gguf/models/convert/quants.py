"""The quantizations that a checkpoint converts to, by llama.cpp's names."""

from gguf import LlamaFileType

from sfi_gguf.errors import ModelError

DEFAULT = "Q8_0"
OFFERED = (
    *("Q2_K", "IQ3_S", "IQ3_M", "Q3_K_S", "Q3_K_M", "Q3_K_L"),
    *("IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M"),
    *("Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16", "F32"),
)
NEED_IMPORTANCE = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "IQ3_XXS", "IQ3_XS")
_SHORT = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def find(tag: str | None) -> str | None:
    """The one that a name's `:tag` asks for, if it is on offer."""
    quant = (tag or DEFAULT).upper()
    return quant if quant in OFFERED else _SHORT.get(quant)


def require(repo: str, tag: str | None) -> str:
    if quant := find(tag):
        return quant
    needs_importance = str(tag).upper() in NEED_IMPORTANCE
    cause = "needs an importance matrix" if needs_importance else "is not a type that it converts to"
    raise ModelError(f"{repo} has no GGUF files, and {tag} {cause}; choose one of {', '.join(OFFERED)}")


def file_type(quant: str) -> LlamaFileType:
    return LlamaFileType.ALL_F32 if quant == "F32" else LlamaFileType[f"MOSTLY_{quant}"]
