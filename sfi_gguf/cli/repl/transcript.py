"""A chat as people read it: the user's own words, with the names of files in place of their text."""

from collections.abc import Iterator, Sequence

from sfi_gguf.chat.conversation import Conversation
from sfi_gguf.chat.document import Document

MARK = "<!-- A chat from sfi-gguf -->"
_MOST_NAMED = 5


def turns(conversation: Conversation) -> Iterator[tuple[str, list[Document], str]]:
    """Each message's role, files and words."""
    for message in conversation.messages:
        yield message["role"], *conversation.split(message)


def names(documents: Sequence[Document]) -> str:
    more = f" and {len(documents) - _MOST_NAMED:,} more" * (len(documents) > _MOST_NAMED)
    return ", ".join(document.name for document in documents[:_MOST_NAMED]) + more


def markdown(conversation: Conversation) -> str:
    parts = [MARK]
    for role, documents, words in turns(conversation):
        parts += [f"## {role.title()}", "\n".join(f"- Attached: `` {each.name} ``" for each in documents), words]
    return "\n\n".join(filter(None, parts)) + "\n"
