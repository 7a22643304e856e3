"""Tiny random-weight GGUF models of the families we accept, and of some that we decline.

Weights keep activations near 1 and attention logits at a spread of 2.5, so that the output depends on which far rows
are read, while rounding errors stay small. Shapes are NumPy's: (outputs, inputs).
"""

import string
from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf
import numpy as np

LOGIT_SPREAD = 2.5
WINDOW = 64

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["the", "The", "a", "and", "of", "is", "in", "cat", "dog", "sat", "ran", "red", "key", "Hello", "world"]

_CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
# SentencePiece reaches a word by merging, so its prefixes are pieces too.
_PREFIXES = sorted({"▁" + word[:n] for word in WORDS for n in range(len(word) + 1)})
_TEXT = [*string.ascii_letters, *string.digits, *string.punctuation, "。", '."', *_PREFIXES]
_TOKENS = [
    ("<unk>", gguf.TokenType.UNKNOWN),
    *((piece, gguf.TokenType.CONTROL) for piece in _CONTROL),
    *((f"<0x{byte:02X}>", gguf.TokenType.BYTE) for byte in range(256)),
    *((piece, gguf.TokenType.NORMAL) for piece in _TEXT),
]
PIECES = [piece for piece, _ in _TOKENS]
N_VOCAB = len(PIECES)
CYCLE = list(range(N_VOCAB - len(_TEXT), N_VOCAB))  # what a wired model writes, round and round


@dataclass(frozen=True)
class Spec:
    """One model. Every field can be overridden in `write_model`."""

    arch: str
    mixers: tuple = ("attention", "attention")  # one for each layer
    ffn: str = "gated"
    head_size: int = 64
    n_head: int = 4
    n_head_kv: int = 2
    n_embd: int = 0  # 0: n_head * head_size
    n_ff: int = 128
    traits: str = ""  # words that the tensor tables below test for
    keys: dict = field(default_factory=dict)  # further metadata, without the architecture's prefix


# Every expert is used: a router's near-tie would turn a rounding error into a different output.
_N_EXPERT = 2
_EXPERTS = {"expert_count": _N_EXPERT, "expert_used_count": _N_EXPERT, "expert_feed_forward_length": 64}
_WINDOWED = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}  # odd layers are global
_SHARED_KV = _WINDOWED | {
    "attention.sliding_window_pattern": [True, False] * 2,
    "attention.shared_kv_layers": 2,
    "attention.key_length_swa": 64,
    "attention.value_length_swa": 64,
    "embedding_length_per_layer_input": 0,
}
_FOUR = ("attention",) * 4
_CONV, _STATE, _RANK, _ROPE = 4, 32, 64, 32
_SSM = {"ssm.conv_kernel": _CONV, "ssm.state_size": _STATE, "ssm.time_step_rank": 2}
_DELTA = _SSM | {"ssm.inner_size": 2 * _STATE, "ssm.group_count": 1, "full_attention_interval": 2}
_MROPE = {"rope.dimension_count": _ROPE, "rope.dimension_sections": [6, 5, 5, 0]}
_MLA = {
    "attention.q_lora_rank": 0,
    "attention.kv_lora_rank": _RANK,
    "attention.key_length": _RANK + _ROPE,
    "attention.value_length": _RANK,
    "attention.key_length_mla": 64 + _ROPE,
    "attention.value_length_mla": 64,
    "rope.dimension_count": _ROPE,
    "leading_dense_block_count": 2,
    "expert_shared_count": 1,
}

