"""Statistics of an evaluation: the confidence interval of its mean reward, pass@k and pass^k."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import NormalDist, fmean

from rollyard.records import EpisodeRecord, Group, Missing

_MIN_TASKS_FOR_INTERVAL = 4
_MIN_PASSES_AND_FAILS = 5
"""The textbook condition for a normal approximation to a proportion: so many tasks' worth of each result."""
_ROUNDING = 1e-12

_Estimator = Callable[[Sequence[float], int], float]
"""Takes one task's results, each 0 or 1, and k."""


def values_by_reward(episodes: Iterable[EpisodeRecord]) -> dict[str, list[float]]:
    """The values of each reward function, without its failures and without dropped episodes."""
    values = defaultdict(list)
    for episode in episodes:
        for name, reward_value in episode.reward_values.items():
            if episode.reward is not None and not isinstance(reward_value.value, Missing):
                values[name].append(reward_value.value)
    return dict(values)


def interval(groups: Sequence[Group]) -> tuple[float, float] | None:
    """The 95% confidence interval of the groups' mean reward. See `interval_of_rewards`."""
    return interval_of_rewards([group.rewards for group in groups])


def interval_of_rewards(rewards_of_tasks: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """The 95% confidence interval of the mean reward per episode, or None if there are too few tasks.

    It is Student's, unless the sample says too little of the variance: when the tasks all score the same, or nearly all
    pass, or nearly all fail. Then it is Agresti and Coull's, which takes each task for one pass or fail. That is the
    largest variance that bounded rewards can have.
    """
    rewards_by_task = [rewards for rewards in rewards_of_tasks if rewards]
    task_count = len(rewards_by_task)
    if task_count < _MIN_TASKS_FOR_INTERVAL:
        return None
    rewards = [reward for task_rewards in rewards_by_task for reward in task_rewards]
    mean = fmean(rewards)
    half_width = _t_quantile(0.975, task_count - 1) * _standard_error(rewards_by_task, mean)

    worst = min(0.0, *rewards)
    best = max(1.0, *rewards)
    is_binary = set(rewards) <= {0, 1}
    is_lopsided = is_binary and task_count * min(mean, 1 - mean) < _MIN_PASSES_AND_FAILS - _ROUNDING
    if is_lopsided or half_width <= _ROUNDING * (best - worst):
        low, high = _agresti_coull((mean - worst) / (best - worst), task_count)
        return worst + low * (best - worst), worst + high * (best - worst)
    if is_binary:
        return max(0.0, mean - half_width), min(1.0, mean + half_width)
    return mean - half_width, mean + half_width


def _standard_error(rewards_by_task: Sequence[Sequence[float]], mean: float) -> float:
    """The standard error of the mean. The episodes of one task are correlated, so it is clustered by task."""
    task_count = len(rewards_by_task)
    episode_count = sum(len(rewards) for rewards in rewards_by_task)
    residuals = [math.fsum(rewards) - mean * len(rewards) for rewards in rewards_by_task]
    return math.hypot(*residuals) * math.sqrt(task_count / (task_count - 1)) / episode_count


def _agresti_coull(proportion: float, count: int) -> tuple[float, float]:
    """The 95% interval of a proportion of `count` trials, by Agresti and Coull (1998)."""
    z = NormalDist().inv_cdf(0.975)
    adjusted_count = count + z**2
    centre = (proportion * count + z**2 / 2) / adjusted_count
    half_width = z * math.sqrt(centre * (1 - centre) / adjusted_count)
    return max(0.0, centre - half_width), min(1.0, centre + half_width)


def _t_quantile(probability: float, degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit  # which is slow to import

    return float(stdtrit(degrees_of_freedom, probability))


def pass_at(groups: Sequence[Group]) -> dict[str, dict[str, float]]:
    """Estimate pass@k, the chance that k of a task's episodes include a success. See `_curves` for the result."""
    return _curves(groups, _pass_at_k)


def pass_all(groups: Sequence[Group]) -> dict[str, dict[str, float]]:
    """Estimate pass^k, the chance that k of a task's episodes all succeed. See `_curves` for the result."""
    return _curves(groups, _pass_all_k)


def _curves(groups: Sequence[Group], estimator: _Estimator) -> dict[str, dict[str, float]]:
    """An estimate for each reward that is only ever 0 or 1, keyed by the reward's name, and then by k.

    The values of k are the powers of two up to the group size, and the group size itself.
    """
    by_reward = defaultdict(list)
    for group in groups:
        for name, attempts in values_by_reward(group).items():
            by_reward[name].append(attempts)

    curves = {}
    for name, attempts_by_task in by_reward.items():
        is_binary = all(value in (0, 1) for attempts in attempts_by_task for value in attempts)
        if is_binary:
            curves[name] = _curve(attempts_by_task, estimator)
    return curves


def _curve(attempts_by_task: Sequence[Sequence[float]], estimator: _Estimator) -> dict[str, float]:
    """The mean estimate over the tasks, by k. A task with fewer than k scored episodes is left out for that k."""
    max_k = max(len(attempts) for attempts in attempts_by_task)
    powers_of_two = [2**exponent for exponent in range(max_k.bit_length())]
    curve = {}
    for k in sorted({*powers_of_two, max_k}):
        curve[str(k)] = fmean(estimator(attempts, k) for attempts in attempts_by_task if len(attempts) >= k)
    return curve


def _pass_at_k(attempts: Sequence[float], k: int) -> float:
    """The chance that k of a task's attempts include a success: the unbiased estimator of Chen et al. (2021)."""
    failures = attempts.count(0)
    return 1 - math.comb(failures, k) / math.comb(len(attempts), k)


def _pass_all_k(attempts: Sequence[float], k: int) -> float:
    """The chance that k of a task's attempts all succeed: the unbiased estimator of Yao et al. (2024)."""
    return math.comb(attempts.count(1), k) / math.comb(len(attempts), k)
