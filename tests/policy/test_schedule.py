import dataclasses
import pickle

import pytest

from sfi_gguf import SfiConfig
from sfi_gguf.policy import Kind, Schedule, Vocabulary

WORD, STOP = range(2)
VOCABULARY = Vocabulary([b" word", b"."].__getitem__)


def slow_steps(tokens, config=None, n_prompt=5000):
    """The indices of the steps that are planned slow."""
    config = config or SfiConfig()
    schedule = Schedule(config, VOCABULARY, [WORD] * n_prompt)
    slow = []
    for i, token in enumerate(tokens):
        plan = schedule.plan(token)
        assert len(plan.echo) <= config.echo
        schedule.record(plan.kind, len(schedule) - 1 - config.recent)
        slow += [i] * (plan.kind == Kind.SLOW)
    return slow


def test_a_boundary_is_slow_only_after_min_span():
    tokens = [STOP if i in (5, 15, 16, 31, 40) else WORD for i in range(60)]
    assert slow_steps(tokens, SfiConfig(min_span=16)) == [0, 16, 40]


def test_text_with_no_boundary_or_nothing_else_is_bounded():
    assert slow_steps([WORD] * 400) == [0, 192, 384]
    assert slow_steps([STOP] * 200) == [0, 96, 192]


def test_a_context_that_fits_the_budget_is_dense():
    assert slow_steps([WORD] * 10, n_prompt=4 + 1024 + 256 + 256 + 2 * 256 - 3) == [3]
    assert slow_steps([STOP] * 40, SfiConfig.dense()) == []


def test_a_fast_step_that_ran_slow_starts_a_new_span():
    schedule = Schedule(SfiConfig(min_span=16), VOCABULARY, [WORD] * 5000)
    for kind in [Kind.SLOW, *[Kind.FAST] * 14, Kind.SLOW]:
        schedule.plan(WORD)
        schedule.record(kind, 4000)
    assert schedule.plan(STOP).kind == Kind.FAST


def test_selected_is_a_sixteenth_of_the_context_within_limits():
    assert [SfiConfig(max_selected=4096).selected(n) for n in (7000, 32768, 131072)] == [1024, 2048, 4096]
    assert SfiConfig.paper().selected(131072) == 2016


def test_the_scout_finds_a_thirty_second_of_the_context_within_limits():
    assert [SfiConfig().scouted(n) for n in (3000, 16384, 131072)] == [256, 512, 1024]
    assert SfiConfig(min_selected=24).scouted(200) == 24


def test_a_default_limit_gives_way_to_one_that_is_given():
    assert SfiConfig(min_selected=3000).selected(32768) == 3000
    assert dataclasses.replace(SfiConfig(), max_span=20).min_span == 20


def test_without_the_scout_only_defaults_change():
    released = {"min_selected": 1536, "max_selected": 4096, "min_span": 16, "max_span": 64, "pool": 16, "scout": 0}
    assert SfiConfig().without_scout() == SfiConfig(**released)
    assert SfiConfig(max_span=500).without_scout() == SfiConfig(**released | {"min_span": 96, "max_span": 500})
    assert SfiConfig(scout=0).without_scout() == SfiConfig(scout=0)
    published = {"min_selected": 2016, "max_selected": 2016, "echo": 0, "look_ahead": 0, "queries": 1, "refine": True}
    assert SfiConfig.paper() == SfiConfig(**released | published)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sink": -1}, ValueError, "sink must be from 0"),
        ({"echo": 513}, ValueError, "not 513"),
        ({"queries": 9}, ValueError, "queries must be from 1 to 8"),
        ({"recent": 2.5}, TypeError, "recent must be an int, not 2.5"),
        ({"pool": True}, TypeError, "pool must be an int"),
        ({"refine": 1}, TypeError, "True or False"),
        ({"min_span": 65, "max_span": 64}, ValueError, r"min_span \(65\) must not exceed max_span \(64\)"),
        ({"min_selected": 101, "max_selected": 100}, ValueError, "min_selected"),
        ({"top_k": 1}, TypeError, "top_k"),
    ],
)
def test_a_bad_setting_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        SfiConfig(**options)


def test_a_pickle_without_later_fields_keeps_its_meaning():
    old = SfiConfig.paper()
    del old.__dict__["queries"], old.__dict__["scout"]
    assert pickle.loads(pickle.dumps(old)) == SfiConfig.paper()
    assert pickle.loads(pickle.dumps(SfiConfig())) == SfiConfig()


def test_a_configuration_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        SfiConfig().sink = 1
