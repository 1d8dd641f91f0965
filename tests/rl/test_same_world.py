"""The warning about a group whose episodes faced different worlds."""

import pytest

from rollyard.records import EpisodeRecord, Group, RewardValue
from rollyard.rl.rollout.same_world import SameWorldCheck


def episode(*texts, reward_name="world", reward=0.0):
    """An episode in which the environment and the policy take turns to say `texts`."""
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    reward_values = {reward_name: RewardValue(0.0)}
    return EpisodeRecord(
        env="game", task=0, seed=0, outcome="completed", reward=reward, reward_values=reward_values, messages=messages
    )


@pytest.mark.parametrize(
    ("episodes", "is_reported"),
    [
        ([episode("1 + 1?", reward_name="correct"), episode("2 + 2?", reward_name="correct")], True),
        ([episode("Guess.", "b", "cold"), episode("Guess.", "a", "hot"), episode("Guess.", "a", "cold")], True),
        ([episode("Guess.", "a", "hot"), episode("Guess.", "b", "cold")], False),
        ([episode("Time?", "ask", time, reward_name="correct") for time in ("9:00", "9:01")], False),
        ([episode("Guess.", "a", "hot"), episode("Guess.", "a", "Error", reward=None)], False),
    ],
)
def test_only_a_difference_that_the_world_made_is_reported(caplog, episodes, is_reported):
    SameWorldCheck().observe(Group(episodes))
    assert ("faced different worlds" in caplog.text) == is_reported


def test_the_warning_shows_where_long_messages_differ(caplog):
    SameWorldCheck().observe(Group(episode("Rules. " * 100 + animal) for animal in ("cat", "dog")))
    assert "Rules. cat" in caplog.text
