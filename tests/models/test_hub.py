"""Hugging Face names, against a hub that is a folder."""

import errno
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from filelock import FileLock
from huggingface_hub import constants, errors
from model_files import write_checkpoint, write_model

from sfi_gguf.cli.main import main
from sfi_gguf.errors import ModelError
from sfi_gguf.models import disk, find_local, local_models, resolve
from sfi_gguf.models.locate import projector_of
from sfi_gguf.models.names import HubName, choose, models_among, parse_name


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = SimpleNamespace(folder=tmp_path / "remote", requests=[], error=None)
    hub.folder.mkdir()

    def list_repo_files(repo):
        hub.requests.append("list")
        if hub.error:
            raise hub.error
        return [path.relative_to(hub.folder).as_posix() for path in hub.folder.rglob("*.*")]

    def hf_hub_download(repo, file, tqdm_class=None, dry_run=False):
        target = tmp_path / "hub" / "models--u--r" / "snapshots" / "abc" / file
        size = (hub.folder / file).stat().st_size
        if dry_run:
            return SimpleNamespace(file_size=size, will_download=not target.exists())
        hub.requests.append(file)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tqdm_class(total=size, initial=0, unit="B", desc=file) as bar:
            bar.update(size // 2)
            bar.update(size - size // 2)
        warnings.warn("this machine has no symbolic links", stacklevel=1)
        return str(shutil.copy(hub.folder / file, target))

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setenv("SFI_GGUF_CACHE", str(tmp_path / "ours"))
    return hub


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Qwen/Qwen3-4B-GGUF:Q4_K_M", HubName("Qwen/Qwen3-4B-GGUF", "Q4_K_M")),
        ("hf.co/u/r-1.7B:latest", HubName("u/r-1.7B", None)),
        ("https://huggingface.co/u/r/", HubName("u/r", None)),
        ("hf.co/u/r.gguf", HubName("u/r.gguf", None)),
        *[(path, None) for path in ("u/r.gguf", "./r", "../r", "/u/r", "a/b/c", "C:/r", "C:\\u\\r")],
    ],
)
def test_names(text, expected):
    assert parse_name(text) == expected


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        (None, "m.q4_k_m.gguf"),
        ("f16", "m-F16.gguf"),
        ("Q6_K", "m-Q6_K.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
        ("Q8_0", None),
        ("Q4_K", None),
    ],
)
def test_choice_of_file(quant, expected):
    files = ["mmproj-Q8_0.gguf", "m-BF16.gguf", "m-F16.gguf", "m-Q6_K_L.gguf", "m-Q6_K.gguf", "m-UD-Q4_K_XL.gguf"]
    assert choose(models_among([*files, "m.q4_k_m.gguf", "README.md"]), quant) == expected


@pytest.mark.parametrize(
    ("quants", "wanted", "expected"),
    [
        ("BF16 Q8_0 UD-Q2_K_XL UD-Q4_K_XL UD-Q6_K_XL", None, "UD-Q4_K_XL"),
        ("Q8_0 UD-Q4_K_XL UD-Q4_K_M", None, "UD-Q4_K_M"),
        ("BF16 Q8_0 IQ4_XS IQ2_M", None, "IQ4_XS"),
        ("F16 Q8_0 MXFP4_MOE", None, "MXFP4_MOE"),
        ("F16 NVFP4", None, "NVFP4"),
        ("F16 Q8_0 UD-Q5_K_XL Q4_0_4_4", None, "UD-Q5_K_XL"),
        ("Q8_0 DFlash-Q4_K_M", None, "Q8_0"),
        ("Q8_0 MXFP4_MOE", "MXFP4_MOE", "MXFP4_MOE"),
        ("Q8_0 MXFP4_MOE", "mxfp4", "MXFP4_MOE"),
        ("Q8_0 NVFP4", "NVFP4", "NVFP4"),
        ("i1-Q4_K_S Q4_K_M i1-Q4_K_M", "i1-Q4_K_M", "i1-Q4_K_M"),
        ("i1-Q4_K_S i1-Q4_K_M", "Q4_K_M", "i1-Q4_K_M"),
        ("BF16 Q8_0", "F16", None),
    ],
)
def test_the_quantizations_of_today(quants, wanted, expected):
    chosen = choose(models_among(f"m-{quant}.gguf" for quant in quants.split()), wanted)
    assert chosen == (expected and f"m-{expected}.gguf")


