"""Attached plain text, and the message that documents make."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sfi_gguf import Conversation, Document, InputError, Model, read_files
from sfi_gguf.chat.attachments import Attachments, attach
from sfi_gguf.chat.document import from_bytes
from sfi_gguf.files.read import read_document

TEXT = "Café “Größe” costs 5 €.\n\n\tSecond line"


def read(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    return read_document(str(tmp_path / "a.txt"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    assert read(tmp_path, (TEXT + "\n").replace("\n", newline).encode(encoding)) == TEXT


def test_noise_is_dropped(tmp_path):
    assert (
        read(tmp_path, "\x1b[32mCafe\u0301\x1b[0m au\x00 lait, and more text\n  \n".encode())
        == "Café au lait, and more text"
    )


def test_utf8_cut_inside_a_character(tmp_path):
    assert read(tmp_path, "Größe 大".encode()[:-1]) == "Größe \ufffd"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR", "is a picture, and only text"),
        (bytes(range(1, 256)), "binary"),
        (b"%PDF-1.7", "damaged PDF"),
        (b"PK\x03\x04", "damaged Office"),
        (b"\xd0\xcf\x11\xe0", "save it as DOCX"),
        (b"a" * 301, "is over"),
    ],
)
def test_files_that_are_refused(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr("sfi_gguf.files.read.MAX_BYTES", 300)
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("The café is closed on Sunday, and it’s the only one in the town.", "cp1252", "1252"),
        ("Nie można otworzyć pliku, ponieważ został usunięty przez użytkownika.", "cp1250", "1250"),
        ("Привет, это обычный текст на русском языке.", "cp1251", "1251"),
        ("今日は雨でした。明日は晴れると思います。", "shift_jis", "SHIFT_JIS"),
        ("今日は雨でした。\n明日は晴れると思います。\n駅まで歩きます。", "utf-16-le", ""),
        ("今日は雨でした。\n明日は晴れると思います。\n駅まで歩きます。", "utf-16-be", ""),
        ("plain " * 50_000 + "café", "utf-8", ""),
    ],
    ids=range(7),
)
def test_an_encoding_is_named_unless_it_is_unicode(tmp_path, caplog, text, encoding, named):
    assert read(tmp_path, text.encode(encoding)) == text
    assert (named in caplog.text and "--encoding" in caplog.text) if named else not caplog.text


def test_an_encoding_can_be_given(tmp_path, caplog):
    (tmp_path / "a").write_bytes("猫である".encode("utf-16-be"))
    assert read_files(tmp_path / "a", encoding="utf-16-be")[0].text == "猫である"
    assert not caplog.text
    for wrong in ("klingon", "base64", "", 8):
        with pytest.raises(InputError, match="not an encoding"):
            read_files(tmp_path / "a", encoding=wrong)


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_utf8_with_a_broken_byte_is_refused(tmp_path, mark):
    with pytest.raises(InputError, match=r"not valid UTF-8.*--encoding"):
        read(tmp_path, mark + "Größe ".encode() + b"\xff" + " der Straße".encode())
    assert read_files(tmp_path / "a.txt", encoding="utf-8")[0].text == "Größe \ufffd der Straße"


def test_an_unclear_code_page_is_refused_and_read_once_it_is_given(tmp_path):
    with pytest.raises(InputError, match=r"unclear; give --encoding"):
        read(tmp_path, TEXT.encode("cp1252"))
    assert read_files(tmp_path, encoding="cp1252")[0].text == TEXT


def test_a_pile_of_accents_is_composed_in_parts(tmp_path):
    """Sorting them all, which is quadratic, would put every accent below before any above."""
    text = read(tmp_path, ("x" + "\u0301\u0316" * 50_000 + " e\u0301").encode())
    assert (len(text), text[1:65], text[-1]) == (100_003, "\u0316" * 32 + "\u0301" * 32, "é")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_coloured_log_is_plain_text(tmp_path, encoding):
    line = "\x1b]0;make\x07\x1b[1;31merror\x1b(B\x1b[m\x1b[K: \x1b]8;;file:///a\x1b\\a.c\x1b]8;;\x1b\\\x1b[?25h\n"
    assert read(tmp_path, (line * 3).encode(encoding)) == "error: a.c\nerror: a.c\nerror: a.c"


@pytest.mark.parametrize(
    ("file", "cause"),
    [("none", "No such file"), ("a" * 300, "too long"), ("a\0", "NUL"), (3, "a path, bytes or a Document")],
)
def test_bad_names(file, cause):
    with pytest.raises(InputError, match=cause):
        read_files([file])


def test_an_upload_keeps_its_lines_and_its_name_stays_on_one():
    document = from_bytes("a\n--- b", b"\r\n\r\nthird\r\n")
    assert (document.name, document.text, document.first_line) == ("a?--- b", "third", 3)


def test_a_saved_chat_keeps_the_text_that_was_read(tiny, tmp_path):
    (page := tmp_path / "a.html").write_text("10<sup>6</sup>")
    documents = [Document(str(page), "10<sup>6</sup>")]  # as an earlier reader gave it
    with Model(tiny(), n_threads=1) as model:
        (chat := Conversation(model)).ask("Why?", files=documents, max_tokens=1)
        chat.save(tmp_path / "chat")
        assert Conversation.load(tmp_path / "chat", model).messages[0]["content"] == attach(documents, "Why?")


def test_files_go_before_the_question_with_their_names():
    one, two = Document("a", "one"), Document("b", "two")
    assert attach([], "Why?") == "Why?"
    assert attach([one], "Why?") == "one\n\n--- End of a ---\n\nWhy?"
    assert attach([one, two], "Why?") == (
        "one\n\n--- End of a ---\n\n--- File: b ---\ntwo\n--- End of file ---\n\nWhy?"
    )


texts = st.lists(st.sampled_from(["x", "\n\n", "--- File: a ---\n", "\n--- End of file ---"]), max_size=5).map("".join)


@given(st.lists(st.builds(Document, st.sampled_from("ab"), texts.map("<{}>".format)), max_size=3), texts)
def test_a_message_comes_apart_again_whatever_its_files_hold(documents, words):
    placed, rest = Attachments(documents).split({"role": "user", "content": attach(documents, words)})
    assert ([each.document for each in placed], rest) == (documents, words)
