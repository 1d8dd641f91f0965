"""From groups of episodes to their advantages, and from those to minibatches for a policy-gradient loss."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple, cast

from rollyard.config import EPISODE_LEVEL_LOSSES, Settings
from rollyard.engine.learning.interface import BuiltInLoss, LossFunction, Objective, TokenSequence, TrainingExample
from rollyard.records import EpisodeRecord, Group, TurnTokens
from rollyard.rl.advantages import ADVANTAGE_FUNCTIONS, AdvantageFunction, compute_advantages
from rollyard.rl.training.updates import Minibatch
from rollyard.rl.turn_advantages import with_turn_advantages

MAX_RATIO = 2.0
"""The `max_ratio` of off-policy training, so that no token can outweigh the rest."""


class EpisodeMinibatch(NamedTuple):
    """A minibatch, with the episodes that it was made from."""

    minibatch: Minibatch
    episodes: list[EpisodeRecord]
    """One episode per example, in the same order."""


def with_advantages(group: Group, settings: Settings, advantage: AdvantageFunction | None = None) -> Group:
    """The group with the advantages that the settings ask for. `advantage` is the user's own function, if any."""
    remove_constant = settings.remove_constant_reward_groups
    if settings.credit == "turn":
        return with_turn_advantages(
            group, discount=settings.discount, estimator=settings.advantage, remove_constant=remove_constant
        )
    advantage = advantage or ADVANTAGE_FUNCTIONS[settings.advantage]
    return compute_advantages(group, advantage, remove_constant=remove_constant)


def minibatches(
    groups: Sequence[Group], settings: Settings, custom_loss: LossFunction | None = None
) -> list[EpisodeMinibatch]:
    """Split a step's groups into up to `updates_per_batch` minibatches.

    A minibatch with no gradient is left out: Adam's momentum alone would move the weights.
    """
    # An episode whose advantage is 0 still counts in the loss's divisor, but usually needs no forward pass.
    needs_every_episode = _has_gradient_at_zero_advantage(settings, custom_loss)
    result = []
    for episodes in _split(groups, settings.updates_per_batch):
        tokens = sum(len(turn.sampled) for episode in episodes for turn in turn_tokens_of(episode))
        with_tokens = [episode for episode in episodes if episode.turns]
        with_gradient = [episode for episode in with_tokens if episode.has_signal or needs_every_episode]
        if with_gradient:
            objective = objective_for(settings, episodes=len(episodes), tokens=tokens, custom_loss=custom_loss)
            examples = [
                _training_example_with_advantages(episode, settings.teacher.effective_weight)
                for episode in with_gradient
            ]
            result.append(EpisodeMinibatch(Minibatch(examples, objective, tokens), with_gradient))
    return result


def _has_gradient_at_zero_advantage(settings: Settings, custom_loss: LossFunction | None) -> bool:
    """Whether the objective may have a term that does not depend on the advantage, such as a KL penalty."""
    return bool(settings.kl_coefficient or custom_loss)


def objective_for(
    settings: Settings, *, episodes: int, tokens: int, custom_loss: LossFunction | None = None
) -> Objective:
    """The objective for a minibatch with this many episodes and sampled tokens."""
    is_off_policy = settings.max_staleness > 0 or settings.updates_per_batch > 1
    return Objective(
        loss=custom_loss or cast(BuiltInLoss, settings.loss),
        divisor=episodes if settings.loss in EPISODE_LEVEL_LOSSES else tokens,
        clip=settings.clip,
        max_ratio=MAX_RATIO if is_off_policy else None,
        kl_weight=settings.kl_coefficient / tokens,
        temperature=settings.sampling.temperature,
    )


def turn_tokens_of(episode: EpisodeRecord) -> list[TurnTokens]:
    """The exact tokens of each of the episode's turns."""
    return [turn.tokens for turn in episode.turns if turn.tokens]


def example_for_logprobs(turns: Sequence[TurnTokens]) -> TrainingExample:
    """An episode's turns with no advantages, for `Learner.logprobs`."""
    return [TokenSequence(turn.context, turn.sampled) for turn in turns]


def example_with_uniform_advantage(turns: Sequence[TurnTokens], advantage: float) -> TrainingExample:
    """The training example of an episode's turns. Every sampled token gets the same advantage."""
    return [TokenSequence(turn.context, turn.sampled, [advantage] * len(turn.sampled), turn.logprobs) for turn in turns]


def _training_example_with_advantages(episode: EpisodeRecord, teacher_weight: float) -> TrainingExample:
    """The training example of an episode. A token has its turn's advantage, mixed with the teacher's if it has one."""
    sequences = []
    for turn in episode.turns:
        if tokens := turn.tokens:
            advantage = (episode.advantage or 0) if turn.advantage is None else turn.advantage
            advantages = [advantage] * len(tokens.sampled)
            if turn.teacher_logprobs:
                advantages = [
                    (1 - teacher_weight) * advantage + teacher_weight * (teacher_logprob - sampled_logprob)
                    for teacher_logprob, sampled_logprob in zip(turn.teacher_logprobs, tokens.logprobs, strict=True)
                ]
            sequences.append(TokenSequence(tokens.context, tokens.sampled, advantages, tokens.logprobs))
    return sequences


def _split(groups: Sequence[Group], count: int) -> list[list[EpisodeRecord]]:
    """Divide the episodes to train on into `count` lists of about equal size.

    If there are enough groups, each stays whole, because its episodes share a prefix that is computed only once.
    """
    units = []  # lists of episodes that stay together
    for group in groups:
        trained = [episode for episode in group if episode.fate == "trained" and episode.turns]
        if trained:
            units.append(trained)
    if len(units) < count:
        units = [[episode] for unit in units for episode in unit]
    bounds = [len(units) * index // count for index in range(count + 1)]
    return [list(chain.from_iterable(units[start:end])) for start, end in pairwise(bounds)]