def test_a_draft_head_is_not_taken_for_the_model(hub):
    for name in ("eagle3-m-Q8_0", "dflash-m-Q4_K_M", "heads/DSpark-m-Q4_0", "mtp-m-Q4_K_M", "m-F16"):
        write_model(hub.folder / f"{name}.gguf")
    assert resolve("u/r").name == "m-F16.gguf"
    with pytest.raises(ModelError, match=r"no Q8_0; choose one of F16$"):
        resolve("u/r:Q8_0")


def test_downloads_one_model_once(hub):
    for name in ("m-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf"):
        write_model(hub.folder / name)
    assert find_local("u/r") is None
    path = resolve("u/r")
    assert resolve("hf.co/u/r:q4_k_m") == resolve("u/r") == find_local("u/r") == path
    assert hub.requests == ["list", "mmproj-Q4_K_M.gguf", "m-Q4_K_M.gguf"]
    assert resolve("u/r:Q8_0").name == "m-Q8_0.gguf"
    with pytest.raises(ModelError, match="no Q2_K; choose one of Q4_K_M, Q8_0"):
        resolve("u/r:Q2_K")


def test_finishes_a_split_download(hub):
    write_model(hub.folder / "Q4_K_M" / "m.gguf", split=1)
    first = resolve("u/r")
    assert first.name == "m-00001-of-00002.gguf"
    first.with_name("m-00002-of-00002.gguf").unlink()
    assert find_local("u/r") is None
    assert resolve("u/r") == first


def test_converts_once(hub, tmp_path):
    write_checkpoint(hub.folder, n_shards=2)
    path = resolve("u/r")
    assert path == tmp_path / "ours" / "converted-v1" / "u" / "r-Q8_0.gguf"
    hub.requests.clear()
    path.unlink()
    assert resolve("u/r") == path
    shutil.rmtree(tmp_path / "hub")
    assert resolve("u/r:Q8_0") == path
    assert hub.requests == []


def converted_names():
    return [model.name for model in local_models() if model.store == "converted"]


def test_each_type_has_its_own_file_and_name(hub, tmp_path):
    write_checkpoint(hub.folder)
    path = resolve("u/r:q4_k")
    assert path == tmp_path / "ours" / "converted-v1" / "u" / "r-Q4_K_M.gguf" == find_local("u/r:Q4_K_M")
    assert find_local("u/r") is None
    assert [resolve(name).name for name in ("u/r", "u/r:bf16")] == ["r-Q8_0.gguf", "r-BF16.gguf"]
    assert hub.requests.count("model.safetensors") == 1
    assert converted_names() == ["u/r", "u/r:BF16", "u/r:Q4_K_M"]
    assert main(["rm", "u/r:q4_k_m", "u/r"]) == 0
    assert converted_names() == ["u/r:BF16"]


@pytest.mark.parametrize(("tag", "cause"), [("Q4_K_X", "is not a type"), ("iq2_m", "needs an importance matrix")])
def test_a_type_is_refused_before_any_download(hub, tag, cause):
    write_checkpoint(hub.folder)
    with pytest.raises(ModelError, match=f"{tag} {cause}.*; choose one of Q2_K, .*Q4_K_M"):
        resolve(f"u/r:{tag}")
    assert hub.requests == ["list"]


def test_a_checkpoint_on_disk_converts_offline_but_yields_to_the_repositorys_own_file(hub):
    write_checkpoint(hub.folder)
    resolve("u/r")
    write_model(hub.folder / "own-Q4_0.gguf")
    assert resolve("u/r:Q4_0").name == "own-Q4_0.gguf"
    hub.error = ConnectionError("no route")
    assert resolve("u/r:Q5_0").name == "r-Q5_0.gguf"


def leave_free(monkeypatch, n_bytes, total=10**12):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total, free=disk._SPARE + n_bytes))


def test_the_download_and_the_converted_file_must_fit_together(hub, monkeypatch, tmp_path):
    write_checkpoint(hub.folder)
    download = (hub.folder / "model.safetensors").stat().st_size
    converted = 4 * sum(values.size for values in write_checkpoint(hub.folder).values())
    leave_free(monkeypatch, download + converted - 1)
    with pytest.raises(ModelError, match=r"needs 32 MB in .*; make room, or set HF_HUB_CACHE or SFI_GGUF_CACHE"):
        resolve("u/r:F32")
    assert "model.safetensors" not in hub.requests
    leave_free(monkeypatch, download + converted)
    resolve("u/r:F32").unlink()

    leave_free(monkeypatch, converted - 1)
    with pytest.raises(ModelError, match="or set SFI_GGUF_CACHE to"):
        resolve("u/r:F32")
    assert resolve("u/r:Q4_0").is_file()


