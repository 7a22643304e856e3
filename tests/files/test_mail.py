"""Mail gives its headers, one body and its attachments."""

import mailbox
from email.message import EmailMessage

import pytest
from sample_files import make_pdf

from sfi_gguf import read_files
from sfi_gguf.chat.document import from_bytes

BODY = "La réunion est à jeudi : 1500 €."
HEAD = "From: Zoë <a@example.com>\nSubject: Réunion"


def message(body=BODY, **options):
    made = EmailMessage()
    made["From"], made["Subject"], made["X-Route"] = "Zoë <a@example.com>", "Réunion", "noise"
    made.set_content(body, **options)
    return made


@pytest.mark.parametrize("name", ["a.eml", "-"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("charset", ["utf-8", "cp1252", "iso-8859-15"])
@pytest.mark.parametrize("transfer", ["base64", "quoted-printable", "8bit"])
def test_a_message(caplog, name, newline, charset, transfer):
    data = bytes(message(charset=charset, cte=transfer)).replace(b"\n", newline)
    assert from_bytes(name, data).text == f"{HEAD}\n\n{BODY}"
    assert not caplog.text


def test_spaces_at_the_ends_of_lines():
    data = bytes(message(cte="base64")).replace(b"base64\n", b"base64  \n")
    assert from_bytes("a.eml", data).text.endswith(BODY)


def test_one_body_and_the_attachments(caplog):
    mail = message("See the HTML")
    mail.add_alternative("<p>10<sup>6</sup> €", subtype="html")
    mail.add_attachment(make_pdf("Invoice"), "application", "octet-stream", filename="é.pdf")
    mail.add_attachment(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "image", "png", filename="logo.png")
    mail.add_attachment(b"%PDF-1.7", "application", "pdf", filename="bad.pdf")
    mail.add_attachment(message())
    assert from_bytes("a.eml", bytes(mail)).text.split("\n\n") == [
        *(HEAD, "10^6 €", "--- Attachment é.pdf ---\n--- Page 1 ---\nInvoice"),
        *("--- Attachment message ---", HEAD, BODY),
    ]
    (line,) = caplog.messages
    assert line.startswith("left out of a.eml (logo.png (binary), bad.pdf (bad.pdf is a damaged PDF")


@pytest.mark.parametrize("charset", ["", "; charset=klingon", "; charset=us-ascii"])
def test_a_message_that_breaks_the_rules(charset):
    data = f"From: Zoë, at home\nDate: soon\nContent-Type: text/plain{charset}\n\n{BODY}"
    assert from_bytes("a.eml", data.encode()).text == f"From: Zoë, at home\nDate: soon\n\n{BODY}"


def test_the_encoding_that_is_given_is_for_parts_that_name_none(tmp_path):
    (mail := message()).add_attachment("5 £".encode("cp1252"), "text", "csv", filename="a.csv")
    (tmp_path / "a.eml").write_bytes(bytes(mail))
    assert read_files(tmp_path / "a.eml", encoding="cp1252")[0].text.endswith(
        f"{BODY}\n\n--- Attachment a.csv ---\n5 £"
    )


def test_a_mailbox(tmp_path):
    box = mailbox.mbox(tmp_path / "a.mbox")
    for body in ("From here on", BODY):
        box.add(message(body))
    box.close()
    assert read_files(tmp_path / "a.mbox")[0].text == (
        f"--- Message 1 ---\n\n{HEAD}\n\nFrom here on\n\n--- Message 2 ---\n\n{HEAD}\n\n{BODY}"
    )


def test_a_piped_patch_stays_as_it_is():
    patch = f"From {'a' * 40} Mon Sep 17 00:00:00 2001\nSubject: [PATCH] Mend\nMIME-Version: 1.0\n\n-a\n+b"
    assert from_bytes("-", patch.encode()).text == patch


def test_files_in_files_are_limited(caplog):
    data = bytes(message("Deepest"))
    for _ in range(6):
        (mail := message("Next")).add_attachment(data, "application", "octet-stream", filename="in.eml")
        data = bytes(mail)
    assert "Deepest" not in from_bytes("a.eml", data).text
    assert "over 4 files deep" in caplog.text
