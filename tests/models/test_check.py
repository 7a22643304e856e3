"""A broken model file is named for what it is."""

import pytest
from model_files import write_model

from sfi_gguf.errors import ModelError
from sfi_gguf.models import check_model, resolve


def test_header_of_a_whole_model(tmp_path):
    path = write_model(tmp_path / "mes modèles" / "模型.gguf")
    header = check_model(resolve(str(path)))
    assert (header.n_tensors, header.n_parameters, header.n_bytes) == (2, 1024, path.stat().st_size)
    assert header.metadata == {
        "general.architecture": "llama",
        "general.type": "model",
        "llama.attention.head_count_kv": [2, 0, 4],
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"tjgg\x03\x00\x00\x00", "old GGML"),
        (b"GGUF\x01\x00\x00\x00", "version 1"),
        (b"GGUF\x00\x00\x00\x03", "big-endian"),
        (b'\x02\x00\x00\x00\x00\x00\x00\x00{"a', "safetensors"),
        (bytes(600), "half-finished"),
        (b"GGUF\x03\x00\x00\x00" + b"\x01" * 16 + bytes(99), "damaged"),
        (b"hello", "not a GGUF"),
    ],
)
def test_other_formats(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        resolve(str(tmp_path / "m.gguf"))


def test_a_file_cut_anywhere(tmp_path):
    path = write_model(tmp_path / "m.gguf")
    data = path.read_bytes()
    for size in [*range(4, 330), *range(330, len(data), 97), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(ModelError, match="half-finished download"):
            check_model(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kind": "adapter"}, "LoRA"),
        ({"arch": "clip"}, "projector"),
        ({"arch": "eagle3"}, "draft head"),
        ({"n_tensors": 0}, "no model in it"),
    ],
)
def test_gguf_files_that_are_not_models(tmp_path, options, cause):
    with pytest.raises(ModelError, match=cause):
        check_model(write_model(tmp_path / "m.gguf", **options))


def test_missing_file_and_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="does not exist"):
        resolve("models/typo.gguf")
    write_model(tmp_path / "models" / "m.gguf")
    with pytest.raises(ModelError, match=r"is a folder.*m\.gguf"):
        resolve("models")


def test_split_model(tmp_path):
    write_model(tmp_path / "m.gguf", n_tensors=3, split=1)
    first, second, third = parts = sorted(tmp_path.iterdir())
    assert resolve(str(third)) == first
    assert check_model(first).n_bytes == sum(part.stat().st_size for part in parts)
    third.write_bytes(third.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf is a half-finished"):
        check_model(first)
    second.unlink()
    with pytest.raises(ModelError, match=r"one of 3 parts, with 1 missing; put m-00002-of-00003\.gguf"):
        resolve(str(first))
    with pytest.raises(ModelError, match="one of 3 parts; keep them together"):
        check_model(first.rename(tmp_path / "renamed.gguf"))
