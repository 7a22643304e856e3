import dataclasses
import pickle

import pytest

from sfi_gguf import SfiConfig
from sfi_gguf.policy import Kind, Schedule, Vocabulary

WORD, STOP = range(2)
VOCABULARY = Vocabulary([b" word", b"."].__getitem__)


def slow_steps(tokens, config=None, n_prompt=5000):
    """The indices of the steps that are planned slow."""
    config = config or SfiConfig(scout=0)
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
    assert slow_steps(tokens) == [0, 16, 40]


def test_text_with_no_boundary_or_nothing_else_is_bounded():
    assert slow_steps([WORD] * 200) == [0, 64, 128, 192]
    assert slow_steps([STOP] * 50) == [0, 16, 32, 48]


def test_a_context_that_fits_the_budget_is_dense():
    assert slow_steps([WORD] * 10, n_prompt=4 + 1536 + 256 + 256 - 3) == [3]
    assert slow_steps([STOP] * 40, SfiConfig.dense()) == []


def test_a_fast_step_that_ran_slow_starts_a_new_span():
    schedule = Schedule(SfiConfig(scout=0), VOCABULARY, [WORD] * 5000)
    for kind in [Kind.SLOW, *[Kind.FAST] * 14, Kind.SLOW]:
        schedule.plan(WORD)
        schedule.record(kind, 4000)
    assert schedule.plan(STOP).kind == Kind.FAST


def test_selected_is_a_sixteenth_of_the_context_within_limits():
    assert [SfiConfig(scout=0).selected(n) for n in (7000, 32768, 131072)] == [1536, 2048, 4096]
    assert SfiConfig.paper().selected(131072) == 2016


def test_with_the_scout_slow_steps_are_rare_and_no_row_is_selected():
    assert slow_steps([WORD] * 400, SfiConfig()) == [0, 192, 384]
    assert slow_steps([STOP] * 200, SfiConfig()) == [0, 96, 192]
    assert SfiConfig().selected(131072) == SfiConfig.fast().selected(131072) == 0
    assert SfiConfig().budget(2000) == SfiConfig(scout=0).budget(2000) == 2052


RELEASED = {"min_selected": 1536, "max_selected": 4096, "min_span": 16, "max_span": 64, "pool": 16, "scout": 0}


@pytest.mark.parametrize("base", [{}, {"scout": 0}])
@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(SfiConfig)])
def test_a_field_that_restates_its_default_changes_nothing(base, name):
    config = SfiConfig(**base)
    assert SfiConfig(**base | {name: getattr(config, name)}) == config


@pytest.mark.parametrize("given", [{"pool": 4}, {"max_selected": 2048}, {"max_span": 100}])
def test_a_field_changes_only_itself(given):
    assert vars(SfiConfig(**given)) == vars(dataclasses.replace(SfiConfig(), **given)) == vars(SfiConfig()) | given
    assert SfiConfig(**given).reads_sparsely


def test_without_the_scout_five_defaults_differ():
    assert vars(SfiConfig(scout=0)) == vars(SfiConfig()) | RELEASED


def test_the_published_method_has_no_scout():
    published = {"min_selected": 2016, "max_selected": 2016, "echo": 0, "look_ahead": 0, "queries": 1, "refine": True}
    assert SfiConfig.paper() == SfiConfig(**RELEASED | published, draft=0)


def test_a_default_limit_gives_way_to_one_that_is_given():
    assert SfiConfig(min_selected=2048).selected(32768) == 2048
    assert dataclasses.replace(SfiConfig(), min_selected=512).selected(32768) == 512
    assert dataclasses.replace(SfiConfig(), scout=0).selected(32768) == 2048
    assert dataclasses.replace(SfiConfig(max_selected=2048), scout=0).min_selected == 1536
    assert (SfiConfig(max_span=32).min_span, SfiConfig(scout=0, min_span=100).max_span) == (32, 100)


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


def test_a_configuration_can_be_pickled():
    assert pickle.loads(pickle.dumps(SfiConfig.paper())) == SfiConfig.paper()


def test_a_configuration_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        SfiConfig().sink = 1
