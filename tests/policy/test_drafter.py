import random

from sfi_gguf.policy import Costs, Drafter

CHEAP = [1 + 0.2 * n for n in range(16)]


def play(history, reply, costs=CHEAP):
    """The cost of writing `reply`, for each of its tokens."""
    drafter, spent, ahead = Drafter(history), 0, []
    for token in reply:
        drafter.follow(token)
        if ahead[:1] == [token]:
            del ahead[0]
        else:
            ahead = drafter.draft(15, costs)
            spent += costs[len(ahead)]
    return spent / len(reply)


def text(n, seed=0, n_words=300):
    return random.Random(seed).choices(range(n_words), [1 / (1 + rank) for rank in range(n_words)], k=n)


def test_a_copy_is_drafted_at_full_length_and_goes_on_after_an_edit():
    history = text(5000)
    assert play(history, history[1000:1400]) < 0.28  # the least is 0.25
    assert play(history, [*history[1000:1200], 999, *history[1201:1400]]) < 0.3


def test_of_equal_matches_the_one_after_the_last_copy_wins_over_the_newest():
    drafter = Drafter([*range(100, 130), 1, 2, 3, 4, *range(400, 800), 2, 9])
    for token in (*range(100, 130), 7, 2):
        drafter.follow(token)
    assert drafter.draft(2, [1, 0.5, 0.4]) == [3, 4]


def test_text_that_copies_nothing_soon_stops_paying_for_drafts():
    assert play(text(30000), text(500, seed=1)) < 1.01
    assert play(text(30000, n_words=6), text(500, seed=1, n_words=6), [1 + 0.5 * n for n in range(16)]) < 1.05


def test_nothing_is_drafted_where_a_batch_saves_nothing():
    history = text(5000)
    assert play(history, history[1000:1400], [1 + n for n in range(16)]) == 1


def test_a_source_that_runs_into_the_draft_repeats():
    drafter = Drafter([1, 2, 3] * 10)
    drafter.follow(1)
    assert drafter.draft(7, CHEAP) == [2, 3, 1, 2, 3, 1, 2]


def test_costs_follow_what_is_measured_and_a_bad_spell_is_forgotten():
    costs = Costs()
    first = costs.by_draft
    for _ in range(3):
        for n, seconds in ((0, 0.1), (2, 0.3), (3, 0.2), (8, 0.9)):
            costs.note(n, seconds)
    assert [round(costs.by_draft[n], 3) for n in (0, 2, 3, 8, 15)] == [1, 3, 2, 9, 16]
    for _ in range(220):
        costs.note(0, 0.1)
    assert costs.by_draft == first
