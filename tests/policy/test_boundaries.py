import itertools

import pytest

from sfi_gguf import Llama
from sfi_gguf.policy.vocabulary import Vocabulary

# "¦" follows each place where the token that reaches it must be reported. No other token may be.
BOUNDARIES = {
    "english": 'The ferry left at dawn.¦ Was it late?¦ No;¦ it was early!¦ She said "we made it.¦" Then, rain\n¦Next',
    "numbers": "It weighs 3.75 kg, or about 8.3 pounds, and that is all.¦ Good",
    "chinese": "渡轮在黎明时出发。¦它晚点了吗？¦没有；¦它提前了！¦她说，我们到了",
    "japanese": "船は夜明けに出た。¦遅れましたか？¦いいえ、早かった！¦彼女は「着いた。¦」と言った",
    "hindi": "नाव सुबह निकली।¦ क्या वह देर से थी?¦ नहीं, वह जल्दी थी॥¦ फिर",
    "arabic": "غادر القارب فجرا.¦ هل تأخر؟¦ لا؛¦ وصل مبكرا، ثم",
    "code": "if (a != b) {\n¦total += cost(a, 0.5)\n¦return total;¦ }",
    "json": '{"name": "ferry", "knots": 12.5, "stops": ["north", "south"]}\n¦{"name": null}',
}


class Tokenizer:
    def __init__(self, llm):
        self.llm = llm
        self.vocabulary = Vocabulary(self.piece)

    def piece(self, token):
        return self.llm.detokenize([token], special=True)

    def encode(self, text):
        return self.llm.tokenize(text.encode(), add_bos=False)

    def check(self, predicate, marked):
        text = marked.replace("¦", "")
        tokens = self.encode(text)
        pieces = [self.piece(token) for token in tokens]
        spelled = b"".join(pieces)
        assert spelled.lstrip(b" ") == text.encode()
        added_space = len(spelled) - len(text.encode())  # SentencePiece starts with one
        marks = [added_space + n for n in itertools.accumulate(len(part.encode()) for part in marked.split("¦")[:-1])]
        ends = list(itertools.accumulate(map(len, pieces)))
        expected = sorted({min(end for end in ends if end >= mark) for mark in marks})
        found = [end for i, end in enumerate(ends) if predicate(tokens[max(0, i - 3) : i + 1])]
        assert [spelled[:end] for end in found] == [spelled[:end] for end in expected]


@pytest.fixture(scope="module", params=["llama-spm", "llama-bpe", "qwen2", "gpt-2", "gemma-4"])
def tokenizer(request, upstream):
    path = upstream / "vendor/llama.cpp/models" / f"ggml-vocab-{request.param}.gguf"
    llm = Llama(str(path), vocab_only=True, verbose=False)
    yield Tokenizer(llm)
    llm.close()


@pytest.mark.parametrize("sample", BOUNDARIES)
def test_boundaries_in_real_vocabularies(tokenizer, sample):
    tokenizer.check(tokenizer.vocabulary.is_boundary, BOUNDARIES[sample])


def test_folding_in_real_vocabularies(tokenizer):
    the, *same, other = (tokenizer.encode(text)[-1] for text in ["a the", "a The", "a\nThe", "a\nthe", "a then"])
    assert len({the, *same}) == 4
    fold = tokenizer.vocabulary.fold
    assert {fold(token) for token in same} == {fold(the)} != {fold(other)}


def spelled(pieces):
    """A vocabulary of just these pieces, and their tokens."""
    pieces = [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]
    return Vocabulary(pieces.__getitem__), range(len(pieces))


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["done", '."'], True),
        (["done", '".'], True),
        (["done", ".**"], True),
        (["x", ");\n"], True),
        (["x", ");"], True),
        (["x", "\n    "], True),
        (["7", ".\n"], True),
        (["7", '."'], True),
        (["7", "?"], True),
        ([b"\xe3", b"\x80", b"\x82"], True),
        ([b"\x86\xe3\x80", b"\x82"], True),
        ([b"\xe3", b"\x80"], False),
        ([b"\xe3", b"\x81", b"\x82"], False),  # a kana with the full stop's last byte
        (["done", ".", '"'], False),
        (["done", ".", ""], False),
        (["done", "\n", "    "], False),
        (["rows", ".append"], False),
        (["rows", "()."], False),
        (["7", "."], False),
        (["७", "."], False),
        (["split", '(".")'], False),
        (["<", "!"], False),
        (["<|im_start|>"], False),
        ([")"], False),
        ([""], False),
        ([], False),
    ],
)
def test_boundary_pieces(pieces, expected):
    vocabulary, tokens = spelled(pieces)
    assert vocabulary.is_boundary(tokens) is expected


def test_folding_joins_case_and_spaces_only():
    groups = [["Été", " été", "ÉTÉ "], ["ete"], [" ", "   "], ["\n"], [b"\xc3", b" \xc3"], [b"\xe3"], ["ã", "Ã"]]
    vocabulary, tokens = spelled([piece for group in groups for piece in group])
    assert [vocabulary.fold(token) for token in tokens] == [i for i, group in enumerate(groups) for _ in group]


def test_a_piece_is_read_once_and_only_when_needed():
    asked = []
    vocabulary = Vocabulary(lambda token: asked.append(token) or b".")
    assert asked == []
    for _ in range(2):
        vocabulary.fold(7)
        vocabulary.is_boundary([7, 9])
    assert asked == [7, 9]
