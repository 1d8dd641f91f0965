"""The confidence interval of an evaluation, where the scores say little about their variance."""

import math
import statistics

import pytest

from rollyard.records import EpisodeRecord, Group
from rollyard.rl.estimates import interval


def interval_of(*rewards_by_task):
    return interval(
        [
            Group(EpisodeRecord(env="", task=0, seed=0, outcome="completed", reward=reward) for reward in rewards)
            for rewards in rewards_by_task
        ]
    )


def interval_of_passes(passes, tasks):
    return interval_of(*[[1]] * passes, *[[0]] * (tasks - passes))


@pytest.mark.parametrize("rewards", [[0], [1], [0.1] * 3, [-1], [100], [0, 1], [0.1, 0.2, -0.3], [1e6 + 0.1] * 3])
def test_tasks_that_score_the_same_give_an_interval_with_width_that_more_tasks_narrow(rewards):
    low, high = interval_of(*[rewards] * 10)
    narrow_low, narrow_high = interval_of(*[rewards] * 100)
    assert low <= sum(rewards) / len(rewards) + 1e-9
    assert high >= sum(rewards) / len(rewards) - 1e-9
    assert 0.01 < narrow_high - narrow_low < high - low


def test_no_pass_in_twenty_allows_about_one_in_five():
    assert interval_of_passes(0, 20) == pytest.approx((0, 0.19), abs=1e-3)


def test_an_ordinary_proportion_has_students_interval():
    assert interval_of_passes(127, 1000) == pytest.approx((0.106, 0.148), abs=5e-4)


def test_four_tasks_have_the_t_of_the_tables():
    half_width = 3.182 * statistics.stdev([1, 2, 3, 6]) / math.sqrt(4)
    assert interval_of([1], [2], [3], [6]) == pytest.approx((3 - half_width, 3 + half_width), abs=1e-3)


@pytest.mark.parametrize("tasks", [4, 10, 20, 64])
def test_the_interval_of_passes_and_fails_stays_within_0_and_1_and_covers_the_true_rate(tasks):
    intervals = [interval_of_passes(passes, tasks) for passes in range(tasks + 1)]
    assert min(low for low, _ in intervals) == 0
    assert max(high for _, high in intervals) == 1
    for rate in (percent / 100 for percent in range(1, 100)):
        coverage = sum(
            math.comb(tasks, passes) * rate**passes * (1 - rate) ** (tasks - passes)
            for passes, (low, high) in enumerate(intervals)
            if low <= rate <= high
        )
        assert coverage > (0.88 if tasks == 4 else 0.9), rate
