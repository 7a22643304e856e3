"""Mail: each message's headers, one form of its body, and its attachments."""

import re
from collections.abc import Iterator
from email import headerregistry, message_from_bytes, policy
from typing import Any

from sfi_gguf.files import layout
from sfi_gguf.files.reading import Reading

_HEADERS = ("From", "To", "Cc", "Bcc", "Date", "Subject")
_SEPARATOR = re.compile(rb"(?m)^From \S+ .{0,60}\d\d:\d\d.{0,60}\n")
_BODIES = {"text/plain": "its text.txt", "text/html": "its text.html"}

_AS_WRITTEN = headerregistry.HeaderRegistry()  # parsing would drop addresses and dates that break the rules
for _name in _HEADERS:
    _AS_WRITTEN.map_to_type(_name, headerregistry.UnstructuredHeader)  # type: ignore[arg-type]
_POLICY = policy.default.clone(header_factory=_AS_WRITTEN)


def messages(data: bytes, reading: Reading) -> Iterator[str]:
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    is_box = bool(_SEPARATOR.match(data))
    for number, source in enumerate(filter(None, _SEPARATOR.split(data)) if is_box else [data], 1):
        if is_box:
            yield layout.mark("Message", number)
            source = re.sub(rb"(?m)^>(>*From )", rb"\1", source)
        yield from _message(message_from_bytes(source, policy=_POLICY), reading)


def _message(message: Any, reading: Reading) -> Iterator[str]:
    yield "\n".join(f"{name}: {value}" for name in _HEADERS for value in message.get_all(name, ()))
    yield from _parts(message, reading)


def _parts(part: Any, reading: Reading) -> Iterator[str]:
    kind, name = part.get_content_type(), " ".join((part.get_filename() or "").split())
    if kind == "message/rfc822":
        yield layout.mark("Attachment", name or "message")
        yield from _message(part.get_payload(0), reading)
    elif kind == "multipart/alternative" and part.is_multipart():  # a mail program shows the last form that it can
        forms = [form for form in part.get_payload() if form.is_multipart() or form.get_content_type() in _BODIES]
        yield next(filter(None, (reading.joined(_parts(form, reading), "\n\n") for form in reversed(forms))), "")
    elif part.is_multipart():
        for each in part.get_payload():
            yield from _parts(each, reading)
    elif (data := _content(part)).strip():
        text = reading.embedded(data, name or _BODIES.get(kind, kind))
        yield f"{layout.mark('Attachment', name or kind)}\n{text}" if text and (name or kind not in _BODIES) else text


def _content(part: Any) -> bytes:
    """Text that is in the charset which it names gets a byte-order mark, so that nothing is guessed."""
    if transfer := part.get("Content-Transfer-Encoding"):
        part.replace_header("Content-Transfer-Encoding", transfer.cte)  # with a space after it, nothing is decoded
    data: bytes = part.get_payload(decode=True) or b""
    try:
        if part.get_content_maintype() == "text" and data.strip() and not data.startswith(b"{\\rtf"):
            charset = part.get_content_charset("ascii")  # senders give these two names to their supersets
            charset = {"iso-8859-1": "cp1252", "gb2312": "gb18030"}.get(charset, charset)
            return data.decode(charset, "strict" if "ascii" in charset else "replace").encode("utf-8-sig")
    except (LookupError, ValueError):
        pass
    return data
