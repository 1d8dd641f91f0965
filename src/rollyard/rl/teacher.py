"""On-policy distillation: a teacher scores the tokens that the policy has sampled.

A token's advantage is the teacher's log-probability of it less the policy's. In expectation, that gives the gradient
of the reverse KL divergence, KL(policy || teacher), of the next token, summed over the contexts that the policy
visits. How a token changes which contexts come later is not counted.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from rollyard.base.prefixes import common_prefix_length
from rollyard.chat.conversation import Conversation
from rollyard.chat.template import Template
from rollyard.engine.learning.interface import Learner, TokenSequence, TrainingExample
from rollyard.errors import RollyardError
from rollyard.records import EpisodeRecord, Group, PolicyRequest

Scorer = Callable[[Sequence[TrainingExample]], Awaitable[list[list[float]]]]
"""For each example, a model's log-probabilities of its targets."""


@dataclass(frozen=True)
class Teacher:
    """A model that scores the policy's tokens, in the policy's own contexts with any hidden examples put back."""

    score: Scorer | None
    """None if the teacher is the base model, which the learner already holds under its adapter."""
    template: Template
    context_length: int | None
    """None if the model states none, or is on a server, which refuses a longer sequence itself."""

    async def teach(self, groups: Sequence[Group], learner: Learner) -> list[Group]:
        """The groups with the teacher's log-probabilities. Each scored episode is then trained on."""
        score = self.score or partial(learner.logprobs, without_adapter=True)
        taught = [episode for group in groups for episode in group if _is_taught(episode)]
        examples = [self._training_example(episode) for episode in taught]
        self._check_lengths(examples)
        logprobs = await score(examples) if examples else []
        by_episode = iter(logprobs)
        return [
            Group(_with_logprobs(episode, next(by_episode)) if _is_taught(episode) else episode for episode in group)
            for group in groups
        ]

    def _check_lengths(self, examples: Sequence[TrainingExample]) -> None:
        """Raise if a sequence exceeds the teacher's context, where most models give meaningless scores and no error."""
        longest = max((len(each.context) + len(each.targets) for example in examples for each in example), default=0)
        if self.context_length and longest > self.context_length:
            raise RollyardError(
                f"the teacher would have to read {longest:,} tokens, and its context holds {self.context_length:,}. "
                "Lower limits.tokens, and leave room for any examples that only the teacher is shown"
            )

    def _training_example(self, episode: EpisodeRecord) -> TrainingExample:
        replaced, replacement = self._differing_prefixes(episode)
        tokens = (turn.tokens for turn in episode.turns if turn.tokens)
        return [TokenSequence([*replacement, *each.context[len(replaced) :]], each.sampled) for each in tokens]

    def _differing_prefixes(self, episode: EpisodeRecord) -> tuple[list[int], list[int]]:
        """The prefix of the policy's prompt, and the one with the few-shot examples that replaces it for the teacher.

        Only that prefix is rendered anew, so the teacher scores the very tokens that the policy sampled.
        """
        if not episode.hidden_examples:
            return [], []
        system = episode.messages[: episode.preamble_length]
        first_message = episode.messages[episode.preamble_length]
        shown, with_examples = (
            Conversation(self.template).context(PolicyRequest(messages, episode.tools or []))
            for messages in ([*system, first_message], [*system, *episode.hidden_examples, first_message])
        )
        same_ending = common_prefix_length(shown[::-1], with_examples[::-1])
        return shown[: len(shown) - same_ending], with_examples[: len(with_examples) - same_ending]


def _is_taught(episode: EpisodeRecord) -> bool:
    return episode.reward is not None and bool(episode.turns)


def _with_logprobs(episode: EpisodeRecord, logprobs: Sequence[float]) -> EpisodeRecord:
    remaining = iter(logprobs)
    turns = [
        replace(turn, teacher_logprobs=list(islice(remaining, len(turn.tokens.sampled)))) if turn.tokens else turn
        for turn in episode.turns
    ]
    return replace(episode, turns=turns, fate="trained")