FAMILIES = {
    "llama": Spec("llama"),
    "mistral": Spec("llama", n_head=8, n_embd=192, keys={"rope.freq_base": 1e6}),  # as NeMo: heads wider than the model
    "qwen2": Spec("qwen2", n_head=6, traits="qkv_bias"),
    "qwen3": Spec("qwen3", n_embd=128, traits="qk_norm"),
    "qwen3moe": Spec("qwen3moe", ffn="experts", n_ff=64, traits="qk_norm", keys=_EXPERTS),
    "phi3": Spec("phi3", ffn="fused", head_size=96, traits="fused_qkv"),
    "gemma2": Spec("gemma2", _FOUR, traits="gemma tied", keys=_WINDOWED | {"attn_logit_softcapping": 5.0}),
    "gemma3": Spec("gemma3", _FOUR, n_head_kv=1, traits="gemma qk_norm", keys=_WINDOWED),
    "gemma4": Spec("gemma4", _FOUR, n_head_kv=1, traits="gemma qk_norm rope_freqs unscaled", keys=_SHARED_KV),
    "gpt-oss": Spec("gpt-oss", _FOUR, "experts", n_ff=64, traits="qkv_bias bias sinks post", keys=_WINDOWED | _EXPERTS),
    "qwen35": Spec("qwen35", ("delta", "attention") * 2, traits="qk_norm q_gate post", keys=_DELTA | _MROPE),
    "lfm2": Spec("lfm2", ("conv", "attention") * 2, traits="qk_norm", keys={"shortconv.l_cache": _CONV}),
}
DECLINED = {
    "deepseek2": Spec("deepseek2", ("mla", "mla"), n_head_kv=1, keys=_MLA | _EXPERTS),
    "bloom": Spec("bloom", ffn="plain", n_head_kv=4, traits="fused_qkv qkv_bias bias layer_norm"),
    "mamba": Spec("mamba", ("mamba", "mamba"), "none", n_embd=64, keys=_SSM | {"ssm.inner_size": 128}),
}
_EXACT_DELTA = FAMILIES["qwen35"].keys | {"ssm.time_step_rank": 8, "ssm.inner_size": 8 * _STATE}  # whole strips of rows
_WITH_HEAD = replace(FAMILIES["qwen35"], keys=_EXACT_DELTA | {"nextn_predict_layers": 1})
DRAFTING = {
    "hybrid": replace(FAMILIES["qwen35"], keys=_EXACT_DELTA),
    "mtp": replace(_WITH_HEAD, traits=f"{_WITH_HEAD.traits} head"),
    "wired-mtp": replace(_WITH_HEAD, traits=f"{_WITH_HEAD.traits} head wired"),
    "wired": Spec("llama", _FOUR, traits="wired"),
    "wired-eagle": Spec("eagle3", ("attention",), keys={"target_layers": [0, 1, 2], "target_hidden_size": 256}),
}


