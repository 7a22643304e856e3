"""A model whose tokens are bytes and a template's special tokens, and which writes what a test tells it to."""

import json
import re
from contextlib import contextmanager

import gguf
import numpy as np
from sfi_gguf._llama_cpp import llama_cpp

from sfi_gguf.chat.events import Reasoning, Text, ToolCall
from sfi_gguf.chat.messages import checked_messages
from sfi_gguf.chat.options import checked
from sfi_gguf.chat.prompt.template import Template
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights

TEMPLATES = "vendor/llama.cpp/models/templates"
QWEN3 = "Qwen-Qwen3-0.6B"
BOS, EOS, FIRST_BYTE = 1, 2, 3
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name"}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}

_CONTROL = re.compile(r"<[|｜][^<>\s'\"{}]+[|｜]>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>")
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response)>")


def write_model(path, source, *, keys=(), add_space=False):
    """`keys` are further metadata. A `source` of None writes no template."""
    kind = gguf.TokenType
    tokens = {"<unk>": kind.UNKNOWN, "<s>": kind.CONTROL, "</s>": kind.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)} | {"▁": kind.NORMAL}
    tokens |= dict.fromkeys(_CONTROL.findall(source or ""), kind.CONTROL)
    tokens |= dict.fromkeys(_ADDED.findall(source or ""), kind.USER_DEFINED)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_block_count(1)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types([int(kind) for kind in tokens.values()])
    writer.add_add_space_prefix(add_space)
    if source is not None:
        writer.add_chat_template(source)
    for key, value in dict(keys).items():
        (writer.add_float32 if isinstance(value, float) else writer.add_int32)(key, value)
    shapes = {"token_embd": (len(tokens), 32), "output_norm": 32, "blk.0.attn_norm": 32, "blk.0.ffn_norm": 32}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (32, 32)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Chat:
    """A model and its template, with a context that has logits."""

    def __init__(self, path, source=None, n_ctx=256):
        self.weights = Weights(path)
        self.template = Template(self.weights, source)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = n_ctx
        params.n_threads = params.n_threads_batch = 1
        with backend.logged():
            self.ctx = llama_cpp.llama_init_from_model(self.weights.model, params)

    def close(self):
        with backend.logged():
            llama_cpp.llama_free(self.ctx)
        self.template.close()
        self.weights.close()

    def render(self, messages=HELLO, **options):
        return self.template.render(checked_messages(messages), checked(options))

    def shown(self, messages=HELLO, **options):
        return self.weights.text(self.render(messages, **options).tokens).decode()

    def specials(self, messages=HELLO, **options):
        return [token for token in self.render(messages, **options).tokens if self.weights.is_special(token)]

    def tokens(self, text):
        return self.weights.tokenize(text, special=True)

    def feed(self, reply, *, complete=True, prompt=None, **options):
        """The pieces of a reply, given as text or tokens."""
        writer, pieces = (prompt or self.render(**options)).writer(), []
        for token in self.tokens(reply) if isinstance(reply, str) else reply:
            pieces += writer.feed(token)
            if writer.stopped:
                break
        return pieces + writer.finish(complete)

    def decode(self, tokens):
        """Returns the logits, which a test may overwrite."""
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        with backend.logged():
            assert llama_cpp.llama_decode(self.ctx, llama_cpp.llama_batch_get_one(array, len(tokens))) == 0
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.ctx, -1), (self.weights.n_vocab,))

    def clear(self):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.ctx), True)

    def play(self, wish, *, prompt=None, limit=400, **options):
        """The pieces of a reply by a model that prefers the tokens of `wish(reply so far)`, or of a fixed text.

        Where it is refused it would rather end or close something, else takes a special token, else any.
        `written` is then the reply as it was sampled.
        """
        self.clear()
        logits = self.decode([BOS])
        writer = (prompt or self.render(**{"temperature": 0} | options)).writer()
        random, reply, pieces = np.random.default_rng(0), b"", []
        closers, avoided = self.tokens('"}]'), [*self.tokens(" \n\t"), *range(FIRST_BYTE + 128, FIRST_BYTE + 256)]
        for _ in range(limit):
            logits[:] = random.random(len(logits))
            logits[FIRST_BYTE + 257 :] += 1
            logits[closers] += 3
            logits[EOS] = 5
            logits[avoided] = -3
            whole = (wish(reply.decode(errors="ignore")) if callable(wish) else wish).encode()
            if whole.startswith(reply):
                logits[self._next(whole[len(reply) :])] = 100
            token = writer.sample(self.ctx)
            if self.weights.is_end(token):
                return pieces + writer.finish(True)
            reply += self.weights.piece(token)
            self.written = reply.decode(errors="replace")
            pieces += writer.feed(token)
        return pieces + writer.finish(False)

    def _next(self, wanted):
        if wanted[:1] >= b"\x80":
            return FIRST_BYTE + wanted[0]
        return self.tokens(wanted[:64].decode(errors="ignore"))[0] if wanted else EOS


@contextmanager
def chats(folder, upstream):
    """The `scripted` fixture."""
    opened = {}

    def chat(template, **options):
        key = (template, repr(options))
        if key not in opened:
            if template and "{" not in template:
                template = (upstream / TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
            opened[key] = Chat(write_model(folder / f"{len(opened)}.gguf", template, **options))
        return opened[key]

    yield chat
    for each in opened.values():
        each.close()


def joined(pieces):
    """(reasoning, text, [(name, arguments)])"""
    reasoning, text = ("".join(piece.text for piece in pieces if type(piece) is kind) for kind in (Reasoning, Text))
    return reasoning, text, [(call.name, json.loads(call.arguments)) for call in pieces if type(call) is ToolCall]
