"""Each head's best watched row, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest
import reference
from kernel_runner import DENSE, Step
from test_kernel import CASES, N_SINK, Layer, command, runner  # noqa: F401

# ruff: noqa: F811  the fixtures are imported

ROWS = 1100
NAMES = ["d96-g3-3threads", "d128-g4-4threads", "d256-g8-8threads", "softcap", "sink-logits", "q4_0"]


class WatchingLayer(Layer):
    watched = range(37, 701)

    def run(self, q, step=None, visible=None):
        step.watch_begin, step.watch_end = self.watched.start, self.watched.stop
        return super().run(q, step, visible)

    def check_peaks(self, q, visible):
        """visible: [KV heads][rows]"""
        n, options = visible.shape[-1], self.options
        x = reference.logits(q, self.k.values[:n], options["scale"], options["softcap"])[0]
        x[~np.repeat(visible, self.case.group, axis=0)] = -np.inf
        sinks = np.full(len(x), -np.inf) if options["sinks"] is None else options["sinks"]
        shares = reference.softmax(np.column_stack([x, sinks]))
        rows, found = self.runner.peaks["row"], self.runner.peaks["share"]
        assert all(row in self.watched for row in rows.tolist())
        np.testing.assert_allclose(found, shares[:, self.watched].max(axis=1), rtol=5e-3)
        np.testing.assert_allclose(found, shares[np.arange(len(x)), rows], rtol=5e-3)


@pytest.mark.parametrize("name", NAMES)
def test_every_kind_of_step_finds_its_peaks(runner, name):
    layer = WatchingLayer(runner, replace(CASES[name], rows=ROWS), codes=True)
    q, everything = layer.queries(), np.ones((layer.case.kv_heads, ROWS - 10), bool)
    layer.run(q, Step(kind=DENSE, n_rows=ROWS - 10))
    layer.check_peaks(q, everything)

    q = layer.queries()
    slow, selected = layer.slow(q, ROWS - 10, 45, n_scout=120)
    layer.check_peaks(q, everything)

    echo = sorted({*selected[0, :9], *layer.rng.integers(N_SINK, slow.recent_start, 30)})
    for n_rows in range(ROWS - 9, ROWS):
        q = layer.queries()
        layer.fast(q, slow, n_rows, echo)
        read = reference.fast_step_rows(n_rows, N_SINK, slow.recent_start, selected, echo)[0]
        read[:, : slow.recent_start] |= runner.found[:, : slow.recent_start]
        layer.check_peaks(q, read)


def test_a_step_that_reads_no_watched_row_has_no_peak(runner):
    layer = WatchingLayer(runner, CASES["d80-g2"])
    layer.run(layer.queries(), Step(kind=DENSE, n_rows=layer.watched.start))
    assert runner.peaks.tolist() == [(-1, 0.0)] * 4
