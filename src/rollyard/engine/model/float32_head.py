"""An LM head's matrix product with a float32 result, for a model that otherwise computes in bfloat16.

A bfloat16 logit between 16 and 32 is a multiple of 0.125, so rounding alone would move a probability by up to 13%.
"""

from typing import Any

import torch
from torch import Tensor

_WEIGHTS_PER_CHUNK = 1 << 20


def float32_linear(layer: torch.nn.Linear, x: Tensor) -> Tensor:
    """The layer's output in float32, whatever the dtype of its input and weights, and also under autocast."""
    with torch.autocast(x.device.type, enabled=False):
        y: Tensor = _Float32Product.apply(x.flatten(0, -2), layer.weight)  # type: ignore[no-untyped-call]
    if layer.bias is not None:
        y = y + layer.bias
    return y.view(*x.shape[:-1], y.shape[-1])


class _Float32Product(torch.autograd.Function):
    """x @ weight.T in float32, with no float32 copy of the weight. Gradients are computed in bfloat16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        if x.device.type == "cuda":
            # Only here has torch a product of bfloat16 matrices that keeps its float32 sums.
            return torch.mm(x.bfloat16(), weight.bfloat16().T, out_dtype=torch.float32)
        x = x.float()
        return torch.cat([x @ chunk.float().T for chunk in weight.split(_WEIGHTS_PER_CHUNK // x.shape[1])], 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        dy = dy.bfloat16()
        d_weight = dy.T @ x.bfloat16() if ctx.needs_input_grad[1] else None
        return dy @ weight.bfloat16(), d_weight
