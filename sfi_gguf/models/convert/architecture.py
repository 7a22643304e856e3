"""What a config.json means in GGUF: its keys, its tensors and its RoPE."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

from sfi_gguf.models.metadata import MAX_LAYERS


class Unsupported(Exception):
    """The checkpoint needs something that the converter does not do. The message says what."""


@dataclass(frozen=True)
class Weight:
    source: str
    target: str
    shape: tuple[int, ...]
    rotary: bool = False
    part: int = 0  # of the `n_parts` weights that lie one after another in the source
    n_parts: int = 1


class Architecture:
    """Llama's, from which the others differ little."""

    name = "llama"

    def __init__(self, config: dict[str, Any]) -> None:
        for key in ("quantization_config", "attention_bias", "mlp_bias", "rope_interleaved"):
            if config.get(key):
                raise Unsupported(f"its config sets {key}")
        if config.get("hidden_act", "silu") != "silu":
            raise Unsupported(f"its activation is {config['hidden_act']}")
        self.n_layers = int(config["num_hidden_layers"])
        if not 0 < self.n_layers <= MAX_LAYERS:
            raise Unsupported(f"it has {self.n_layers} layers, and llama.cpp takes 1 to {MAX_LAYERS}")
        self.n_vocab = int(config["vocab_size"])
        self.n_trained = int(config["max_position_embeddings"])
        self.width = int(config["hidden_size"])
        self.feed_forward = int(config["intermediate_size"])
        self.n_heads = int(config["num_attention_heads"])
        self.n_kv_heads = int(config.get("num_key_value_heads") or self.n_heads)
        self.head_size = int(config.get("head_dim") or self.width // self.n_heads)
        self.norm_eps = float(config.get("rms_norm_eps", 1e-6))
        self.tied = bool(config.get("tie_word_embeddings"))
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}  # transformers 5, then 4
        self.rope_base = float(rope.get("rope_theta") or config.get("rope_theta") or 10000)
        self.rope_divisors = self._rope_divisors(rope)

    def write_keys(self, writer: GGUFWriter) -> None:
        writer.add_block_count(self.n_layers)
        writer.add_context_length(self.n_trained)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.n_heads)
        writer.add_head_count_kv(self.n_kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.norm_eps)
        writer.add_rope_freq_base(self.rope_base)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_vocab_size(self.n_vocab)

    def weights(self) -> Iterator[Weight]:
        width = self.width
        queries, keys = self.n_heads * self.head_size, self.n_kv_heads * self.head_size
        layer = [
            Weight("input_layernorm", "attn_norm", (width,)),
            Weight("self_attn.q_proj", "attn_q", (queries, width), rotary=True),
            Weight("self_attn.k_proj", "attn_k", (keys, width), rotary=True),
            Weight("self_attn.v_proj", "attn_v", (keys, width)),
            Weight("self_attn.o_proj", "attn_output", (width, queries)),
            Weight("post_attention_layernorm", "ffn_norm", (width,)),
            *self._feed_forward_weights(width, self.feed_forward),
        ]
        yield Weight("model.embed_tokens.weight", "token_embd.weight", (self.n_vocab, width))
        for i in range(self.n_layers):
            for w in layer:
                yield replace(w, source=f"model.layers.{i}.{w.source}.weight", target=f"blk.{i}.{w.target}.weight")
        yield Weight("model.norm.weight", "output_norm.weight", (width,))
        if not self.tied:
            yield Weight("lm_head.weight", "output.weight", (self.n_vocab, width))

    def _feed_forward_weights(self, width: int, hidden: int) -> Iterator[Weight]:
        yield Weight("mlp.gate_proj", "ffn_gate", (hidden, width))
        yield Weight("mlp.up_proj", "ffn_up", (hidden, width))
        yield Weight("mlp.down_proj", "ffn_down", (width, hidden))

    def _rope_divisors(self, rope: dict[str, Any]) -> NDArray[np.float32] | None:
        """What llama.cpp divides each RoPE frequency by: 1 for short waves, `factor` for long ones."""
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if kind == "default":
            return None
        if (self.name, kind) != ("llama", "llama3"):
            raise Unsupported(f"its RoPE scaling is {kind}")
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)


class SmolLm3(Architecture):
    """Every fourth layer has no RoPE. llama.cpp takes that from the name, whatever the file says."""

    name = "smollm3"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__({"tie_word_embeddings": True} | config)
        interval = config.get("no_rope_layer_interval", 4)
        rotates = config.get("no_rope_layers") or [(i + 1) % interval for i in range(self.n_layers)]
        if any(bool(rotates[i]) != bool((i + 1) % 4) for i in range(self.n_layers)):
            raise Unsupported("its layers without RoPE are not every fourth")
        if config.get("use_sliding_window"):
            raise Unsupported("its config sets use_sliding_window")


class Granite(Architecture):
    """Granite 4 without Mamba layers or experts: four multipliers, and the gate in one tensor with the up product."""

    name = "granite"

    def __init__(self, config: dict[str, Any]) -> None:
        if set(config.get("layer_types") or ["mamba"]) != {"attention"}:
            raise Unsupported("it has Mamba layers")
        if config.get("num_local_experts"):
            raise Unsupported("it has experts")
        if config.get("position_embedding_type") != "rope":
            raise Unsupported("it has no RoPE")
        super().__init__(config | {"intermediate_size": config["shared_intermediate_size"]})
        names = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
        self._scales = [float(config.get(name, 1)) for name in names]

    def write_keys(self, writer: GGUFWriter) -> None:
        super().write_keys(writer)
        attention, embedding, residual, logits = self._scales
        writer.add_attention_scale(attention)
        writer.add_embedding_scale(embedding)
        writer.add_residual_scale(residual)
        writer.add_logit_scale(logits)
        writer.add_rope_scaling_finetuned(True)  # llama.cpp's switch for RoPE in this family

    def _feed_forward_weights(self, width: int, hidden: int) -> Iterator[Weight]:
        yield Weight("shared_mlp.input_linear", "ffn_gate", (hidden, width), part=0, n_parts=2)
        yield Weight("shared_mlp.input_linear", "ffn_up", (hidden, width), part=1, n_parts=2)
        yield Weight("shared_mlp.output_linear", "ffn_down", (width, hidden))


class SmolVlm(Architecture):
    """Llama's, beside an encoder of pictures."""

    def __init__(self, config: dict[str, Any]) -> None:
        if (text := config["text_config"]).get("model_type", "llama") != "llama":
            raise Unsupported(f"its language model is {text['model_type']}")
        super().__init__(
            {"num_attention_heads": 32} | text | {"tie_word_embeddings": config.get("tie_word_embeddings")}
        )

    def weights(self) -> Iterator[Weight]:
        return (replace(w, source=w.source.replace("model.", "model.text_model.", 1)) for w in super().weights())


_BY_CLASS = {
    "LlamaForCausalLM": Architecture,
    "LLaMAForCausalLM": Architecture,
    "SmolLM3ForCausalLM": SmolLm3,
    "GraniteMoeHybridForCausalLM": Granite,
    "Idefics3ForConditionalGeneration": SmolVlm,
}


def architecture_of(config: dict[str, Any]) -> Architecture:
    found = (config.get("architectures") or [config.get("model_type")])[0]
    if found not in _BY_CLASS:
        raise Unsupported(f"its architecture is {found}, and only Llama, SmolLM3, SmolVLM and dense Granite 4 convert")
    return _BY_CLASS[found](config)
