"""The configurations that an evaluation sets side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sfi_gguf.policy import SfiConfig


@dataclass(frozen=True)
class Policy:
    name: str
    config: SfiConfig
    kv_type: str = "f16"

    @property
    def cache(self) -> tuple[str, bool]:
        """Policies share a context, and its reading of a document, where this is the same."""
        return self.kv_type, self.config.reads_sparsely


DENSE = Policy("dense", SfiConfig.dense())


def paper_within(ours: SfiConfig) -> SfiConfig:
    """The published method with as many rows as ours may read at most."""
    selected = ours.echo + ours.scout
    return replace(SfiConfig.paper(), recent=ours.recent, min_selected=selected, max_selected=selected)


CONFIGS = {
    "paper": SfiConfig.paper(),
    "default": SfiConfig(),
    "fast": SfiConfig.fast(),
    "paper-matched": paper_within(SfiConfig()),
    "no-sparse-reading": SfiConfig(sparse_reading=False),
    "no-scout": SfiConfig(scout=0),
}


def named(name: str) -> list[Policy]:
    """See `sfi-gguf eval --help`. A quantized cache has its own dense column, to tell its loss from SFI's."""
    if name in ("q8_0", "q4_0"):
        return [Policy(f"dense, {name}", SfiConfig.dense(), name), Policy(f"default, {name}", SfiConfig(), name)]
    return [Policy(name, CONFIGS[name])]
