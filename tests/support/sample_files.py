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


def saved_as(suffix, *paths):
    """By LibreOffice, next to the files."""
    need("LibreOffice", shutil.which("soffice"))
    profile = f"-env:UserInstallation={(paths[0].parent / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", suffix, "--outdir", paths[0].parent, *paths]
    subprocess.run(command, check=True, capture_output=True)
    return [path.with_suffix(f".{suffix}") for path in paths]


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def make_docx(body, styles="", numbering="", **embedded):
    """From the XML inside its parts. Each of `embedded` is a file's name and bytes, under the id of its keyword."""
    office, package = (f"http://schemas.openxmlformats.org/{name}/2006" for name in ("officeDocument", "package"))
    spaces = f'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" xmlns:m="{office}/math"'
    parts = {"document": f"<w:body>{body}</w:body>", "styles": styles, "numbering": numbering}

    def links(*targets):
        link = '<Relationship Id="{}" Type="' + office + '/relationships/{}" Target="{}"/>'
        listed = "".join(link.format(*each) for each in targets)
        return f'<Relationships xmlns="{package}/relationships">{listed}</Relationships>'

    kind = "application/vnd.openxmlformats-officedocument.wordprocessingml"
    types = "".join(
        f'<Override PartName="/word/{name}.xml" ContentType="{kind}.{name}{".main" * (name == "document")}+xml"/>'
        for name in parts
    )
    return zipped(
        {
            "[Content_Types].xml": f'<Types xmlns="{package}/content-types">{types}</Types>',
            "_rels/.rels": links(("main", "officeDocument", "word/document.xml")),
            "word/_rels/document.xml.rels": links(
                *((name, name, f"{name}.xml") for name in ("styles", "numbering")),
                *((key, "aFChunk", name) for key, (name, _) in embedded.items()),
            ),
            **{f"word/{name}": content for name, content in embedded.values()},
            **{
                f"word/{name}.xml": f'<w:{name} {spaces} xmlns:r="{office}/relationships">{inner}</w:{name}>'
                for name, inner in parts.items()
            },
        }
    )


def make_odf(body, styles="", kind="text"):
    names = {name: name for name in ("office", "text", "table", "style")} | {"draw": "drawing"}
    spaces = " ".join(f'xmlns:{key}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for key, name in names.items())
    inner = f"<office:automatic-styles>{styles}</office:automatic-styles>"
    inner += f"<office:body><office:{kind}>{body}</office:{kind}></office:body>"
    content = f"<office:document-content {spaces}>{inner}</office:document-content>"
    return zipped({"mimetype": f"application/vnd.oasis.opendocument.{kind}", "content.xml": content})


def raw_pdf(*pages, letters="", catalog=""):
    """Each page is its operators. Font /H is Helvetica, and the codes of /C, from 1, stand for `letters`, if any."""

    def stream(content):
        return f"<< /Length {len(content)} >>\nstream\n{content}\nendstream"

    pairs = "".join(f"<{code:04X}> <{each.encode('utf-16-be').hex()}>\n" for code, each in enumerate(letters, 1))
    system = "/CIDSystemInfo << /Registry (Adobe) /Ordering (Identity) /Supplement 0 >>"
    fonts = "/H << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> /C 3 0 R"
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Count {len(pages)} /Kids [{' '.join(f'{6 + 2 * n} 0 R' for n in range(len(pages)))}] >>",
        "<< /Type /Font /Subtype /Type0 /BaseFont /Any /Encoding /Identity-H /DescendantFonts [4 0 R] "
        + ("/ToUnicode 5 0 R >>" if letters else ">>"),
        f"<< /Type /Font /Subtype /CIDFontType2 /BaseFont /Any /DW 600 {system} >>",
        stream(f"begincmap\n{len(letters)} beginbfchar\n{pairs}endbfchar\nendcmap"),
    ]
    for page in pages:
        own = f"/MediaBox [0 0 595 842] /Contents {len(objects) + 2} 0 R /Resources << /Font << {fonts} >> >>"
        objects += [f"<< /Type /Page /Parent 2 0 R {own} >>", stream(page)]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF".encode("latin-1")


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
    with zipfile.ZipFile(path) as old:
        return zipped({name: old.read(name) for name in old.namelist()} | members)
