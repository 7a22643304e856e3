"""A chat as people read it: the user's own words, with the names of files in place of their text."""

from collections.abc import Iterator, Sequence

from sfi_gguf.chat.conversation import Conversation
from sfi_gguf.chat.document import Document
from sfi_gguf.files.read import first_few

MARK = "<!-- A chat from sfi-gguf -->"
_MOST_NAMED = 5


def turns(conversation: Conversation) -> Iterator[tuple[str, list[Document], str]]:
    """Each message's role, files and words."""
    for message in conversation.messages:
        yield message["role"], *conversation.split(message)


def names(documents: Sequence[Document]) -> str:
    return first_few([document.name for document in documents], _MOST_NAMED)


def markdown(conversation: Conversation) -> str:
    parts = [MARK]
    for role, documents, words in turns(conversation):
        parts += [f"## {role.title()}", "\n".join(f"- Attached: `` {each.name} ``" for each in documents), words]
    return "\n\n".join(filter(None, parts)) + "\n"
