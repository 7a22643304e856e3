"""Each head's best watched row, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest
import reference
from kernel_runner import DENSE, Step
from test_kernel import CASES, N_SINK, Layer, command, runner  # noqa: F401
from test_scout import reference_scout

# ruff: noqa: F811  the fixtures are imported

ROWS = 1100
NAMES = ["d96-g3-3threads", "d128-g4-4threads", "d256-g8-8threads", "softcap", "sink-logits", "q4_0"]


class WatchingLayer(Layer):
    watched = range(37, 701)

    def run(self, q, step=None, visible=None):
        step.watch_begin, step.watch_end = self.watched.start, self.watched.stop
        return super().run(q, step, visible)

    def dense_shares(self, q, n_rows):
        options = self.options
        x = reference.logits(q, self.k.values[:n_rows], options["scale"], options["softcap"])[0]
        sinks = np.full(len(x), -np.inf) if options["sinks"] is None else options["sinks"]
        return reference.softmax(np.column_stack([x, sinks]))

    def check_peaks(self, shares):
        rows, found = self.runner.peaks["row"], self.runner.peaks["share"]
        assert all(row in self.watched for row in rows.tolist())
        np.testing.assert_allclose(found, shares[:, self.watched].max(axis=1), rtol=5e-3)
        np.testing.assert_allclose(found, shares[np.arange(len(shares)), rows], rtol=5e-3)


@pytest.mark.parametrize("name", NAMES)
def test_every_kind_of_step_finds_its_peaks(runner, name):
    layer = WatchingLayer(runner, replace(CASES[name], rows=ROWS), codes=True)
    q = layer.queries()
    layer.run(q, Step(kind=DENSE, n_rows=ROWS - 10))
    layer.check_peaks(layer.dense_shares(q, ROWS - 10))

    q = layer.queries()
    slow, selected = layer.slow(q, ROWS - 10, 45, n_scout=120)
    layer.check_peaks(layer.dense_shares(q, ROWS - 10))

    echo = sorted({*selected[0, :9], *layer.rng.integers(N_SINK, slow.recent_start, 30)})
    for n_rows in range(ROWS - 9, ROWS):
        q = layer.queries()
        layer.fast(q, slow, n_rows, echo)
        held = reference.fast_step_rows(n_rows, N_SINK, slow.recent_start, selected, echo)[0]
        found = runner.found[:, :n_rows] & (np.arange(n_rows) < slow.recent_start)
        bar = reference.choose_bar(runner.ladder, 120 * len(held))
        layer.check_peaks(reference_scout(layer, q, slow, held).shares(found, bar))


def test_a_step_that_reads_no_watched_row_has_no_peak(runner):
    layer = WatchingLayer(runner, CASES["d80-g2"])
    layer.run(layer.queries(), Step(kind=DENSE, n_rows=layer.watched.start))
    assert runner.peaks.tolist() == [(-1, 0.0)] * 4
