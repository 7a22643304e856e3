"""The CPU time and memory in which a folder and a PDF become text, at sizes that double. Needs the test extra."""

import logging
import multiprocessing
import sys
import tempfile
import textwrap
import time
from importlib import import_module
from pathlib import Path

import psutil

from sfi_gguf import read_files
from sfi_gguf.measure import corpus

LINES = textwrap.wrap(corpus.prose()[:300_000], 90)
PAGE = 45  # lines


def page(number: int) -> str:
    start = number * PAGE % (len(LINES) - PAGE)
    return "\n".join(LINES[start : start + PAGE])


def write_folder(path: Path, n_files: int) -> None:
    for number in range(n_files):
        (folder := path / f"part{number // 50}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.md").write_text(page(number), encoding="utf-8")
    (path / ".gitignore").write_text("".join(f"*.made{n}\n" for n in range(100)), encoding="utf-8")


def write_pdf(path: Path, n_pages: int) -> None:
    canvas = import_module("reportlab.pdfgen.canvas").Canvas(str(path))
    for number in range(n_pages):
        text = canvas.beginText(40, 800)
        text.textLines(page(number))
        canvas.drawText(text)
        canvas.showPage()
    canvas.save()


def peak_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # its getrusage starts from the parent's peak
        return 1024 * int(Path("/proc/self/status").read_text(encoding="ascii").partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(path: Path, small: Path) -> str:
    logging.disable()
    read_files(small)  # imports the readers
    before, began = peak_bytes(), time.process_time()
    n_characters = sum(len(document.text) for document in read_files(path))
    seconds, n_bytes = time.process_time() - began, peak_bytes() - before
    return f"{n_characters:>10,} characters in {seconds:.2f} s and {n_bytes / 1e6:.0f} MB"


if __name__ == "__main__":
    for unit, write, most in (("files", write_folder, 4000), ("pages", write_pdf, 2000)):
        for n in (most // 4, most // 2, most):
            with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1) as fresh:
                write(large := Path(scratch, "large"), n)
                write(tiny := Path(scratch, "small"), 1)
                print(f"{n:>6,} {unit}: {fresh.apply(measure, (large, tiny))}", flush=True)
