"""Adding a LoRA adapter to a model, and loading an adapter's weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from rollyard.config import ADAPTER_WEIGHTS
from rollyard.errors import InputError, one_line, suggest

_UNADAPTABLE_LAYERS = ("mixer.out_proj", "mamba.out_proj")
"""Mamba's kernels read these layers' weights directly, which would bypass an adapter."""


class LoraShape(NamedTuple):
    """A LoRA adapter's rank, alpha and target layers."""

    rank: int
    alpha: float = 32
    targets: Sequence[str] = ()
    """Suffixes of the names of the layers to adapt. Empty means every linear layer but the LM head."""


def add_adapter(model: Any, shape: LoraShape) -> Any:
    """Wrap the model's layers in place, and return the peft model around it."""
    linear_names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    for target in shape.targets:  # peft raises only if no target at all matches
        if getattr(model, target, None) is model.get_output_embeddings():
            raise InputError(f'lora_targets: "{target}" is the model\'s head, which cannot have an adapter')
        if not any(f".{name}".endswith(f".{target}") for name in linear_names):
            known = sorted({name.rpartition(".")[2] for name in linear_names})
            raise InputError(f'lora_targets: the model has no linear layer "{target}"; {suggest(target, known)}')
    config = peft.LoraConfig(
        r=shape.rank,
        lora_alpha=shape.alpha,  # type: ignore[arg-type]
        target_modules=list(shape.targets) or "all-linear",
        exclude_modules=[name for name in linear_names if name.endswith(_UNADAPTABLE_LAYERS)] or None,
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, config).eval()


def load_onto(model: Any, folder: str) -> Any:
    """Put the peft adapter in a folder, of any kind, on its base model. Returns the peft model.

    An adapter that was trained with another vocabulary holds the embeddings for it, and the model is resized to those.
    """
    embeddings = model.get_input_embeddings()
    [layer_name] = [name for name, module in model.named_modules() if module is embeddings]
    for name, tensor in peft.load_peft_weights(folder, "cpu").items():
        if f".{layer_name}." in name and name.endswith(".weight") and len(tensor) != len(embeddings.weight):
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    try:
        return peft.PeftModel.from_pretrained(model, folder)
    except RuntimeError as error:  # torch's error for a weight of the wrong shape
        raise InputError(f"the adapter in {folder} does not fit its base model: {one_line(error):.400}") from None


def load_adapter(adapter: Any, folder: Path) -> None:
    """Load saved weights into an adapter. Raises if one does not fit, where peft would silently skip it."""
    saved = load_file(folder / ADAPTER_WEIGHTS)
    current = peft.get_peft_model_state_dict(adapter, save_embedding_layers=False)
    for name, tensor in saved.items():
        if name not in current or current[name].shape != tensor.shape:
            expected = f"one of shape {list(current[name].shape)}" if name in current else "none"
            raise InputError(
                f"the adapter was made for another model: its {name} has shape {list(tensor.shape)}, "
                f"where this model takes {expected}"
            )
    peft.set_peft_model_state_dict(adapter, saved)
