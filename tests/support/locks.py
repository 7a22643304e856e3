"""Lets one of pytest's workers at a time make what they all share: a build, a download or a conversion."""

from pathlib import Path

from filelock import FileLock

FOLDER = Path(__file__).resolve().parents[2] / "build" / "locks"


def alone(name):
    FOLDER.mkdir(parents=True, exist_ok=True)
    return FileLock(FOLDER / f"{name}.lock")
