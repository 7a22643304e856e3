"""The configurations that an evaluation sets side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sfi_gguf.policy import SfiConfig

_CLAIMED_DEPTH = 32768  # where the README quotes the speed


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
AT_ANY_DEPTH = {
    "paper": SfiConfig.paper(),
    "default": SfiConfig(),
    "fast": SfiConfig.fast(),
    "no-sparse-reading": SfiConfig(sparse_reading=False),
    "no-scout": SfiConfig(scout=0),
    "no-echo": SfiConfig(echo=0),
    "no-look-ahead": SfiConfig(scout=0, look_ahead=0),
    "no-prompt-pool": SfiConfig(scout=0, pool=0),
    "no-reply-pool": SfiConfig(scout=0, queries=1),
}


def named(name: str, depth: int) -> list[Policy]:
    """See `sfi-gguf eval --help`. A quantized cache has its own dense column, to tell its loss from SFI's."""
    if name in ("q8_0", "q4_0"):
        return [Policy(f"dense, {name}", SfiConfig.dense(), name), Policy(f"default, {name}", SfiConfig(), name)]
    configs = {
        **AT_ANY_DEPTH,
        "cut": _cut(depth),
        "paper-matched": _paper_within(SfiConfig()),
        "paper-cut": _paper_within(_cut(depth)),
    }
    return [Policy(name, configs[name])]


def _cut(depth: int) -> SfiConfig:
    """The default, with each of its limits cut to the share of `depth` that it has of 32k."""
    default = SfiConfig()
    recent, echo, scout = (max(n * depth // _CLAIMED_DEPTH, 1) for n in (default.recent, default.echo, default.scout))
    return replace(default, recent=recent, echo=min(echo, default.echo), scout=scout)


def _paper_within(ours: SfiConfig) -> SfiConfig:
    """The published method with as many rows as ours may read at most."""
    selected = ours.echo + ours.scout
    return replace(SfiConfig.paper(), recent=ours.recent, min_selected=selected, max_selected=selected)
