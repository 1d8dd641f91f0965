"""Whether two ways to the same log-probabilities agree."""

from collections.abc import Sequence

import torch

from rollyard.errors import RollyardError
from rollyard.learning.scoring import Forest
from rollyard.model.network import Network
from rollyard.records import Lesson

_TURNS = 4
_CLEARLY = 3
_ROUNDING = 1e-4
_TELLING_TOKENS = 16
_FAR = 0.5


@torch.no_grad()
def audit(network: Network, batch: Sequence[Lesson], temperature: float, url: str) -> None:
    """Raise if the server at the URL has not sampled from the policy.

    In bfloat16 no fixed gap tells a fault from rounding. So this asks what else would explain the figures better.
    """
    current = [trace for lesson in batch for trace in lesson.traces if set(trace.versions) == {network.version}]
    if not (traces := current[:: len(current) // (2 * _TURNS) + 1]):
        return
    # Rounding can favour a wrong explanation of a few tokens, or of tokens that any model would be sure of.
    drawn = {
        pair
        for trace in traces
        for pair in zip(trace.sampled, (round(each, 1) for each in trace.logprobs), strict=True)
    }
    noise = _ROUNDING if sum(logprob < 0 for _, logprob in drawn) >= _TELLING_TOKENS else _FAR / 2
    forest = Forest(traces, flat=network.why_flat is not None)
    reported = torch.tensor([logprob for trace in traces for logprob in trace.logprobs], device=network.device)

    def gap(temperature: float) -> float:
        return float((forest.logprobs(network, temperature) - reported).abs().mean())

    own = gap(temperature)
    with network.adapter.disable_adapter():
        if own > _CLEARLY * gap(temperature) + noise:
            raise RollyardError(f"{url} serves the base model in place of the adapter: start vLLM with --enable-lora")
    if temperature != 1 and own > _CLEARLY * gap(1) + noise:
        raise RollyardError(
            f"{url} gives log-probabilities from before the temperature: start vLLM with "
            "--logprobs-mode processed_logprobs"
        )
    if own > _FAR:
        raise RollyardError(f"{url} serves another model: its log-probabilities are off by {own:.2g} on average")


@torch.no_grad()
def tree_gap(network: Network, batch: Sequence[Lesson], temperature: float) -> float | None:
    """The largest difference between the tree's log-probabilities and those of the model's own attention."""
    traces = [trace for lesson in batch for trace in lesson.traces][:_TURNS]
    if network.why_flat or not traces:
        return None
    tree = Forest(traces).logprobs(network, temperature)
    with network.stock_attention():
        flat = torch.cat([Forest([trace], flat=True).logprobs(network, temperature) for trace in traces])
    return float((tree - flat).abs().max())
