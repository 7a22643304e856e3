"""Model names, and the choice of one model among a repository's file names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_BITS = (4, 5, 6, 8, 16, 32, 3, 2, 1)  # the best for most people first
_PREFERRED = ("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K", "Q4_0", "MXFP4", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16")
_RETIRED = ("Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8")  # llama.cpp no longer reads them
_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.I)
_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)/?(?::(?P<quant>[\w.-]+))?", re.ASCII)
_BARE = re.compile(r"\w[\w.-]*(?::\w[\w.-]*)?", re.ASCII)
_FILE_ENDS = (".gguf", ".bin", ".safetensors")
_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.I)
_QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|BF16|FP?16|FP?32|(?:MX|NV)FP4)(?![a-z0-9])", re.I
)
_DRAFT_HEAD = re.compile(r"eagle3|dflash|dspark", re.I)
_COMPANION = re.compile(rf"mmproj|(?:^|/)(?:mtp|{_DRAFT_HEAD.pattern})-[^/]*$|(?:^|[/._-])imatrix\.gguf$", re.I)


@dataclass(frozen=True)
class HubName:
    repo: str
    quant: str | None


def parse_name(name: str) -> HubName | None:
    """None for text that can only be a path. `models/a.gguf` is a path, and `hf.co/user/a.gguf` a repository."""
    host = _HOST.match(name)
    match = _NAME.fullmatch(name, host.end() if host else 0)
    if not match or (not host and not match["quant"] and name.endswith(_FILE_ENDS)):
        return None
    return HubName(match["repo"], None if match["quant"] == "latest" else match["quant"])  # Ollama's default tag


def is_bare_name(name: str) -> bool:
    """Whether `name` looks like one of Ollama's library, such as `qwen3:8b`, more than like a file."""
    return bool(_BARE.fullmatch(name)) and not name.lower().endswith(_FILE_ENDS)


def parts_of(file: str) -> list[str]:
    """The names of all parts of the model that `file` belongs to, in order."""
    match = _PART.search(file)
    if not match or int(match[1]) == 0:
        return [file]
    return [f"{file[: match.start()]}-{i + 1:05d}-of-{match[1]}{match[2]}" for i in range(int(match[1]))]


def models_among(files: Iterable[str]) -> list[str]:
    """Each model's first file, shortest name first, without projectors, draft heads and other companions."""
    firsts = {parts_of(file)[0] for file in files if file.lower().endswith(".gguf") and not _COMPANION.search(file)}
    return sorted(firsts, key=lambda file: (len(_PART.sub(r"\2", file)), file))


def quant_of(file: str) -> str:
    """`Q4_K_M` for `a-q4_k_m.gguf`. A file that names no quantization goes by its own name."""
    found = _QUANT.findall(file)
    return str(found[-1]).upper() if found else file.rpartition("/")[2]


def choose(models: list[str], quant: str | None) -> str | None:
    """The model with this quantization or file name, or these whole words in its name. Of several, the best."""
    if quant is not None:
        wanted, words = quant.upper(), re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?=[.-])", re.I)
        models = (
            [file for file in models if wanted in (quant_of(file), file.rpartition("/")[2].upper())]
            or [file for file in models if quant_of(file) == f"UD-{wanted}"]  # Unsloth's prefix is often left out
            or [file for file in models if words.search(file)]
        )
    return min(models, key=_rank, default=None)


def _rank(file: str) -> tuple[bool, int, int, bool]:
    quant = quant_of(file)
    plain = quant.removeprefix("UD-")
    digits = re.search(r"\d+", plain) if _QUANT.fullmatch(quant) else None
    return (
        plain in _RETIRED or bool(_DRAFT_HEAD.search(file)),  # which may also name a model that has one built in
        _BITS.index(int(digits[0])) if digits and int(digits[0]) in _BITS else len(_BITS),
        _PREFERRED.index(plain) if plain in _PREFERRED else len(_PREFERRED),
        plain != quant,
    )
