"""Files in every format that can be attached. None is written with the library that reads it."""

import io
import shutil
import subprocess
import zipfile

import xlsxwriter
from kernel_runner import need
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas


def from_markdown(path, markdown):
    """In the format of the path's suffix."""
    need("pandoc", shutil.which("pandoc"))
    command = ["pandoc", "--standalone", "--quiet", "--from=markdown-smart", "--metadata=pagetitle:-", "-o", path]
    subprocess.run(command, input=markdown.encode(), check=True)
    return path


def make_pdf(*pages, **options):
    """A page is its text, or a function that draws on a canvas."""
    data = io.BytesIO()
    canvas = Canvas(data, **options)
    for page in pages:
        if callable(page):
            page(canvas)
        else:
            canvas.drawText(_lines(canvas, page))
        canvas.showPage()
    canvas.save()
    return data.getvalue()


def _lines(canvas, page):
    text = canvas.beginText(40, 800)
    text.textLines(page)
    return text


def picture(text="", size=(595, 842)):
    """By default it fills the page, as a scan does."""

    def draw(canvas):
        canvas.drawImage(ImageReader(Image.new("L", (4, 4))), 0, 0, *size)
        canvas.drawString(40, 20, text)

    return draw


def make_xlsx(path, sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return path


def with_members(path, members):
    """The bytes of a ZIP file with these members added or replaced."""
    data = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | members).items():
            new.writestr(name, content)
    return data.getvalue()
