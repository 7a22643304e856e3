"""A chat as people read it: the user's own words, with the names of files in place of their text."""

from collections.abc import Iterator, Sequence

from sfi_gguf.chat.conversation import Conversation, coverages
from sfi_gguf.chat.document import Document
from sfi_gguf.files.read import first_few

MARK = "<!-- A chat from sfi-gguf -->"
_MOST_NAMED = 5


def turns(conversation: Conversation, *, labelled: bool = False) -> Iterator[tuple[str, list[Document], str]]:
    """Each message's role, files and words. If `labelled`, a reply from a part of the files ends by saying so."""
    labels = coverages(conversation) if labelled else {}
    for at, message in enumerate(conversation.messages):
        documents, words = conversation.split(message)
        label = f"\n\n({labels[at - 1]})" if at - 1 in labels and message["role"] == "assistant" else ""
        yield message["role"], documents, words + label


def names(documents: Sequence[Document]) -> str:
    return first_few([document.name for document in documents], _MOST_NAMED)


def markdown(conversation: Conversation) -> str:
    parts = [MARK]
    for role, documents, words in turns(conversation, labelled=True):
        parts += [f"## {role.title()}", "\n".join(f"- Attached: `` {each.name} ``" for each in documents), words]
    return "\n\n".join(filter(None, parts)) + "\n"
