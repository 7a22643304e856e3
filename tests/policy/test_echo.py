import random
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sfi_gguf.policy import echo as echo_module
from sfi_gguf.policy import suffixes
from sfi_gguf.policy.echo import Echo


def reference(ids, first, end, max_rows=256):
    """The definition, by scanning every candidate. Its numbers are spelled out so that they check the module's."""
    t, candidates = len(ids) - 1, range(first, end)

    def suffix(j):
        n = 0
        while n < 16 and n <= j and ids[j - n] == ids[t - n]:
            n += 1
        return n

    ranked = sorted((j for j in candidates if ids[j] == ids[t]), key=lambda j: (suffix(j), j), reverse=True)
    rows = [j + d for j in ranked[:16] for d in (0, 1)]
    for b in range(min(8, t + 1)):
        occurrences = [j for j in candidates if ids[j] == ids[t - b]]
        if len(occurrences) > 4:
            occurrences = [j for j in occurrences if min(j, t - b) >= 5 and ids[j - 5 : j] == ids[t - b - 5 : t - b]]
        if len(occurrences) <= 4:
            for j in reversed(occurrences):
                rows += range(j - 2, j + b + 8)
    rows += [j + 1 for j in ranked[16:208]]
    return sorted(list(dict.fromkeys(row for row in rows if row in candidates))[:max_rows])


def rows_for(ids, end, first=4, **options):
    echo = Echo(first_candidate=first, **options)
    echo.extend(ids)
    return echo.rows(end)


def quoting_text(rng, length, n_words):
    """Random words, mixed with copies of earlier passages so that long suffixes match."""
    ids = []
    while len(ids) < length:
        if ids and rng.random() < 0.3:
            start = rng.randrange(len(ids))
            ids += ids[start : start + rng.randint(1, 40)]
        else:
            ids += [rng.randrange(n_words) for _ in range(rng.randint(1, 10))]
    return ids[:length]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    n_words=st.sampled_from([1, 2, 3, 10, 100, 2**31]),
    first=st.integers(0, 6),
    max_rows=st.sampled_from([256, 256, 256, 70, 10, 0]),
    steps=st.lists(st.tuples(st.sampled_from([1, 1, 1, 2, 30, 300]), st.integers(0, 80)), min_size=1, max_size=25),
)
@pytest.mark.slow
def test_equals_the_definition_as_history_and_candidates_grow(seed, n_words, first, max_rows, steps):
    ids = quoting_text(random.Random(seed), sum(fed for fed, _ in steps), n_words)
    echo = Echo(first_candidate=first, max_rows=max_rows)
    length = end = 0
    for fed, recent in steps:
        echo.extend(iter(ids[length : length + fed]))
        length += fed
        end = max(end, length - recent)
        assert echo.rows(end) == reference(ids[:length], first, end, max_rows)


def test_a_rare_word_is_read_further_as_tokens_follow_it():
    document = [*range(100), *[777] * 8]
    assert rows_for([*document, 50], 100) == list(range(48, 58))
    assert rows_for([*document, 50, *[777] * 7], 100) == list(range(48, 65))
    assert rows_for([*document, 50, *[777] * 8], 100) == []


def test_the_rows_after_a_rare_run_of_common_tokens_outlast_a_few_other_tokens():
    digits = random.Random(0).choices(range(10), k=2000)
    rows = rows_for([*digits, *digits[500:532], 777, 778, 779], 2000)
    assert set(range(532, 542)) <= set(rows)


def test_rows_stay_among_the_candidates():
    assert rows_for([*range(100), 5], 9) == [4, 5, 6, 7, 8]
    assert rows_for([*range(100), *[777] * 8, 3], 100) == []
    assert rows_for([], -252) == []


@pytest.mark.parametrize(("shared", "kept"), [(15, True), (16, False)])
def test_an_old_match_wins_only_by_a_longer_suffix_within_sixteen_tokens(shared, kept):
    passage = list(range(20))
    ids = passage + [99, *passage[-shared:]] * 208
    assert (19 in rows_for(ids + passage, len(ids), first=0)) == kept


def test_continuations_survive_the_row_limit():
    ids = [word for _ in range(4) for rare in range(1, 8) for word in (rare, *[90] * 20)]
    ids += [0, *[90] * 9] * 16
    end = len(ids)
    ids += [*range(1, 8), 0]
    rows = rows_for(ids, end, first=0)
    assert len(rows) == 256
    assert rows[-32:] == [j + d for j in range(end - 160, end, 10) for d in range(2)]
    assert rows == reference(ids, 0, end)


def test_bad_arguments_are_refused_and_leave_it_usable():
    with pytest.raises(ValueError, match="-1"):
        Echo(first_candidate=4, max_rows=-1)
    echo = Echo(first_candidate=4)
    echo.extend(np.array([*range(30), 10], np.intc))
    rows = echo.rows(20)
    for end in (19, 32):
        with pytest.raises(ValueError, match=f"got {end}"):
            echo.rows(end)
    assert echo.rows(20) == rows == list(range(8, 18))


class Work:
    """Counts the module's executed lines, and the rows that it sorts inside NumPy."""

    def __init__(self):
        self.lines = self.sorted_rows = 0

    def __enter__(self):
        self.previous = sys.gettrace()
        sys.settrace(self.trace)
        return self

    def __exit__(self, *error):
        sys.settrace(self.previous)

    def trace(self, frame, event, _):
        if frame.f_code.co_filename not in (echo_module.__file__, suffixes.__file__):
            return None
        self.lines += event == "line"
        if event == "call" and frame.f_code is suffixes._Node._sort.__code__:
            self.sorted_rows += len(frame.f_locals["self"].rows)
        return self.trace


def work_of_a_reply(ids, n_steps=256):
    """The work of the first step, and of the rest. Candidates grow every 32 steps, as slow steps make them."""
    start = len(ids) - n_steps
    echo, end = Echo(first_candidate=4), start - 256
    with Work() as first:
        echo.extend(ids[:start])
        echo.rows(end)
    with Work() as rest:
        for step, token in enumerate(ids[start:]):
            echo.extend([token])
            echo.rows(end + step // 32 * 32)
    return first, rest


@pytest.mark.parametrize("period", [1, 2, 7])
def test_a_step_on_repetitive_text_costs_the_same_in_any_context(period):
    (_, short), (first, long) = (work_of_a_reply([*range(period)] * (n // period)) for n in (4096, 131072))
    assert long.lines == short.lines < 256 * 1100
    assert long.sorted_rows <= 15 * 131072 * (period > 1)  # each node of the cycle at most once
    assert first.lines < 2000


@pytest.mark.parametrize("n_words", [2, 50, 20000])
def test_a_step_on_varied_text_has_a_bounded_cost(n_words):
    first, rest = work_of_a_reply(quoting_text(random.Random(0), 131072, n_words))
    assert first.lines < 2000
    assert rest.lines < 256 * 1400
    assert first.sorted_rows + rest.sorted_rows <= 16 * 131072  # a row is sorted at most once for each depth
