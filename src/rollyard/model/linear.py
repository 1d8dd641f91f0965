"""Faster linear layers for frozen float32 weights on an x86 CPU, with or without LoRA.

Torch sends float32 products to MKL, which on AMD processors is less than half as fast as the oneDNN that it also
ships. And peft's layer makes three tensors the size of its output where one will do.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor


def accelerate(model: Any) -> None:
    """Replace the forward pass of the layers that qualify. Their weights, and so saved adapters, are untouched."""
    on_x86 = model.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (on_x86 and model.dtype == torch.float32 and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    for module in model.modules():
        base = module.base_layer if type(module) is lora.Linear else module
        if type(base) is torch.nn.Linear and not base.weight.requires_grad:
            module.forward = partial(_plain, base) if module is base else partial(_adapted, module)


def _plain(layer: torch.nn.Linear, x: Tensor) -> Tensor:
    return _linear(x, layer, None, None, 0)


def _adapted(layer: Any, x: Tensor) -> Tensor:
    if layer.disable_adapters:
        return _plain(layer.base_layer, x)
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return _linear(x, layer.base_layer, down, up, layer.scaling["default"])


def _linear(x: Tensor, layer: torch.nn.Linear, down: Tensor | None, up: Tensor | None, scale: float) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    y: Tensor = _FrozenLinear.apply(rows, layer.weight, layer.bias, down, up, scale)  # type: ignore[no-untyped-call]
    return y.view(*x.shape[:-1], y.shape[-1])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, by the operator that torch.compile uses for it."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]


class _FrozenLinear(torch.autograd.Function):
    """y = x @ weight.T + bias + scale * (x @ down.T) @ up.T, where only x, down and up have gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Any, up: Any, scale: float) -> Tensor:
        y, ctx.scale = _product(x, weight, bias), scale
        if down is None:
            ctx.save_for_backward(weight)
            return y
        low = x @ down.T
        ctx.save_for_backward(weight, x, low, down, up)
        return y.addmm_(low, up.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, *adapter = ctx.saved_tensors
        dx = _product(dy, weight.T) if ctx.needs_input_grad[0] else None
        if not adapter:
            return dx, None, None, None, None, None
        x, low, down, up = adapter
        dlow = (dy @ up).mul_(ctx.scale)
        if dx is not None:
            dx.addmm_(dlow, down)
        return dx, None, None, dlow.T @ x, dy.T @ (low * ctx.scale), None
