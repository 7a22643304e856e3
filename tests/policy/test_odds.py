"""When a draft model runs, and how far."""

import random

import pytest

from sfi_gguf.policy.odds import Odds

COSTS, EACH = [1 + 0.12 * n for n in range(16)], 0.17


def share_of_rest(chance, seed, n_tokens=2000):
    odds, rng, n_rested = Odds(), random.Random(seed), 0
    for _ in range(n_tokens):
        if not odds.n_resting and not odds.may_pay(COSTS, EACH):
            odds.rest()
        if odds.n_resting:
            n_rested += 1
        else:
            odds.draft([1], [0.6], COSTS, EACH)
        odds.follow(int(rng.random() < chance))
    return n_rested / n_tokens


@pytest.mark.parametrize("seed", range(10))
def test_a_good_model_is_not_put_to_rest_by_bad_luck_and_a_bad_one_is(seed):
    assert share_of_rest(0.55, seed) == 0
    assert share_of_rest(0.02, seed) > 0.97


def test_a_draft_goes_on_while_its_guesses_are_sure():
    odds = Odds()
    for _ in range(50):
        odds.draft([1, 1], [0.95, 0.25], COSTS, EACH)
        odds.follow(1)
        odds.follow(0)
    assert odds.goes_on([0.95], COSTS, EACH) and not odds.goes_on([0.25], COSTS, EACH)
    assert not odds.goes_on([0.95], COSTS[:2], EACH)
    assert odds.draft([7, 8, 9], [0.95, 0.95, 0.25], COSTS, EACH) == [7, 8]
