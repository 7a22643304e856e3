"""What the process may use of the machine."""

import os
from types import SimpleNamespace

import psutil
import pytest

from sfi_gguf.engine import host

GB = 1 << 30


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=60 * GB))
    monkeypatch.setattr(host, "_CGROUPS", [(tmp_path, "memory.max", "anon")])
    (tmp_path / "memory.stat").write_text(f"anon {GB}\nfile {5 * GB}\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert host.ram() == (64 * GB, 60 * GB)
    (tmp_path / "memory.max").write_text(f"{8 * GB}\n")
    assert host.ram() == (8 * GB, 7 * GB)


@pytest.mark.parametrize(("allowed", "expected"), [(16, 8), (3, 3)])
def test_threads(monkeypatch, allowed, expected):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    assert host.default_threads() == expected