def test_a_gguf_file_must_fit_unless_the_disk_tells_no_size(hub, monkeypatch):
    write_model(hub.folder / "m-Q4_0.gguf")
    leave_free(monkeypatch, 100)
    with pytest.raises(ModelError, match="or set HF_HUB_CACHE to"):
        resolve("u/r")
    assert hub.requests == ["list"]
    leave_free(monkeypatch, 0, total=0)
    assert resolve("u/r").name == "m-Q4_0.gguf"


@pytest.mark.slow
def test_a_killed_conversion_is_no_model_and_goes_with_the_next_pull(hub, tmp_path):
    write_checkpoint(hub.folder)
    folder = resolve("u/r").parent
    code = "import os; from sfi_gguf.models import resolve; resolve('u/r:Q4_0', lambda *_: os._exit(9))"
    environment = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 9
    (draft,) = folder.glob("*.sfi-part")
    write_model(folder.parent / draft.name / "r-Q4_0.gguf")  # a draft can be a folder, too
    assert (converted_names(), find_local("u/r:Q4_0")) == (["u/r"], None)
    resolve("u/r:Q5_0")
    assert sorted(path.name for path in folder.iterdir()) == ["r-Q5_0.gguf", "r-Q8_0.gguf"]


def test_a_killed_download_goes_but_not_one_that_runs_or_can_resume(hub, tmp_path):
    write_model(hub.folder / "m.gguf")
    blobs, locks = tmp_path / "hub" / "models--u--r" / "blobs", tmp_path / "hub" / ".locks" / "models--u--r"
    for name in ("killed.0a1b.incomplete", "running.2c3d.incomplete", "resumable.incomplete"):
        write_model(blobs / name)
    with FileLock(locks / "running.lock"):
        resolve("u/r")
    assert sorted(path.name for path in blobs.iterdir()) == ["resumable.incomplete", "running.2c3d.incomplete"]


def test_refuses_before_downloading_weights(hub):
    with pytest.raises(ModelError, match="no GGUF or safetensors"):
        resolve("u/r")
    write_checkpoint(hub.folder, architectures=["BertModel"])
    with pytest.raises(ModelError, match="architecture is BertModel"):
        resolve("u/r")
    assert "model.safetensors" not in hub.requests


def http_error(kind, status):
    error = kind.__new__(kind)  # the constructor differs between versions of huggingface_hub
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (http_error(errors.GatedRepoError, 403), "is gated"),
        (http_error(errors.RepositoryNotFoundError, 401), "neither a file nor a Hugging Face repository"),
        (http_error(errors.HfHubHTTPError, 403), "refused access"),
        (http_error(errors.HfHubHTTPError, 503), "HTTP 503"),
        (ConnectionError("no route\nmore"), r"cannot be reached \(no route\)"),
        (OSError(errno.ENOSPC, "No space left"), "No space left; set HF_HOME"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failures_name_the_cause(hub, error, cause):
    hub.error = error
    with pytest.raises(ModelError, match=cause):
        resolve("u/r")


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.error = errors.OfflineModeIsEnabled()
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        resolve("u/r")


def test_progress_goes_to_the_callback_and_nothing_is_printed(hub, capfd, recwarn):
    write_checkpoint(hub.folder)
    heard = []
    resolve("u/r", lambda done, total: heard.append((done, total)))
    size = (hub.folder / "model.safetensors").stat().st_size
    assert heard[:2] == [(size // 2, size), (size, size)]
    converting = heard[2:]
    assert converting == sorted(converting)
    assert converting[0][0] < converting[-1][0] == converting[-1][1]
    assert (*capfd.readouterr(), recwarn.list) == ("", "", [])


def test_a_projector_comes_with_its_model_and_goes_with_the_last_one(hub):
    for name in ("m-Q4_0.gguf", "m-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf"):
        write_model(hub.folder / name)
    projector = resolve("u/r:Q4_0").with_name("mmproj-F16.gguf")
    assert (hub.requests, projector_of("u/r:Q4_0")) == (["list", "mmproj-F16.gguf", "m-Q4_0.gguf"], projector)
    projector.unlink()
    assert not main(["pull", "u/r:Q4_0"]) and projector.exists()
    (later := projector.parent.with_name("later")).mkdir()
    shutil.copy(hub.folder / "m-Q8_0.gguf", later)
    shutil.copy(projector, later)
    assert not main(["rm", "u/r:Q4_0"]) and projector_of("u/r:Q8_0").exists()
    assert not main(["rm", "u/r:Q8_0"]) and not projector.exists()
