"""The forward pass of a mixture's experts with a LoRA adapter, which never merges it into their weights.

peft adds the adapter to a copy of all the experts' weights, in every pass. That copy costs more than decoding a token,
and in bfloat16 it rounds most of a small update away.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from torch.nn import functional
from transformers.integrations import moe

_RANK_MULTIPLE = 8
"""Grouped matrix products need rows of a multiple of 16 bytes."""


def is_gated_experts(module: Any) -> bool:
    """Whether a module holds stacked experts in transformers' common form, with a `gate_up_proj` and a `down_proj`."""
    return getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", True)


def use_unmerged_expert_adapters(model: Any) -> None:
    """Replace peft's forward pass for all the adapted experts in a model."""
    for module in model.modules():
        if isinstance(module, ParamWrapper) and is_gated_experts(module.get_base_layer()):
            # There is a wrapper for each adapted matrix, one around the other. The model calls only the outermost.
            wrappers = {inner.parameter_name: inner for inner in module.modules() if isinstance(inner, ParamWrapper)}
            module.forward = partial(_forward, module.get_base_layer(), wrappers)  # type: ignore[method-assign]


def _forward(
    experts: Any,
    wrappers: Mapping[str, Any],
    hidden_states: Tensor,  # (tokens, width)
    top_k_index: Tensor,  # (tokens, experts per token)
    top_k_weights: Tensor,
) -> Tensor:
    """The weighted sum of the outputs of each token's experts."""
    # There is a row for each token and expert of its choice, in order of expert.
    expert_of_row, order = top_k_index.flatten().sort()
    rows = hidden_states[order // top_k_index.shape[1]]
    is_batched = moe.get_best_experts_implementation(experts, hidden_states, top_k_index) == "batched_mm"
    linear = _linear_by_expert(experts, expert_of_row, is_batched=is_batched and not torch.is_grad_enabled())

    def project(name: str, x: Tensor) -> Tensor:
        y = linear(x, getattr(experts, name))
        if experts.has_bias:
            y = y + getattr(experts, f"{name}_bias")[expert_of_row]
        if name in wrappers and not wrappers[name].disable_adapters:
            down, up, scaling = _factors(wrappers[name], is_transposed=experts.is_transposed)
            y = y.add(linear(linear(x, down), up), alpha=scaling)
        return y

    outputs = project("down_proj", experts._apply_gate(project("gate_up_proj", rows)))
    outputs_by_token = torch.empty_like(outputs).index_copy(0, order, outputs).view(*top_k_index.shape, -1)
    return (outputs_by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _linear_by_expert(experts: Any, expert_of_row: Tensor, *, is_batched: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """A function of rows and stacked matrices, which multiplies each row by its own expert's matrix.

    A batched product copies a matrix for each row. On a GPU, transformers prefers it for few rows, and where a CUDA
    graph cannot capture a grouped one.
    """
    is_transposed = experts.is_transposed
    if is_batched:
        return lambda x, weights: moe._batched_linear(x, weights[expert_of_row], is_transposed=is_transposed)
    expert_numbers = torch.arange(experts.num_experts, device=expert_of_row.device)
    ends = torch.searchsorted(expert_of_row, expert_numbers, right=True, out_int32=True)
    return lambda x, weights: moe._grouped_linear(x, weights, ends, is_transposed=is_transposed)


def _factors(wrapper: Any, *, is_transposed: bool) -> tuple[Tensor, Tensor, float]:
    """An adapter's down and up matrices, stacked as the experts' own are, and its scaling."""
    left, right, scaling = wrapper.get_delta_factors("default")
    padding = -left.shape[2] % _RANK_MULTIPLE
    left = functional.pad(left, (0, padding)).contiguous()
    right = functional.pad(right, (0, 0, 0, padding)).contiguous()
    return (left, right, scaling) if is_transposed else (right, left, scaling)
