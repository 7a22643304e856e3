"""The CPU op against the float64 reference, on every instruction set and under the sanitizers."""

from dataclasses import dataclass

import kernel_runner
import numpy as np
import pytest
import reference
from kernel_runner import DENSE, FAST, SLOW, Cache, Selector, Step

N_SINK = 4
N_RECENT = 21


@pytest.fixture(scope="module", params=kernel_runner.PARAMS)
def command(request):
    return kernel_runner.build(request.param), kernel_runner.BUILDS[request.param].kernel


@pytest.fixture
def runner(command):
    runner = kernel_runner.Runner(command[0])
    assert runner.kernel == command[1]
    yield runner
    runner.close()


@dataclass(frozen=True, kw_only=True)
class Case:
    d: int = 64
    d_v: int | None = None
    group: int = 2
    kv_heads: int = 2
    rows: int = 333
    threads: int = 2
    types: tuple[str, str] = ("f16", "f16")
    spread: float = 3.0  # of the logits
    softcap: float = 0.0
    sinks: bool = False


CASES = {
    "d64-g1-1thread": Case(group=1, threads=1),
    "d80-g2": Case(d=80, rows=257),
    "d96-g3-3threads": Case(d=96, group=3, kv_heads=3, threads=3, rows=320),
    "d128-g4-4threads": Case(d=128, group=4, threads=4, rows=1031),
    "d128-g5-5threads": Case(d=128, group=5, threads=5, kv_heads=1),
    "d112-g6-6threads": Case(d=112, group=6, threads=6, kv_heads=1, rows=191),
    "d128-g7-7threads": Case(d=128, group=7, threads=7, kv_heads=1, rows=450),
    "d256-g8-8threads": Case(d=256, group=8, threads=8, kv_heads=1, rows=289),
    "d192-v128": Case(d=192, d_v=128),
    "more-threads-than-tiles": Case(rows=97, threads=8, kv_heads=5, group=1),
    "huge-logits": Case(spread=3000.0, threads=3),
    "softcap": Case(softcap=5.0, spread=8.0),
    "sink-logits": Case(sinks=True, group=4),
    "q8_0": Case(d=128, types=("q8_0", "q8_0")),
    "q4_0": Case(d=96, group=3, types=("q4_0", "q4_0"), threads=3),
    "q8_0-f16": Case(group=8, kv_heads=1, types=("q8_0", "f16")),
    "f16-q4_0": Case(d=256, group=1, types=("f16", "q4_0")),
}


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    return request.param


class Layer:
    """Seeded K and V, and the op and the reference over them."""

    def __init__(self, runner, case, max_selected=70, codes=False):
        self.runner, self.case = runner, case
        self.rng = np.random.default_rng(case.d + case.rows)
        lengths = self.rng.uniform(0.5, 1.5, (case.rows, case.kv_heads, 1))
        self.k = Cache(lengths * self.rng.normal(size=(case.rows, case.kv_heads, case.d)), case.types[0], runner.dtype)
        self.v = Cache(
            self.rng.normal(size=(case.rows, case.kv_heads, case.d_v or case.d)), case.types[1], runner.dtype
        )
        sinks = self.rng.normal(6, 2, case.kv_heads * case.group).astype(np.float32) if case.sinks else None
        self.options = {"scale": case.d**-0.5, "softcap": case.softcap, "sinks": sinks}
        self._shape, self._new = (case.rows + 100, max_selected, codes), True

    def queries(self, n=1):
        case = self.case
        return self.rng.normal(0, case.spread, (n, case.kv_heads * case.group, case.d)).astype(np.float32)

    def run(self, q, step=None, visible=None):
        layer = self._shape if step else (0, 0, 0)
        new, self._new = self._new, False
        options = {"step": step, "visible": visible, "layer": layer, "new": new, **self.options}
        return self.runner.attend(q, self.k, self.v, threads=self.case.threads, **options)

    def check(self, q, out, visible):
        """A logit is good to float32's rounding, or to 16 bits of its operands where the product is an integer one."""
        integer = len(q) > 1 or self.case.types[0] != "f16"
        tolerance = (1.5e-3 if integer else 5e-6) * max(self.case.spread, 3) * self.runner.slack
        n = visible.shape[-1]
        expected = reference.attention(q, self.k.values[:n], self.v.values[:n], visible, **self.options)
        np.testing.assert_allclose(out, expected, rtol=0, atol=min(tolerance, 0.2))

    def slow(self, q, n_rows, n_selected, n_held=0, n_coded=0, **selector):
        selector = Selector(n_sink=N_SINK, n_recent=N_RECENT, n_selected=n_selected, **selector)
        step = Step(kind=SLOW, n_rows=n_rows, recent_start=n_rows - 1 - N_RECENT, n_held=n_held, selector=selector)
        step.n_coded = n_coded
        out, slots = self.run(q, step)
        self.check(q, out, np.ones((1, n_rows), bool))
        return step, slots[:, :n_selected]

    def fast(self, q, slow, n_rows, echo=(), reply_query=-1):
        n_held = slow.selector.n_selected
        step = Step(kind=FAST, n_rows=n_rows, recent_start=slow.recent_start, n_held=n_held, selector=slow.selector)
        step.n_echo, step.echo[: len(echo)] = len(echo), echo
        step.reply_query = reply_query
        return self.run(q, step)[0]

    def check_selection(self, queries, slow, selected):
        keys = self.k.values[N_SINK : slow.recent_start]
        x = reference.logits(queries, keys, self.options["scale"], self.case.softcap)
        z = reference.scores(x, keys, refine=slow.selector.refine, look_ahead=slow.selector.look_ahead)
        per_spread = 5e-5 if self.case.types[0] == "f16" else 5e-4
        reference.assert_best(selected - N_SINK, z, slow.selector.n_selected, per_spread * self.case.spread)


