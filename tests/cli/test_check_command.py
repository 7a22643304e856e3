"""`sfi-gguf check`, and the flag that takes the other measurements to a GPU."""

import re
from dataclasses import replace

import numpy as np
import pytest

from sfi_gguf.cli.main import main
from sfi_gguf.measure import check
from sfi_gguf.measure.process import Killed
from sfi_gguf.runtime import backend

pytestmark = pytest.mark.skipif(bool(backend.gpus()), reason="these expect no GPU")


@pytest.mark.slow
def test_it_names_the_machine_and_passes_and_times_each_op(capfd, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert main(["check", "--depth", "4096", "-t", "1"]) == 0
    out = capfd.readouterr().out
    assert re.fullmatch(r"```text\nsfi-gguf .*\nGPU: none that this build can use\n.*```\n", out, re.DOTALL)
    assert re.search(r"^CPU +portable +f16 +(ok|right, but slower) +0\.0\d\d( +\d+\.\d+){3}$", out, re.MULTILINE)
    assert len(re.findall(r" (?:ok|right)\b", out)) == 4


@pytest.fixture
def portable_gives(monkeypatch):
    """Runs the check in this process, with a fault in what the portable form returns."""

    def run(fault):
        def call(function, job):
            return fault(function, job) if job.place.portable else function(job)

        monkeypatch.setattr(check, "in_own_process", call)
        monkeypatch.setattr(check, "KV_TYPES", ("f16",))
        return main(["check", "--depth", "0", "-t", "1"])

    return run


def lose_rows(function, job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(check, "_ALL_SELECTED", replace(check._ALL_SELECTED, min_selected=1588))  # a tenth
        return function(job)


def crash(function, job):
    raise Killed("")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lose_rows, "differ from the CPU op's"),
        (lambda run, job: replace(got := run(job), values=got.values * np.nan), "by nan"),
        (lambda run, job: check.Logits(None, "it failed its self-check", np.empty(0)), "self-check"),
        (crash, "crashed"),
    ],
)
@pytest.mark.slow
def test_a_wrong_op_fails_the_check_and_is_named(portable_gives, capfd, fault, cause):
    assert portable_gives(fault) == 1
    assert re.search(f"FAILED.*\nCPU portable, f16: [^\n]*{cause}", capfd.readouterr().out, re.DOTALL)


def test_a_device_that_cannot_have_the_op_is_no_failure(portable_gives, capfd):
    assert portable_gives(lambda run, job: check.Logits(None, "it takes no list of rows", np.empty(0))) == 0
    assert re.search("runs as stock.*no list of rows", capfd.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(("seconds", "verdict"), [(0.9, "ok"), (1.1, "right, but slower")])
def test_a_loss_is_not_ok_and_the_break_even_is_shown(capfd, monkeypatch, seconds, verdict):
    outcome = check.Outcome(check.Place(True, False), "f16", "portable", 0.01, None, None, seconds, 1.0, 9000)
    monkeypatch.setattr(check, "run", lambda *_: [outcome])
    assert main(["check"]) == 0
    assert re.search(f"f16 +{verdict} .*quicker from 9,000 tokens", capfd.readouterr().out, re.DOTALL)


@pytest.mark.slow
def test_the_long_path_fails_where_the_rows_are_the_wrong_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("SFI_GGUF_OP", "portable")
    model = check.shapes.write_model(tmp_path / "check.gguf", check._SHAPE, "a b")
    job = check.Job(model, check.Place(False, True), "f16", 1)
    twin = check.Logits("portable", None, np.empty(0), check._late_logits(job))
    check.judge_late(outcome := check.Outcome(job.place, "f16"), twin, twin)
    assert outcome.problem is None
    monkeypatch.setattr(check, "SfiConfig", check.SfiConfig.fast)  # it finds fewer of them
    check.judge_late(outcome, replace(twin, late=check._late_logits(job)), twin)
    assert "at 32,000 tokens" in outcome.problem


@pytest.mark.parametrize("command", ["bench", "eval"])
def test_gpu_layers_without_a_gpu_are_refused(tiny, capfd, command):
    assert main([command, str(tiny()), "--depth", "2500", "-ngl", "all"]) != 0
    assert "no GPU that this build can use" in capfd.readouterr().err
