"""SmolVLM's encoder of pictures as a projector in GGUF: SigLIP, and one product that merges its patches."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gguf import GGMLQuantizationType as Kind
from gguf import GGUFWriter, VisionProjectorType

from sfi_gguf.models.convert.architecture import Unsupported, Weight

_SIGLIP = {"hidden_size": 1152, "intermediate_size": 3072, "num_attention_heads": 16, "num_hidden_layers": 12}


class Encoder:
    def __init__(self, config: dict[str, Any], preprocessor: dict[str, Any], n_outputs: int) -> None:
        vision = _SIGLIP | config["vision_config"]
        if vision.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
            raise Unsupported(f"its encoder's activation is {vision['hidden_act']}")
        self._width, self._hidden, self._n_heads, self._n_layers = (int(vision[key]) for key in _SIGLIP)
        self._side, self._patch = int(vision["image_size"]), int(vision["patch_size"])
        self._norm_eps = float(vision.get("layer_norm_eps", 1e-6))
        self._merged = int(config.get("scale_factor", 2))
        self._longest = int(preprocessor["size"]["longest_edge"])
        self._mean, self._deviation = ([float(x) for x in preprocessor[key]] for key in ("image_mean", "image_std"))
        self._n_outputs = n_outputs

    def write_keys(self, writer: GGUFWriter) -> None:
        writer.add_type("mmproj")
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(VisionProjectorType.IDEFICS3)
        writer.add_vision_block_count(self._n_layers)
        writer.add_vision_embedding_length(self._width)
        writer.add_vision_feed_forward_length(self._hidden)
        writer.add_vision_head_count(self._n_heads)
        writer.add_vision_attention_layernorm_eps(self._norm_eps)
        writer.add_vision_use_gelu(True)
        writer.add_vision_image_size(self._side)
        writer.add_vision_patch_size(self._patch)
        writer.add_uint32("clip.vision.preproc_image_size", self._longest)
        writer.add_vision_image_mean(self._mean)
        writer.add_vision_image_std(self._deviation)
        writer.add_vision_projector_scale_factor(self._merged)
        writer.add_vision_projection_dim(self._n_outputs)

    def kinds(self) -> dict[Weight, Kind]:
        """Its products are in 8 bits, whatever the model's are."""

        def kind_of(weight: Weight) -> Kind:
            if len(weight.shape) != 2 or "embd" in weight.target:
                return Kind.F32
            return Kind.F16 if weight.shape[1] % 32 else Kind.Q8_0

        return {weight: kind_of(weight) for weight in self._weights()}

    def _weights(self) -> Iterator[Weight]:
        width, square = self._width, (self._width, self._width)
        layer = [
            Weight("layer_norm1", "ln1", (width,)),
            *(Weight(f"self_attn.{name}_proj", f"attn_{name}", square) for name in ("q", "k", "v", "out")),
            Weight("layer_norm2", "ln2", (width,)),
            Weight("mlp.fc1", "ffn_up", (self._hidden, width)),
            Weight("mlp.fc2", "ffn_down", (width, self._hidden)),
        ]
        biased = [Weight("embeddings.patch_embedding", "patch_embd", (width, 3, self._patch, self._patch))]
        for i in range(self._n_layers):
            biased += [replace(w, source=f"encoder.layers.{i}.{w.source}", target=f"blk.{i}.{w.target}") for w in layer]
        for w in [*biased, Weight("post_layernorm", "post_ln", (width,))]:
            yield Weight(f"model.vision_model.{w.source}.weight", f"v.{w.target}.weight", w.shape)
            yield Weight(f"model.vision_model.{w.source}.bias", f"v.{w.target}.bias", w.shape[:1])
        positions = (self._side // self._patch) ** 2, width
        yield Weight("model.vision_model.embeddings.position_embedding.weight", "v.position_embd.weight", positions)
        merging = self._n_outputs, width * self._merged**2
        yield Weight("model.connector.modality_projection.proj.weight", "mm.model.fc.weight", merging)
