"""The `Learner` protocol, with its inputs and results. Importing this loads no torch.

Reinforcement learning and demonstrations both come down to token sequences with a number for each trained token. The
learner knows nothing else about either.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

BuiltInLoss: TypeAlias = Literal["cross_entropy", "importance_sampling", "ppo", "cispo", "gspo"]
LossFunction: TypeAlias = Callable[[Any, Any, Any], Any]
"""A user's loss: maps an example's log-probabilities, sampled log-probabilities and advantages to a loss per token."""


@dataclass(frozen=True)
class TokenSequence:
    """A context, and the target tokens that follow it. Only targets are trained.

    `positions` and `num_untrained` serve Tinker's API. RL and SFT leave them at their defaults.
    """

    context: Sequence[int]
    targets: Sequence[int]
    token_weights: Sequence[float] = ()
    """For each target: its weight in the cross-entropy, or its advantage in a policy-gradient loss."""
    sampled_logprobs: Sequence[float] = ()
    """For each target, if it was sampled: its log-probability at the time of sampling."""
    positions: Sequence[int] = ()
    """If given, `context` is the model's whole input, and target i is predicted at index `positions[i]` of it."""
    num_untrained: int = 0
    """The number of leading targets that get log-probabilities, but no weights or loss. Less than `len(targets)`."""

    @property
    def predicting_positions(self) -> Sequence[int]:
        """For each target, the index of the input token that predicts it."""
        first = len(self.context) - 1
        return self.positions or range(first, first + len(self.targets))


TrainingExample: TypeAlias = Sequence[TokenSequence]
"""Sequences that a loss may treat as a whole, such as the turns of an episode."""


@dataclass(frozen=True, kw_only=True)
class Objective:
    """What to minimise: the summed loss divided by `divisor`, plus `kl_weight` times the summed KL estimates."""

    loss: BuiltInLoss | LossFunction
    divisor: float = 1
    clip: tuple[float, float] = (0, 0)
    """How far below and above 1 the clipping losses let an importance ratio go."""
    max_ratio: float | None = None
    """The cap on importance ratios in `importance_sampling`, `ppo`, `gspo` and the KL term.

    A token above the cap still has a gradient, weighted by the cap: this is truncated importance sampling. `ppo` and
    `gspo` use a higher cap if this one lies inside their clip range. `cispo` and a user's loss bound their own ratios.
    """
    kl_weight: float = 0
    temperature: float = 1


@dataclass(frozen=True, kw_only=True)
class AdamParameters:
    """The settings of one step of AdamW."""

    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0
    max_grad_norm: float = 1
    """0 leaves the gradient unclipped."""


@dataclass(frozen=True, kw_only=True)
class ForwardResult:
    """What `forward_backward` measured."""

    loss: float
    """The objective's value."""
    kl: float
    """The sum of the KL estimates, or 0 if the objective has none."""
    logprobs: list[list[float]]
    """For each example, the log-probabilities of its targets."""
    computed_tokens: int
    """Tokens that went through the model."""
    flat_tokens: int
    """Tokens that the batch would need if its examples shared no prefixes with each other."""


class Learner(Protocol):
    """A model that is being trained, with its optimiser: in this process, or in several processes of a cluster."""

    async def logprobs(
        self, examples: Sequence[TrainingExample], temperature: float = 1, *, without_adapter: bool = False
    ) -> list[list[float]]:
        """For each example, the log-probabilities of its targets. Changes nothing."""

    async def forward_backward(self, examples: Sequence[TrainingExample], objective: Objective) -> ForwardResult:
        """Add the objective's gradient to the accumulated gradient. A failure clears the accumulated gradient."""

    async def optim_step(self, adam: AdamParameters, version: int) -> float:
        """Apply the gradient and clear it. Returns its norm before clipping. Once begun, it cannot be cancelled.

        `version` is the new policy version, which samplers record for the tokens that they sample from these weights.
        """

    async def set_reference(self) -> None:
        """Make the current weights the reference of the KL penalty, in place of the base model."""

    async def save(self, folder: Path) -> None:
        """Write the adapter, or the whole model if every weight is trained, and the optimiser's state."""

    async def export(self, folder: Path) -> int:
        """Write the weights alone, for samplers that have copies of their own. Returns their version."""

    async def restore(self, folder: Path, version: int) -> None:
        """Load what `save` or `export` wrote."""


def default_micro_batch_tokens(device: str, *, is_fused: bool = False) -> int:
    """The default number of distinct tokens per micro-batch. Fused layers store fewer activations, so more fit."""
    if device != "cpu":
        return 4096
    return 1024 if is_fused else 704