def causal(n_tokens, n_rows, n_kv):
    return np.arange(n_kv) <= np.arange(n_rows - n_tokens, n_rows)[:, None]


def test_a_dense_step_equals_the_reference_and_reads_no_padding(runner, case):
    layer = Layer(runner, case)
    for n_rows in (case.rows, case.rows - 30, 33, 1):
        layer.k.poison(np.s_[n_rows:])
        layer.v.poison(np.s_[n_rows:])
        q = layer.queries()
        layer.check(q, layer.run(q, Step(kind=DENSE, n_rows=n_rows))[0], np.ones((1, n_rows), bool))


def test_a_causal_batch_equals_the_reference(runner, case):
    layer = Layer(runner, case)
    for n_tokens, n_rows in ((2, case.rows), (37, case.rows - 7), (90, 90)):
        q, visible = layer.queries(n_tokens), causal(n_tokens, n_rows, case.rows)
        layer.check(q, layer.run(q, visible=visible)[0], visible)


@pytest.mark.parametrize("n_tokens", [1, 45])
@pytest.mark.parametrize("name", ["d96-g3-3threads", "sink-logits", "q8_0"])
def test_windows_and_rings_follow_the_mask(runner, name, n_tokens):
    layer = Layer(runner, CASES[name])
    n = layer.case.rows
    window = causal(n_tokens, n - 9, n) & ~causal(n_tokens, n - 9 - 110, n)
    for visible in (window, np.roll(window, 70, axis=1), layer.rng.random((n_tokens, n)) < 0.1):
        q = layer.queries(n_tokens)
        layer.check(q, layer.run(q, visible=visible)[0], visible)


@pytest.mark.parametrize("name", ["d64-g1-1thread", "d128-g4-4threads", "d256-g8-8threads", "huge-logits"])
def test_a_batch_errs_less_than_upstreams_rounding_of_the_query_to_f16_alone(runner, name):
    layer = Layer(runner, CASES[name])
    q, visible = layer.queries(200), causal(200, layer.case.rows, layer.case.rows)
    exact, rounded = (
        reference.attention(x, layer.k.values, layer.v.values, visible, **layer.options)
        for x in (q, q.astype(np.float16))
    )
    assert np.std(layer.run(q, visible=visible)[0] - exact) < np.std(rounded - exact)


def test_integer_sums_do_not_overflow_on_aligned_operands_and_zeros_stay_finite(runner):
    layer = Layer(runner, Case(d=256))
    ones = np.ones_like(layer.k.values)
    visible = causal(20, layer.case.rows, layer.case.rows)
    for k, v, q in ((1, 3, 1), (-1, -3, 1), (0, 3, 0), (1, 0, 1)):
        layer.k, layer.v = Cache(k * ones), Cache(v * ones)
        out, _ = layer.run(np.full_like(layer.queries(20), q), visible=visible)
        np.testing.assert_allclose(out, v, rtol=2e-3)


def test_a_fast_step_equals_masked_dense_attention_and_reads_only_its_rows(runner, case):
    layer = Layer(runner, case)
    slow, selected = layer.slow(layer.queries(), case.rows - 10, 45, look_ahead=3)

    # Echo names rows that one head holds and others do not: none may count twice.
    echo = sorted({*selected[0, :9], *layer.rng.integers(N_SINK, slow.recent_start, 30)})
    unread = [row for row in range(N_SINK, slow.recent_start) if row not in echo]
    layer.k.poison(unread)
    layer.v.poison(unread)
    for n_rows, rows in ((case.rows - 9, ()), (case.rows, echo)):
        q = layer.queries()
        visible = reference.fast_step_rows(n_rows, N_SINK, slow.recent_start, selected, rows)
        layer.check(q, layer.fast(q, slow, n_rows, rows), visible)


