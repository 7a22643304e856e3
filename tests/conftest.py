import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tiny_models
from hypothesis import settings
from locks import alone

ROOT = Path(__file__).resolve().parent.parent

# `&` ignores SIGINT and `nohup` SIGHUP, which the programs that we signal would inherit. A handler is not inherited.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

os.environ["SFI_GGUF_BREAK_EVEN"] = "0"  # no test depends on a GPU's speed
os.environ["SFI_GGUF_SETTINGS"] = str(ROOT / "tests" / "no-settings.toml")  # nor on the user's settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# With several workers these files start first, so that none of them is left running alone at the end.
LONGEST = (
    "test_kernel.py", "test_cuda_build.py", "test_cuda_emulator.py", "test_real_model.py", "test_cuda_model.py",
    "test_scout.py", "test_product.py", "test_cuda_kernel.py", "test_portable.py", "test_vulkan.py",
    "test_scheduler.py", "test_assistant.py", "test_docs.py", "test_measure.py", "test_every_route.py", "test_cli.py",
)  # fmt: skip


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        config.option.loadscopereorder = False  # or the files with the most tests would start first
        # The workers inherit this. NumPy's idle threads would spin on the cores that other workers need.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file stays with one worker, so its fixtures are made once and its tests keep their order."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"smol", "smolvlm", "granite"} & set(item.fixturenames):
            item.add_marker(pytest.mark.network)
            item.add_marker(pytest.mark.slow)
    yield
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: (*LONGEST, item.path.name).index(item.path.name))


@pytest.fixture(scope="session")
def data_folders(tmp_path_factory):
    """Apart from the other temporary folders, since pytest lists all of those to make one more."""
    return tmp_path_factory.mktemp("data")


@pytest.fixture(autouse=True)
def data_folder(data_folders, monkeypatch):
    """No test sees the user's chats, or another test's."""
    monkeypatch.setenv("SFI_GGUF_DATA", str(folder := Path(tempfile.mkdtemp(dir=data_folders), "sfi-gguf")))
    return folder


@pytest.fixture(scope="session")
def upstream():
    """The unpacked upstream source: the build's own, or a fresh one if the package was built elsewhere."""
    with alone("upstream"):
        for folder in ("native", "tests"):
            source = ROOT / "build" / folder / "upstream" / "source"
            if source.is_dir():
                return source
        subprocess.run([sys.executable, ROOT / "scripts" / "prepare_upstream.py", source.parent], check=True)
    return source


def fetch(name):
    """Only a failed download skips: a model that is here and does not convert is a failure."""
    from sfi_gguf.models import hub, resolve

    try:
        with alone("models"):
            return resolve(name)
    except hub.Unavailable as error:
        pytest.skip(f"{name} cannot be fetched: {error}")


@pytest.fixture(scope="session")
def smol():
    """A real model: SmolLM2-135M-Instruct in Q8_0."""
    return fetch("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smolvlm():
    """A real model that sees pictures."""
    return fetch("HuggingFaceTB/SmolVLM-256M-Instruct")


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
