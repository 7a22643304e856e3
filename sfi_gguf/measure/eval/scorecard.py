"""Collects what an evaluation observes, and turns it into a report and a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from tabulate import tabulate

from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.measure.eval.estimates import Estimate, bootstrap, proportion

WORST_KL = "KL on the worst value"
WORST_REPLY = "that KL in the worst reply"
AGAINST_DENSE = "tokens against dense"  # starts a measure whose values are pairs of counts

_RUN = 25  # consecutive tokens that count as one sample in an interval

Groups = list[Sequence[Any]]


def _estimate(measure: str, groups: Groups) -> Estimate:
    shares = ("exact match", "where dense is right", "replies that loop", "first source", "any source")
    if measure in shares or measure.startswith(("found:", "right:", "listed:", "ended:", "same ")):
        return proportion([hit for group in groups for hit in group], len(groups))
    if measure.startswith(AGAINST_DENSE):
        return bootstrap(groups, lambda pairs: np.divide(*pairs.sum(axis=0)))
    statistics: dict[str, Any] = {"p99 KL": partial(np.percentile, q=99), WORST_KL: np.max, WORST_REPLY: np.max}
    return bootstrap(groups, statistics.get(measure, np.mean))


class Scorecard:
    def __init__(self) -> None:
        # task -> measure -> policy -> groups of values
        self._values: dict[str, dict[str, dict[str, Groups]]] = defaultdict(lambda: defaultdict(dict))
        self._groups: dict[tuple[object, ...], list[object]] = {}
        self._costs: dict[tuple[str, str], SfiStats] = defaultdict(SfiStats)

    def add(self, task: str, measure: str, policy: str, values: Sequence[Any]) -> None:
        """The values of one case."""
        by_policy = self._values[task][measure]  # rows keep their order, whichever has values first
        if len(values):
            by_policy.setdefault(policy, []).append(values)

    def add_to(self, group: object, task: str, measure: str, policy: str, value: object) -> None:
        """One of several cases that are not independent of each other."""
        if values := self._groups.get((group, task, measure, policy)):
            values.append(value)
        else:
            self.add(task, measure, policy, self._groups.setdefault((group, task, measure, policy), [value]))

    def add_tokens(self, task: str, measure: str, policy: str, values: Sequence[Any]) -> None:
        """A value for each token of a long run."""
        for start in range(0, max(len(values), 1), _RUN):
            self.add(task, measure, policy, values[start : start + _RUN])

    def add_cost(self, task: str, policy: str, stats: SfiStats) -> None:
        self._costs[task, policy] += stats

    def total(self, task: str, measure: str, policy: str) -> int:
        return sum(map(sum, self._values.get(task, {}).get(measure, {}).get(policy, [])))

    def results(self) -> list[dict[str, Any]]:
        results = []
        for task, measures in self._values.items():
            for measure, by_policy in measures.items():
                values = {policy: asdict(_estimate(measure, groups)) for policy, groups in by_policy.items()}
                if values:
                    results.append({"task": task, "measure": measure, "policies": values})
            shares = {
                policy: {"value": cost.rows_read_share, "n": cost.fast_steps + cost.slow_steps + cost.dense_steps}
                for (of, policy), cost in self._costs.items()
                if of == task and cost.rows_total
            }
            results += [{"task": task, "measure": "rows read", "policies": shares}] * bool(shares)
        return results


def render(report: dict[str, Any]) -> str:
    def cell(measure: str, estimate: dict[str, Any] | None) -> str:
        if estimate is None:
            return ""
        if measure in (WORST_KL, WORST_REPLY):
            return "{value:.4f}".format(**estimate)
        if "KL" in measure:
            return "{value:.4f} ({low:.4f}-{high:.4f})".format(**estimate)
        if measure.startswith(AGAINST_DENSE):
            return "{value:.2f} ({low:.2f}-{high:.2f})".format(**estimate)
        if measure.startswith(("tokens:", "seconds:")):
            return "{value:,.0f} ({low:,.0f}-{high:,.0f})".format(**estimate)
        if measure.endswith(("rows read", "on fast steps", "text in loops")):
            return "{value:.0%}".format(**estimate)
        return "{:.1f}% ({:.0f}-{:.0f})".format(*(100 * estimate[key] for key in ("value", "low", "high")))

    rows = [["task", "measure", "n", *report["policies"]]]
    task = None
    for result in report["results"]:
        n = max((estimate.get("n", 0) for estimate in result["policies"].values()), default=0)
        cells = [cell(result["measure"], result["policies"].get(policy)) for policy in report["policies"]]
        rows.append([result["task"] if result["task"] != task else "", result["measure"], str(n or ""), *cells])
        task = result["task"]
    title = f"{report['model']} at {report['depth']:,} tokens, seed {report['seed']}"
    title += "" if report["complete"] else ", stopped early"
    table = tabulate(rows, "firstrow", stralign="right", colalign=["left", "left"], disable_numparse=True)
    units = "KL is from dense attention, in nats; intervals" if "dense" in report["policies"] else "Intervals"
    return f"{title}. {units} are 95%.\n\n{table}"