@pytest.mark.parametrize(("refine", "look_ahead"), [(False, 16), (True, 0), (True, 5)])
def test_the_selector_equals_its_reference(runner, case, refine, look_ahead):
    layer = Layer(runner, case)
    n_rows = case.rows - 1
    prompt = layer.queries(19)
    layer.run(prompt, Step(kind=DENSE, n_rows=n_rows - 1), causal(19, n_rows - 1, case.rows))

    q = layer.queries()
    slow, selected = layer.slow(q, n_rows, 40, n_pool=16, refine=refine, look_ahead=look_ahead)
    layer.check_selection(np.concatenate([q, prompt[-16:]]), slow, selected)

    q = layer.queries()
    slow, selected = layer.slow(q, n_rows + 1, 57, n_held=40, refine=refine, look_ahead=look_ahead)
    layer.check_selection(q, slow, selected)


def test_a_refresh_hears_the_queries_that_fast_steps_stored_and_the_prompts_are_kept(runner):
    layer = Layer(runner, Case(d=80, group=1, threads=3))
    prompt = layer.queries(16)
    layer.run(prompt, Step(kind=DENSE, n_rows=300), causal(16, 300, layer.case.rows))
    slow, _ = layer.slow(layer.queries(), 301, 40)
    reply = layer.queries(9)
    for i, stored_as in enumerate((*range(7), 1, -1)):
        layer.fast(reply[i : i + 1], slow, 302 + i, reply_query=stored_as)

    q = layer.queries()
    layer.check_selection(np.concatenate([q, reply[[0, 7]]]), *layer.slow(q, 311, 40, n_held=40, n_pool=2))
    layer.check_selection(np.concatenate([q, reply[[0, *range(2, 8)]]]), *layer.slow(q, 312, 40, n_held=40, n_pool=7))
    layer.check_selection(np.concatenate([q, prompt]), *layer.slow(q, 301, 40, n_pool=16))


def test_a_batch_of_steps_gives_the_bits_of_the_same_steps_one_by_one(runner, case):
    selector, steps = Selector(n_sink=N_SINK, n_selected=30, look_ahead=3, n_pool=1), []
    for i, kind in enumerate((DENSE, SLOW, FAST, FAST, SLOW, FAST)):
        common = {"recent_start": 60 if i < 4 else 64, "n_held": 30 * (i > 1), "selector": selector}
        steps.append(Step(kind=kind, n_rows=80 + i, n_echo=2, echo=(9 + i, 40), **common))
    alone = Layer(runner, case)
    q = alone.queries(len(steps))
    outs, slots = zip(*(alone.run(q[i : i + 1], step) for i, step in enumerate(steps)), strict=True)
    out, last_slots = Layer(runner, case).run(q, (Step * len(steps))(*steps))
    np.testing.assert_array_equal(out, np.concatenate(outs))
    np.testing.assert_array_equal(last_slots[:, :30], slots[-1][:, :30])


def test_a_refresh_copies_only_the_rows_that_changed(runner):
    layer = Layer(runner, Case(threads=3))
    q = layer.queries()
    _, before = layer.slow(q, 300, 50)

    # From here on the cache holds zeros for V, so only a row that was packed earlier still has its value.
    packed = layer.v.values
    layer.v = Cache(np.zeros_like(packed))
    slow, after = layer.slow(q + 0.5 * layer.queries(), 320, 60, n_held=50)
    for head, (old, new) in enumerate(zip(before, after, strict=True)):
        stayed = np.isin(old, new)
        assert 10 < stayed.sum() < 50
        np.testing.assert_array_equal(new[:50][stayed], old[stayed])
        layer.v.values[old[stayed], head] = packed[old[stayed], head]

    visible = reference.fast_step_rows(321, N_SINK, slow.recent_start, after)
    layer.check(q, layer.fast(q, slow, 321), visible)


def test_ties_go_to_the_newest_rows(runner):
    layer = Layer(runner, Case())
    slow, selected = layer.slow(0 * layer.queries(), 300, 10)
    assert [sorted(rows) for rows in selected] == [list(range(slow.recent_start - 10, slow.recent_start))] * 2


@pytest.mark.parametrize("n_candidates", [1, 17, 64])
def test_every_candidate_can_be_selected(runner, n_candidates):
    layer = Layer(runner, Case())
    _, selected = layer.slow(layer.queries(), N_SINK + n_candidates + N_RECENT + 1, n_candidates, refine=True)
    assert [sorted(rows) for rows in selected] == [list(range(N_SINK, N_SINK + n_candidates))] * 2


@pytest.mark.parametrize("refine", [False, True])
def test_a_broken_models_nans_still_give_valid_rows(runner, refine):
    layer = Layer(runner, Case())
    layer.k.poison(np.s_[100:120])
    selector = Selector(n_sink=N_SINK, n_selected=70, look_ahead=16, refine=refine)
    _, slots = layer.run(layer.queries(), Step(kind=SLOW, n_rows=300, recent_start=280, selector=selector))
    reference.assert_best(slots - N_SINK, np.zeros((2, 280 - N_SINK)), 70, 0)
