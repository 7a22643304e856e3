"""Models that Ollama, LM Studio and Hugging Face have put on disk."""

import hashlib
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
from chat_tools import open_model
from huggingface_hub import constants
from model_files import write_model

from sfi_gguf import Conversation
from sfi_gguf.cli.main import main
from sfi_gguf.errors import ModelError
from sfi_gguf.models import cache_folder, check, local_models, ollama, resolve
from sfi_gguf.models.header import read_header
from sfi_gguf.models.locate import projector_of

OLD = "manifests/registry.ollama.ai"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    home = tmp_path / "Zoë's home"
    home.mkdir()
    monkeypatch.setattr(Path, "home", lambda: home)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: pytest.fail(f"a request for {repo}"))
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "ollama"))
    monkeypatch.setenv("SFI_GGUF_CACHE", str(home / "ours"))
    monkeypatch.delenv("LLAMA_CACHE", raising=False)
    monkeypatch.chdir(tmp_path)
    return home


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())


def blob(home, data):
    digest = hashlib.sha256(data).hexdigest()
    write(home / "ollama" / "blobs" / f"sha256-{digest}", data)
    return f"sha256:{digest}"


def manifest(home, kinds=("projector", "model", "template"), n_tensors=2):
    """A manifest, and the path of its weights."""
    weights = write_model(home / "m.gguf", n_tensors=n_tensors).read_bytes()
    digests = {kind: blob(home, weights if kind == "model" else kind.encode()) for kind in ("model", *kinds)}
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digests[kind]} for kind in kinds]
    return {"schemaVersion": 2, "layers": layers}, home / "ollama" / "blobs" / digests["model"].replace(":", "-")


def pull(home, where, **options):
    content, path = manifest(home, **options)
    write(home / "ollama" / where, content)
    return path


@pytest.mark.parametrize(
    ("where", "listed", "others"),
    [
        (
            f"{OLD}/library/qwen3/8b",
            "qwen3:8b",
            ["Qwen3:8B", "library/qwen3:8b", "https://ollama.com/library/qwen3:8b"],
        ),
        (f"{OLD}/library/llama3.2/latest", "llama3.2:latest", ["llama3.2"]),
        (f"{OLD}/someone/tuned/q4", "someone/tuned:q4", []),
        ("manifests-v2/ollama.com/library/qwen3/8b", "qwen3:8b", ["registry.ollama.ai/library/qwen3:8b"]),
        ("manifests/hf.co/u/r-GGUF/Q4_K_M", "hf.co/u/r-GGUF:Q4_K_M", ["u/r-GGUF:q4_k_m"]),
    ],
)
def test_ollama_names(home, where, listed, others):
    path = pull(home, where)
    assert [(model.name, model.store) for model in local_models()] == [(listed, "Ollama")]
    assert {resolve(name) for name in [listed, *others]} == {path}


def test_ollamas_newer_tree_wins_and_llama_cpps_runner_is_chosen(home):
    pull(home, f"{OLD}/library/m/latest")
    children = []
    for n_tensors, runner in enumerate(["mlx", "ggml", "llamacpp"], 3):
        child, path = manifest(home, n_tensors=n_tensors)
        children.append({"runner": runner, "digest": blob(home, json.dumps(child).encode())})
    write(home / "ollama" / "manifests-v2/ollama.com/library/m/latest", {"manifests": children})
    assert resolve("m") == path
    assert len(local_models()) == 1


