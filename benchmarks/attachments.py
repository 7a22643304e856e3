"""The CPU time and memory of reading each format, at a usual size and ten times that. Needs the test extra."""

import logging
import mailbox
import multiprocessing
import re
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from email.message import EmailMessage
from importlib import import_module
from pathlib import Path

import psutil

from sfi_gguf import read_files
from sfi_gguf.measure import corpus

LINES = textwrap.wrap(corpus.prose()[:300_000], 90)
PAGE = 45  # lines

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "support"))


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


def write_sheet(path: Path, n_pages: int) -> None:
    rows = [[number, *line.split(maxsplit=3)] for number in range(n_pages) for line in page(number).splitlines()]
    import_module("sample_files").make_xlsx(path, {"Sheet": [[str(cell).lstrip("=") for cell in row] for row in rows]})


def write_mail(path: Path, n_pages: int) -> None:
    box = mailbox.mbox(path)
    for number in range(n_pages):
        (message := EmailMessage()).set_content(page(number))
        box.add(message)
    box.close()


def write_with_pandoc(path: Path, n_pages: int) -> None:
    lines = (re.sub(r"[^\w\n.,]", " ", page(number)).splitlines() for number in range(n_pages))
    pages = ("## Page\n\n" + "\n\n".join(line.strip() for line in each) for each in lines)
    import_module("sample_files").from_markdown(path, "\n\n".join(pages))


WRITERS: dict[str, Callable[[Path, int], None]] = {
    "folder": write_folder,
    "pdf": write_pdf,
    "xlsx": write_sheet,
    "mbox": write_mail,
    **dict.fromkeys(("docx", "odt", "rtf", "pptx", "epub", "html", "ipynb"), write_with_pandoc),
}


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
    for kind in sys.argv[1:] or WRITERS:
        for n_pages in (100, 1000):
            with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1) as fresh:
                WRITERS[kind](large := Path(scratch, f"large.{kind}"), n_pages)
                WRITERS[kind](tiny := Path(scratch, f"small.{kind}"), 1)
                print(f"{kind:>6}, {n_pages:>5,} pages: {fresh.apply(measure, (large, tiny))}", flush=True)