class _Tensors(dict):
    """Collects one model's tensors. There is a method for each of Spec's mixers."""

    def __init__(self, spec, seed):
        super().__init__()
        self.spec, self.traits, self.rng = spec, spec.traits.split(), np.random.default_rng(seed)
        self.width = spec.n_embd or spec.n_head * spec.head_size
        self.prefix = ""

    def put(self, name, *shape, mean=0.0, std=0.1):
        self[self.prefix + name] = mean + np.float32(std) * self.rng.standard_normal(shape, np.float32)

    def linear(self, name, *shape, gain=1.0, bias=False):
        self.put(f"{name}.weight", *shape, std=gain / np.sqrt(shape[-1]))
        if bias:
            self.put(f"{name}.bias", *shape[:-1])

    def norm(self, name, size=None, gain=1.0):
        self.put(f"{name}.weight", size or self.width, mean=gain, std=0.05 * gain)
        if "layer_norm" in self.traits:
            self.put(f"{name}.bias", size or self.width)

    def model(self):
        gemma = "gemma" in self.traits
        self.put("token_embd.weight", N_VOCAB, self.width, std=self.width**-0.5 if gemma else 1.0)
        if "layer_norm" in self.traits:
            self.norm("token_embd_norm")
        if "rope_freqs" in self.traits:
            self["rope_freqs.weight"] = np.ones(self.spec.head_size // 2, np.float32)
        final_norm = "token_embd_norm" if self.spec.arch == "lfm2" else "output_norm"
        self.norm(final_norm)
        if "tied" in self.traits:
            # Without mixed signs, a tied head only ever predicts the token that it was fed.
            self[f"{final_norm}.weight"][::2] *= -1
        else:
            self.linear("output", N_VOCAB, self.width)
        # Greedy decoding then neither stops early nor writes broken UTF-8.
        self["token_embd.weight" if "tied" in self.traits else "output.weight"][: -len(_TEXT)] *= 0.3
        for layer, mixer in enumerate(self.spec.mixers):
            self.prefix = f"blk.{layer}."
            self.norm("attn_norm")
            getattr(self, mixer)()
            if "unscaled" in self.traits:  # the architecture leaves out 1 / sqrt(head size)
                self[self.prefix + "attn_q_norm.weight"] *= self.spec.head_size**-0.5
            if self.spec.ffn != "none":
                self.feed_forward()
            if gemma:
                self.norm("post_attention_norm", gain=0.25)
                self.norm("post_ffw_norm", gain=0.25)
        if "head" in self.traits:
            self.head()
        return self

    def head(self):
        """For multi-token prediction: one more layer."""
        self.prefix = f"blk.{len(self.spec.mixers)}."
        self.linear("nextn.eh_proj", self.width, 2 * self.width)
        for name in ("attn_norm", "nextn.enorm", "nextn.hnorm"):
            self.norm(name)
        self.attention()
        self.feed_forward()

    def wire(self):
        """Each of CYCLE's tokens is followed by the next. A head knows that only from the model's hidden state."""
        n, shift = len(CYCLE), np.roll(np.eye(len(CYCLE), dtype=np.float32), 1, axis=0)
        self["token_embd.weight"][CYCLE] = 40 * np.eye(n, self.width)
        self["output.weight"] *= 0.01
        self["output.weight"][CYCLE, :n] = shift
        for name, tensor in self.items():
            if name.endswith(("eh_proj.weight", "fc.weight")):
                tensor[:] = 0
                tensor[:n, self.width : self.width + n] = 4 * shift
        return self

    def eagle(self):
        """An EAGLE-3 head that takes its embeddings from the model."""
        self.linear("fc", self.width, 3 * self.width)
        self.put("token_embd.weight", N_VOCAB, self.width)
        self.linear("output", N_VOCAB, self.width)
        self.norm("output_norm")
        self.prefix = "blk.0."
        for name in ("attn_norm", "attn_norm_2"):
            self.norm(name)
        self.attention()
        for name, heads in (("q", self.spec.n_head), ("k", self.spec.n_head_kv), ("v", self.spec.n_head_kv)):
            self.linear(f"attn_{name}", heads * self.spec.head_size, 2 * self.width)
        self.feed_forward()
        del self.wire()["token_embd.weight"]
        return self

    def attention(self):
        spec, gain, bias = self.spec, LOGIT_SPREAD**0.5, "qkv_bias" in self.traits
        q, kv = spec.n_head * spec.head_size, spec.n_head_kv * spec.head_size
        if "fused_qkv" in self.traits:
            self.linear("attn_qkv", q + 2 * kv, self.width, bias=bias)
            self[self.prefix + "attn_qkv.weight"][: q + kv] *= gain
        else:
            self.linear("attn_q", 2 * q if "q_gate" in self.traits else q, self.width, gain=gain, bias=bias)
            self.linear("attn_k", kv, self.width, gain=gain, bias=bias)
            self.linear("attn_v", kv, self.width, bias=bias)
        self.linear("attn_output", self.width, q, gain=0.6, bias="bias" in self.traits)
        if "qk_norm" in self.traits:
            self.norm("attn_q_norm", spec.head_size, gain)
            self.norm("attn_k_norm", spec.head_size, gain)
        if "sinks" in self.traits:
            # Near the log-sum-exp of a few hundred rows, so that the sink logit takes a real share.
            self.put("attn_sinks.weight", spec.n_head, mean=7.0, std=1.0)

    def mla(self):
        heads, size, gain = self.spec.n_head, self.spec.head_size, LOGIT_SPREAD**0.5
        self.linear("attn_q", heads * (size + _ROPE), self.width, gain=gain)
        self.linear("attn_kv_a_mqa", _RANK + _ROPE, self.width, gain=gain)
        self.norm("attn_kv_a_norm", _RANK)
        self.linear("attn_k_b", heads, _RANK, size, gain=gain)
        self.linear("attn_v_b", heads, size, _RANK)
        self.linear("attn_output", self.width, heads * size, gain=0.6)

    def delta(self):
        heads = self.spec.keys["ssm.time_step_rank"]
        values, channels = heads * _STATE, (2 + heads) * _STATE
        self.linear("attn_qkv", channels, self.width)
        self.linear("attn_gate", values, self.width)
        self.linear("ssm_conv1d", channels, _CONV)
        self.linear("ssm_alpha", heads, self.width)
        self.linear("ssm_beta", heads, self.width)
        self.put("ssm_dt.bias", heads)
        self.put("ssm_a", heads, mean=-0.1, std=0.01)
        self.norm("ssm_norm", _STATE)
        self.linear("ssm_out", self.width, values, gain=0.3)

    def conv(self):
        self.linear("shortconv.in_proj", 3 * self.width, self.width)
        self.linear("shortconv.conv", self.width, _CONV)
        self.linear("shortconv.out_proj", self.width, self.width, gain=0.2)

    def mamba(self):
        inner, rank = 2 * self.width, _SSM["ssm.time_step_rank"]
        self.linear("ssm_in", 2 * inner, self.width)
        self.linear("ssm_conv1d", inner, _CONV, bias=True)
        self.linear("ssm_x", rank + 2 * _STATE, inner)
        self.linear("ssm_dt", inner, rank, bias=True)
        self.put("ssm_a", inner, _STATE, mean=-0.1, std=0.01)
        self.put("ssm_d", inner, mean=1.0)
        self.linear("ssm_out", self.width, inner, gain=0.3)

    def feed_forward(self):
        kind, n_ff, bias = self.spec.ffn, self.spec.n_ff, "bias" in self.traits
        self.norm("post_attention_norm" if "post" in self.traits else "ffn_norm")
        suffix, experts = ("_exps", (_N_EXPERT,)) if kind == "experts" else ("", ())
        if experts:
            self.linear("ffn_gate_inp", _N_EXPERT, self.width, bias=bias)
        if kind in ("gated", "experts"):
            self.linear(f"ffn_gate{suffix}", *experts, n_ff, self.width, bias=bias)
        self.linear(f"ffn_up{suffix}", *experts, 2 * n_ff if kind == "fused" else n_ff, self.width, bias=bias)
        self.linear(f"ffn_down{suffix}", *experts, self.width, n_ff, gain=0.4, bias=bias)


def write_model(path, family, *, seed=0, n_ctx_train=4096, quantized=False, **overrides):
    """Write a model of one of FAMILIES or DECLINED. `overrides` replace fields of its Spec. `quantized` is Q8_0."""
    spec = replace((FAMILIES | DECLINED | DRAFTING)[family], **overrides)
    tensors = _Tensors(spec, seed).eagle() if spec.arch == "eagle3" else _Tensors(spec, seed).model()
    if "wired" in tensors.traits:
        tensors.wire()
    kv_heads = [0 if mixer == "conv" else spec.n_head_kv for mixer in spec.mixers]
    keys = {
        "context_length": n_ctx_train,
        "block_count": len(spec.mixers) + ("head" in tensors.traits),
        "embedding_length": tensors.width,
        "feed_forward_length": spec.n_ff,
        "attention.head_count": spec.n_head,
        "attention.head_count_kv": kv_heads if 0 in kv_heads else spec.n_head_kv,
        "attention.key_length": spec.head_size,
        "attention.value_length": spec.head_size,
        "attention.layer_norm_epsilon" if "layer_norm" in spec.traits else "attention.layer_norm_rms_epsilon": 1e-5,
    }
    writer = gguf.GGUFWriter(path, spec.arch)
    writer.add_name("tiny")  # upstream expects particular tokens from a model with "phi3" in its name
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (keys | spec.keys).items():
        adders[type(value)](f"{spec.arch}.{key}", value)
    writer.add_tokenizer_model("llama")
    # Our product takes only whole strips of 8 rows.
    tokens = _TOKENS + [(f"<unused{i}>", gguf.TokenType.UNUSED) for i in range(-N_VOCAB % 8 * quantized)]
    for name in tensors.keys() & {"token_embd.weight", "output.weight"}:
        tensors[name] = np.pad(tensors[name], [(0, len(tokens) - N_VOCAB), (0, 0)])
    writer.add_token_list([piece for piece, _ in tokens])
    writer.add_token_types([int(kind) for _, kind in tokens])
    writer.add_token_scores([float(len(piece)) for piece, _ in tokens])
    writer.add_unk_token_id(PIECES.index("<unk>"))
    writer.add_bos_token_id(PIECES.index("<s>"))
    writer.add_eos_token_id(PIECES.index("<|im_end|>"))
    writer.add_chat_template(CHAT_TEMPLATE)
    return _finish(writer, tensors, path, quantized)


def write_lora(path, model_path_family="llama", seed=1):
    """Write an adapter for the query and value projections of that family's model, as written with no overrides."""
    spec, rank = FAMILIES[model_path_family], 8
    adapter = _Tensors(spec, seed)
    for name, weight in _Tensors(spec, 0).model().items():
        if name.endswith(("attn_q.weight", "attn_v.weight", "attn_qkv.weight")):
            outputs, inputs = weight.shape
            adapter.put(f"{name}.lora_a", rank, inputs, std=inputs**-0.5)
            adapter.put(f"{name}.lora_b", outputs, rank, std=0.5 * rank**-0.5)
    writer = gguf.GGUFWriter(path, spec.arch)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    return _finish(writer, adapter, path)


def write_encoder(path, n_positions, pooling=None):
    """A BERT of one layer. It has no KV cache, and a weight for each position that it can read."""
    width, rng = 64, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "bert")
    sizes = {"context_length": n_positions, "block_count": 1, "embedding_length": width, "feed_forward_length": width}
    for key, value in {**sizes, "attention.head_count": 2}.items():
        writer.add_uint32(f"bert.{key}", value)
    if pooling:
        writer.add_uint32("bert.pooling_type", pooling)
    writer.add_layer_norm_eps(1e-5)
    writer.add_causal_attention(False)
    writer.add_token_type_count(1)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(PIECES)
    writer.add_token_types([int(kind) for _, kind in _TOKENS])
    writer.add_token_scores([float(len(piece)) for piece in PIECES])
    rows = {"token_embd": N_VOCAB, "position_embd": n_positions}
    rows |= {f"blk.0.{name}": width for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")}
    tensors = {f"{name}.weight": rng.standard_normal((n, width), np.float32) / 8 for name, n in rows.items()}
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        tensors |= {f"{name}.weight": np.ones(width, np.float32), f"{name}.bias": np.zeros(width, np.float32)}
    return _finish(writer, tensors, path)


def _finish(writer, tensors, path, quantized=False):
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in tensors.items():
        if quantized and tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and name.endswith(".weight"):
            writer.add_tensor(name, gguf.quants.quantize(tensor, q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)
