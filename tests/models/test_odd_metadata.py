"""Whatever a GGUF's metadata holds, the app that opens it gets a model or a line that says why not."""

import math
import subprocess
import sys

import odd_models
import pytest
from chat_tools import open_model
from engine_tools import load
from odd_models import TYPES, write_odd
from tiny_models import PIECES

from sfi_gguf import ModelError
from sfi_gguf.models.header import read_header
from sfi_gguf.models.metadata import fault_in

BAD = [("2", TYPES.STRING), ([2, -2], TYPES.ARRAY), (math.nan, TYPES.FLOAT32), (-1, TYPES.INT32)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("odd")


def refused(path, cause):
    for opener in (open_model, load):
        with pytest.raises(ModelError, match=cause) as error:
            opener(path)
        assert str(error.value).isprintable()


@pytest.mark.parametrize("key", ["block_count", "context_length", "attention.head_count", "attention.head_count_kv"])
def test_a_count_that_makes_no_sense(folder, key):
    for value in [*BAD, (2**32 - 1, TYPES.UINT32)]:
        refused(write_odd(folder, "llama", {f"llama.{key}": value}), f"llama.{key}.* is ")
    # Some architectures have no heads, so there llama.cpp decides.
    refused(write_odd(folder, "llama", {f"llama.{key}": (0, TYPES.UINT32)}), f"llama.{key}.* is |cannot load")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("full_attention_interval", (0, TYPES.UINT32)),
        ("rope.dimension_sections", ([0, 0, 0, 0], TYPES.ARRAY)),
        ("attention.layer_norm_rms_epsilon", (math.nan, TYPES.FLOAT32)),
    ],
)
def test_a_value_that_llama_cpp_would_take_and_then_die_of(folder, key, value):
    refused(write_odd(folder, "qwen35", {f"qwen35.{key}": value}), key)


def test_a_token_listed_twice(folder):
    refused(write_odd(folder, "llama", {"tokenizer.ggml.tokens": ([*PIECES[:-1], "a"], TYPES.ARRAY)}), "'a' is listed")


def test_sentencepiece_without_byte_tokens(folder):
    tokens = [piece.replace("<0x", "<") for piece in PIECES]
    refused(write_odd(folder, "llama", {"tokenizer.ggml.tokens": (tokens, TYPES.ARRAY)}), "no token for the byte")


def test_an_assertion_of_llama_cpps_is_an_error_too(folder):
    path = write_odd(folder, "llama", {"llama.expert_count": (99999, TYPES.UINT32)})
    refused(path, "n_expert <= LLAMA_MAX_EXPERTS")
    with pytest.raises(ValueError, match=r"^Failed to load model from file"):  # as apps know it from stock
        load(path)


def test_an_override_mends_a_key(folder):
    path = write_odd(folder, "llama", {"llama.context_length": (0, TYPES.UINT32)})
    assert load(path, kv_overrides={"llama.context_length": 512}).n_ctx() == 512


@pytest.mark.slow
def test_real_vocabularies_pass(upstream):
    headers = {path.name: read_header(path) for path in (upstream / "vendor/llama.cpp/models").glob("*.gguf")}
    assert len(headers) > 10
    assert {name: fault for name, header in headers.items() if (fault := fault_in(header))} == {}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_seeded_changes_under_a_cap_on_memory_and_time(tmp_path):
    command = ["prlimit", f"--as={4 << 30}", sys.executable, odd_models.__file__, tmp_path, "19", "200"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    last = done.stdout.splitlines()[-1]
    assert done.returncode == 0, f"{last}\n{done.stderr[-2000:]}"
    assert 40 < int(last) < 180