def test_ollamas_default_folder(home, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    assert ollama.stores()[0] == home / ".ollama" / "models"
    assert ({Path("/var/lib/ollama"), Path("/var/lib/ollama/models")} < {*ollama.stores()}) == (sys.platform == "linux")


def test_a_file_wins_over_an_ollama_name_but_a_folder_does_not(home):
    path = pull(home, f"{OLD}/library/m/latest")
    Path("m").mkdir()
    assert resolve("m") == path
    Path("m").rmdir()
    assert resolve(write_model(Path("m"))) == Path("m")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"layers": None}, "no GGUF file"),
        (b"{", "damaged; run `ollama pull m:latest`"),
        ([1], "damaged"),
        ({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../../m.gguf"}]}, "damaged"),
        ({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:" + "0" * 64}]}, "lacks"),
        (("model", "adapter"), "LoRA"),
        (("model", "model"), "split"),
    ],
)
def test_ollama_models_that_cannot_be_used(home, content, cause):
    content = manifest(home, content)[0] if isinstance(content, tuple) else content
    write(home / "ollama" / OLD / "library/m/latest", content)
    with pytest.raises(ModelError, match=cause):
        resolve("m")
    assert local_models() == []


def test_a_missing_ollama_name(home):
    with pytest.raises(ModelError, match="run `ollama pull qwen3:8b`"):
        resolve("qwen3:8b")
    pull(home, f"{OLD}/library/qwen3/4b")
    with pytest.raises(ModelError, match="Ollama has qwen3:4b"):
        resolve("qwen3:8b")


def create(home, weights, **texts):
    """As `ollama create m`."""
    data = {"model": weights.read_bytes()} | {kind: text.encode() for kind, text in texts.items()}
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": blob(home, data[kind])} for kind in data]
    write(home / "ollama" / OLD / "library/m/latest", {"layers": layers})


def test_a_modelfile_gives_the_defaults(home, tiny):
    question, system = [{"role": "user", "content": "the cat"}], {"role": "system", "content": "a red dog"}
    with open_model(tiny()) as plain:
        whole = plain.respond([system, *question], temperature=0, max_tokens=12).result()
        n_own = plain.count_tokens([system | {"content": "a"}, *question])
    parameters = {"temperature": 0, "num_predict": 12, "seed": -1, "num_ctx": 2048, "top_k": "many", "mirostat": 2}
    create(home, tiny(), params=json.dumps(parameters), system=system["content"])
    with open_model("m") as model, Conversation(model) as chat:
        assert (chat.ask("the cat").text, len(chat.messages), model.n_ctx) == (whole.text, 2, 4096)
        assert model.count_tokens(question) == whole.prompt_tokens
        own = model.respond([system | {"content": "a"}, *question], max_tokens=3).result()
        assert (own.prompt_tokens, own.reply_tokens) == (n_own, 3)
    create(home, tiny(), params=json.dumps(parameters | {"stop": [whole.text[6:12]]}), system=system["content"])
    with open_model("m") as model:
        assert model.respond(question).result().text == whole.text[: whole.text.index(whole.text[6:12])]


@pytest.mark.parametrize(
    ("arch", "billions", "way_out"),
    [
        ("gemma3", 4.3, "ggml-org/gemma-3-4b-it-GGUF"),
        ("gemma4", 8.0, "ggml-org/gemma-4-E4B-it-GGUF"),
        ("gptoss", 20.9, "ggml-org/gpt-oss-20b-GGUF"),
        ("qwen35", 9.7, "unsloth/Qwen3.5-9B-GGUF"),
        ("mistral3", 3.8, "unsloth/Ministral-3-3B-Instruct-2512-GGUF"),
        ("lfm2", 1.17, "LiquidAI/LFM2.5-1.2B-Thinking-GGUF"),
        ("lfm2", 9, "search Hugging Face"),
    ],
)
def test_a_file_that_only_ollama_reads_names_one_that_works(home, monkeypatch, arch, billions, way_out):
    create(home, write_model(home / "m.gguf", arch=arch))
    monkeypatch.setattr(check, "read_header", lambda path: replace(read_header(path), n_parameters=billions * 1e9))
    with pytest.raises(ModelError, match=rf"cannot load .*only Ollama reads; (use )?{re.escape(way_out)}"):
        open_model("m")
    with pytest.raises(ModelError, match=r"; try another model$"):
        open_model(home / "m.gguf")


@pytest.mark.parametrize("folder", [".lmstudio/models", ".cache/lm-studio/models", "pointed/models", "moved"])
def test_lm_studio(home, folder):
    path = write_model(home / folder / "pub" / "M-GGUF" / "m-Q4_K_M.gguf")
    if folder == "pointed/models":
        write(home / ".lmstudio-home-pointer", f"{home / 'pointed'}\n".encode())
    write(home / ".lmstudio" / "settings.json", {"downloadsFolder": str(home / folder)} if folder == "moved" else b"{")
    assert [(model.name, model.store) for model in local_models()] == [("pub/M-GGUF:Q4_K_M", "LM Studio")]
    assert resolve("pub/m-gguf") == path


def test_every_listed_name_opens_its_own_file(home, monkeypatch, capsys):
    snapshot = home / "hub" / "models--u--r" / "snapshots" / "abc"
    for name in ("m-Q8_0.gguf", "m-long-Q8_0.gguf", "mmproj-F16.gguf", "half-Q2_K-00001-of-00002.gguf"):
        write_model(snapshot / name)
    write_model(snapshot / "F16" / "m-F16.gguf", split=1)
    monkeypatch.setenv("LLAMA_CACHE", str(home / "llama"))
    write_model(home / "llama" / "models--v--r" / "snapshots" / "abc" / "m-Q4_0.gguf")
    odd = write_model(home / ".lmstudio" / "models" / "my models" / "r" / "m.gguf")
    write_model(cache_folder() / "converted-v1" / "u" / "c-Q8_0.gguf")
    pull(home, f"{OLD}/library/qwen3/8b")

    assert main(["list", "--json"]) == 0
    models = {model["name"]: model for model in json.loads(capsys.readouterr().out)["models"]}
    assert set(models) == {str(odd), "qwen3:8b", "u/c", "u/r:F16", "u/r:m-long-Q8_0.gguf", "u/r:Q8_0", "v/r:Q4_0"}
    assert [name for name, model in models.items() if str(resolve(name)) != model["path"]] == []
    assert models["u/r:F16"]["bytes"] == sum(part.stat().st_size for part in (snapshot / "F16").iterdir())
    assert main(["list"]) == 0
    assert [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()] == ["NAME", *models]


def test_an_empty_list_says_where_it_looked(home, capsys):
    assert main(["list"]) == 0
    out, err = capsys.readouterr()
    assert out == ""
    assert all(str(home / folder) in err for folder in ("hub", "ollama", ".lmstudio"))


def test_a_projector_is_found_in_each_store(home):
    write(home / "ollama" / OLD / "library/seer/latest", manifest(home)[0])
    assert projector_of("seer").read_bytes() == b"projector"
    for name in ("m-Q4_0.gguf", "mmproj-other-f16.gguf"):
        write(home / ".lmstudio/models/u/r" / name, write_model(home / "m.gguf").read_bytes())
    assert projector_of("u/r").name == "mmproj-other-f16.gguf"
