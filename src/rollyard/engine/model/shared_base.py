"""Several LoRA adapters on one copy of a base model's weights."""

import copy
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch

from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.model.lora import LoraShape


def with_adapter(base: LanguageModel, lora: LoraShape, seed: int) -> LanguageModel:
    """A model with a new adapter, which shares the frozen weights and the thread of `base`. Call it on that thread.

    Its modules are its own. So are its adapter, gradients and caches, whatever other such models do meanwhile.
    """
    # What is in this memo is not copied. The faster layers belong to `base`, and the new model makes its own.
    memo: dict[int, Any] = {id(tensor): tensor for tensor in chain(base.hf_model.parameters(), base.hf_model.buffers())}
    memo |= {id(vars(module)["forward"]): None for module in base.hf_model.modules() if "forward" in vars(module)}
    with nullcontext() if base.needs_padding else base.stock_attention():
        hf_model = copy.deepcopy(base.hf_model, memo)
    for module in hf_model.modules():
        vars(module).pop("forward", None)

    torch.default_generator.manual_seed(seed)
    return LanguageModel(hf_model, lora=lora, worker=base.worker, base=base)
