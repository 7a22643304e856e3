import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models
from hypothesis import settings

ROOT = Path(__file__).resolve().parent.parent

# `&` ignores SIGINT and `nohup` SIGHUP, which the programs that we signal would inherit. A handler is not inherited.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def data_folder(tmp_path_factory, monkeypatch):
    """No test sees the user's chats, or another test's."""
    monkeypatch.setenv("SFI_GGUF_DATA", str(folder := tmp_path_factory.mktemp("data") / "sfi-gguf"))
    return folder


@pytest.fixture(scope="session")
def upstream():
    """The unpacked upstream source: the build's own, or a fresh one if the package was built elsewhere."""
    for folder in ("native", "tests"):
        source = ROOT / "build" / folder / "upstream" / "source"
        if source.is_dir():
            return source
    subprocess.run([sys.executable, ROOT / "scripts" / "prepare_upstream.py", source.parent], check=True)
    return source


def pytest_collection_modifyitems(items):
    for item in items:
        if {"smol", "granite"} & set(item.fixturenames):
            item.add_marker(pytest.mark.network)
            item.add_marker(pytest.mark.slow)


def fetch(name):
    """Only a failed download skips: a model that is here and does not convert is a failure."""
    from sfi_gguf.models import hub, resolve

    try:
        return resolve(name)
    except hub.Unavailable as error:
        pytest.skip(f"{name} cannot be fetched: {error}")


@pytest.fixture(scope="session")
def smol():
    """A real model: SmolLM2-135M-Instruct in Q8_0."""
    return fetch("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite():
    """A real model with a context of 32k, which calls tools."""
    return fetch("ibm-granite/granite-4.0-350m")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family) is the path of a tiny random model."""
    folder = tmp_path_factory.mktemp("tiny")

    def path_of(family="llama", **overrides):
        path = folder / "-".join([family, *(f"{key}{value}" for key, value in overrides.items()), "model.gguf"])
        return path if path.exists() else tiny_models.write_model(path, family, **overrides)

    return path_of


@pytest.fixture(scope="module")
def scripted(tmp_path_factory, upstream):
    """scripted(template) is a template_tools.Chat. It takes Jinja, None, or the name of one of upstream's templates."""
    from template_tools import chats

    with chats(tmp_path_factory.mktemp("scripted"), upstream) as chat:
        yield chat
