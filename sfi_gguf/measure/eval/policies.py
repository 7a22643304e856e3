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
        "paper-matched": _paper_within(SfiConfig(), depth),
        "paper-cut": _paper_within(_cut(depth), depth),
    }
    return [Policy(name, configs[name])]


def _cut(depth: int) -> SfiConfig:
    """The default, with its budget cut to the share of `depth` that it has of 32k."""
    default = SfiConfig()
    if depth >= _CLAIMED_DEPTH:
        return default
    budget = default.budget(_CLAIMED_DEPTH) * depth // _CLAIMED_DEPTH
    recent, echo = min(default.recent, budget // 4), min(default.echo, budget // 4)
    scout = (budget - default.sink - recent - echo) // 2  # a scouted row counts twice
    return replace(default, recent=recent, echo=echo, scout=max(scout, 1))


def _paper_within(ours: SfiConfig, depth: int) -> SfiConfig:
    """The published method with the whole of our budget, so that it reads no fewer rows."""
    selected = max(ours.budget(depth) - ours.sink - ours.recent, ours.echo + ours.scout)
    return replace(SfiConfig.paper(), recent=ours.recent, min_selected=selected, max_selected=selected)
