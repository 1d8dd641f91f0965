"""Noticing a group whose episodes did not face the same world, so that comparing their rewards means little."""

import logging
from itertools import combinations, islice, takewhile, zip_longest

from rollyard.env.environment import WORLD_REWARD
from rollyard.env.user import USER_FAILED
from rollyard.records import EpisodeRecord, Group

log = logging.getLogger(__name__)

_EXCERPT_CHARS = 80


class SameWorldCheck:
    """Warns, once for each environment, of a group whose episodes got different messages after the same replies."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def observe(self, group: Group) -> None:
        scored = [episode for episode in group if episode.reward is not None]
        if not scored or scored[0].env in self._reported:
            return
        for one, other in combinations(scored, 2):
            if texts := _first_difference(one, other):
                self._reported.add(one.env)
                log.warning(
                    "In %s, two episodes of task %d had the same seed but faced different worlds, and their rewards "
                    "are compared: one was shown %r, and the other %r. Take random numbers from episode.rng. For an "
                    'OpenEnv server that ignores the seed, name the question in the task\'s "reset" field',
                    one.env,
                    one.task,
                    *_excerpts(*texts),
                )
                return


def user_divergence(one: EpisodeRecord, other: EpisodeRecord) -> int | None:
    """The index of the first message at which a simulated user answered two episodes differently, if it did.

    That includes ending only one of them, or failing in one. From there on, the episodes cannot be compared.
    """
    failed_at = [len(episode.messages) for episode in (one, other) if has_user_failed(episode)]
    start = one.simulated_user_from
    if start is not None:
        for index, pair in islice(enumerate(zip_longest(one.messages, other.messages)), start, None):
            message, other_message = pair
            if message != other_message and any(each and each["role"] == "user" for each in pair):
                return min([index, *failed_at])
    return min(failed_at, default=None)


def has_user_failed(episode: EpisodeRecord) -> bool:
    """Whether the episode ended because its simulated user failed."""
    return (episode.error or "").startswith(USER_FAILED)


def _first_difference(one: EpisodeRecord, other: EpisodeRecord) -> tuple[str, str] | None:
    """The texts at which the environment made two episodes differ, or None if it did not before the policy did.

    Messages after the first reply are compared only if the world or a tool returns per-step rewards. Otherwise a
    tool's results may vary, as a search's do, without making the rewards unfair. Nor is a simulated user's
    sampling a difference of worlds.
    """
    span = slice(one.preamble_length, user_divergence(one, other))
    for message, other_message in zip(one.messages[span], other.messages[span], strict=False):
        if "assistant" in (message["role"], other_message["role"]):
            if message != other_message or WORLD_REWARD not in one.reward_values:
                return None
        elif message["content"] != other_message["content"]:
            return message["content"], other_message["content"]
    return None


def _excerpts(one: str, other: str) -> list[str]:
    """The part of each text around the first character at which they differ."""
    common = list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
    start = max(0, len(common) - _EXCERPT_CHARS // 2)
    return [text[start : start + _EXCERPT_CHARS] for text in (one, other)]
