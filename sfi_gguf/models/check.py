"""Says what is wrong with a model file, where llama.cpp would only say that it failed to load."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from sfi_gguf.errors import ModelError
from sfi_gguf.models.header import Header, read_header
from sfi_gguf.models.metadata import fault_in
from sfi_gguf.models.names import parts_of
from sfi_gguf.models.ollama_only import naming_another_copy

_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")  # ggml, ggmf, ggjt and ggla, little-endian
_DRAFT_HEADS = ("eagle3", "dflash", "gemma4-assistant")
_AGAIN = "download it again"


def check_model(path: Path) -> Header:
    """Returns the header of a complete language model, or raises ModelError. Reads no weights."""
    header = check_file(path)
    metadata = header.metadata
    if metadata.get("general.type") == "adapter" or "adapter.type" in metadata:
        raise ModelError(
            f"{path} is a LoRA adapter, not a model; give the model that it was trained on, and this as --lora"
        )
    if metadata.get("general.type") == "mmproj" or metadata.get("general.architecture") == "clip":
        raise ModelError(f"{path} is a multimodal projector, not a model; give the language model that came with it")
    if metadata.get("general.architecture") in _DRAFT_HEADS:
        raise ModelError(f"{path} is a draft head, not a model; give the model that it was made for")
    check_metadata(path, header)
    if metadata.get("split.count", 0) not in (0, 1):
        return _check_parts(path, header)
    if header.n_tensors == 0 or "general.architecture" not in metadata:
        raise ModelError(f"{path} is a GGUF file with no model in it; give a file that holds weights")
    return header


def check_draft_model(path: Path, model: Path, its_header: Header) -> Header:
    """As `check_model`, for what is to draft for `model`. That may be an EAGLE-3 head."""
    header = check_file(path)
    if (architecture := header.metadata.get("general.architecture")) not in _DRAFT_HEADS:
        return check_model(path)
    if architecture != "eagle3":
        raise ModelError(f"{path} is a kind of draft head that is not supported; give a small model or an EAGLE-3 head")
    check_metadata(path, header)
    layers, width = header.key("target_layers"), header.key("target_hidden_size")
    has_layers = isinstance(layers, list | tuple) and all(0 <= layer <= its_header.n_layers for layer in layers)
    if not has_layers or width != its_header.key("embedding_length"):
        raise ModelError(f"{path.name} is a head for another model than {model.name}; give one that was made for it")
    return header


def check_adapter(path: Path, model: Path, its_header: Header) -> Header:
    """As `check_model`, for a LoRA adapter of `model`."""
    if path.is_file() and path.suffix == ".safetensors":
        raise ModelError(f"{path} is not in GGUF; convert it with llama.cpp's convert_lora_to_gguf.py")
    if not path.exists():
        raise ModelError(f"the adapter {path} does not exist; give its GGUF file")
    metadata = (header := check_file(path)).metadata
    if metadata.get("adapter.type") != "lora":
        raise ModelError(f"{path} is not a LoRA adapter; give a GGUF file from llama.cpp's convert_lora_to_gguf.py")
    if "adapter.alora.invocation_tokens" in metadata:
        raise ModelError(f"{path} is an activated LoRA, which is not supported; give a plain one")
    if metadata.get("general.architecture") != its_header.metadata["general.architecture"]:
        raise ModelError(f"{path.name} is an adapter for another model than {model.name}; give one made for it")
    return header


def check_metadata(path: Path, header: Header, overridden: Collection[str] = ()) -> None:
    with naming_another_copy(path, header):
        if fault := fault_in(header, overridden):
            raise ModelError(f"{path} cannot be used: {fault}; get another copy of the model")


def _check_parts(path: Path, header: Header) -> Header:
    count = header.metadata["split.count"]
    parts = [path.with_name(name) for name in parts_of(path.name)]
    if len(parts) != count:
        raise ModelError(f"{path} is one of {count!r:.20} parts; keep them together, named NAME-00001-of-0000N.gguf")
    if missing := [part.name for part in parts if not part.exists()]:
        raise ModelError(
            f"{path} is one of {count} parts, with {len(missing)} missing; put {missing[0]} in the same folder"
        )
    if path != parts[0]:
        raise ModelError(f"{path} is a later part of a split model; give the first, {parts[0].name}")
    if "general.architecture" not in header.metadata:
        raise ModelError(f"{path} names no architecture; get another copy of the model")
    every = [header, *map(check_file, parts[1:])]
    n_bytes, has_draft_head = sum(each.n_bytes for each in every), any(each.has_draft_head for each in every)
    return replace(header, n_bytes=n_bytes, has_draft_head=has_draft_head)


def check_file(path: Path) -> Header:
    if path.is_dir():
        inside = min(path.glob("*.gguf"), default=None)
        raise ModelError(f"{path} is a folder; give a GGUF file" + (f", such as {inside}" if inside else ""))
    if not path.exists():
        raise ModelError(f"{path} does not exist; give a GGUF file or a Hugging Face name, user/repo[:quant]")
    if not path.is_file():
        raise ModelError(f"{path} is a pipe or a device; save the model to a file")
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if problem := _wrong_format(start):
        raise ModelError(f"{path} is {problem}")
    try:
        header = read_header(path)
    except EOFError:
        raise ModelError(f"{path} is a half-finished download: it ends inside its header; {_AGAIN}") from None
    except ValueError as error:
        raise ModelError(f"{path} is damaged: {error}; {_AGAIN}") from None
    if (size := path.stat().st_size) < header.n_bytes:
        raise ModelError(f"{path} is a half-finished download: {size:,} of {header.n_bytes:,} bytes; {_AGAIN}")
    return header


def _wrong_format(start: bytes) -> str | None:
    if not start:
        return f"empty; {_AGAIN}"
    if start.startswith(b"GGUF"):
        version = int.from_bytes(start[4:8], "little")
        if version in (2, 3) or len(start) < 8:
            return None
        if version and not version & 0xFFFF:
            return "a big-endian GGUF file; get the little-endian one"
        return f"in GGUF version {version}, and only 2 and 3 can be read; get another copy of the model"
    if start.startswith(_OLD_MAGICS):
        return "in the old GGML format; get a GGUF version of the model"
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model; run `git lfs pull` in its repository"
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "an HTML page, not a model; download the file itself, or give its Hugging Face name"
    if start[8:10] == b'{"':
        return "a safetensors file; give its Hugging Face name, user/repo, to have it converted"
    if not any(start):
        return f"a half-finished download: it starts with zeros; {_AGAIN}"
    return "not a GGUF file; give a GGUF file or a Hugging Face name, user/repo[:quant]"
