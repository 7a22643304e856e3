"""`sfi-gguf eval`, with more policies: the default without one of its parts, or with less to read.

no-echo is the default without echo. no-look-ahead, no-prompt-pool and no-reply-pool each take a part from no-scout, so
compare them with that. cut may read the share of the rows that the default may read at 32k, so that a short document
stands in for a long one. paper-cut gives the published method as many rows as cut.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace

from sfi_gguf import SfiConfig
from sfi_gguf.cli import eval as eval_command
from sfi_gguf.measure.eval import policies

CLAIMED_DEPTH = 32768  # where the README quotes the speed


def cut(depth: int) -> SfiConfig:
    """The default, with each of its limits cut to the share of `depth` that it has of 32k."""
    default = SfiConfig()
    recent, echo, scout = (max(n * depth // CLAIMED_DEPTH, 1) for n in (default.recent, default.echo, default.scout))
    return replace(default, recent=recent, echo=min(echo, default.echo), scout=scout)


def ablations(depth: int) -> dict[str, SfiConfig]:
    return {
        "cut": cut(depth),
        "paper-cut": policies.paper_within(cut(depth)),
        "no-echo": SfiConfig(echo=0),
        "no-look-ahead": SfiConfig(scout=0, look_ahead=0),
        "no-prompt-pool": SfiConfig(scout=0, pool=0),
        "no-reply-pool": SfiConfig(scout=0, queries=1),
    }


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    eval_command.add_arguments(parser, (*eval_command.POLICIES, *ablations(CLAIMED_DEPTH)))
    args = parser.parse_args(arguments)
    configs = ablations(args.depth)
    chosen: list[policies.Policy] = []
    for name in args.policies:
        chosen += [policies.Policy(name, configs[name])] if name in configs else policies.named(name)
    return eval_command.compare(args, tuple(chosen))


if __name__ == "__main__":
    sys.exit(main())
