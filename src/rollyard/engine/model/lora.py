"""Adding a LoRA adapter to a model, loading an adapter's weights, and merging them."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from rollyard.config import ADAPTER_WEIGHTS
from rollyard.engine.model.expert_lora import is_gated_experts, use_unmerged_expert_adapters
from rollyard.engine.model.parts import text_model_of
from rollyard.errors import InputError, one_line, suggest

_UNADAPTABLE_LAYERS = ("mixer.out_proj", "mamba.out_proj")
"""Mamba's kernels read these layers' weights directly, which would bypass an adapter."""
_ROUTER_NAMES = {"router", "gate", "router_gate", "shared_expert_gate"}
"""The names of the modules that weigh a mixture's experts."""
_MLP_NAMES = {"mlp", "ffn", "feed_forward", "block_sparse_moe", "experts", "shared_experts", "shared_mlp", "fc1", "fc2"}
_EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")
_EXPERT_PROJECTIONS = ("gate_proj", "up_proj", *_EXPERT_WEIGHTS)


class LoraShape(NamedTuple):
    """A LoRA adapter's rank, alpha and target layers."""

    rank: int
    alpha: float = 32
    targets: Sequence[str] = ()
    """Suffixes of the names of the layers to adapt. Empty means all that can be."""
    saved_layers: Mapping[str, Any] | None = None
    """The `adapter_layers` of saved weights that are to be loaded. They take the place of `targets`."""


class _Layer(NamedTuple):
    """A linear layer, or the fused experts of a mixture."""

    name: str
    is_experts: bool = False

    @property
    def names(self) -> list[str]:
        """Every name by which a target can pick it."""
        projections = _EXPERT_PROJECTIONS if self.is_experts else ()
        return [self.name, *(f"{self.name}.{projection}" for projection in projections)]

    def matches(self, target: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for name in self.names)


def add_adapter(model: Any, shape: LoraShape) -> Any:
    """Wrap the model's layers in place, and return the peft model around it."""
    for target in shape.targets:
        if getattr(model, target, None) is model.get_output_embeddings():
            raise InputError(f'lora_targets: "{target}" is the model\'s head, which cannot have an adapter')
    layers = shape.saved_layers or _choose_layers(model, shape.targets)
    config = peft.LoraConfig(r=shape.rank, lora_alpha=shape.alpha, task_type="CAUSAL_LM", **deepcopy(layers))  # type: ignore[arg-type]
    try:
        with _allowing_tied_layers():
            adapter = peft.get_peft_model(model, config).eval()
    except peft.NoMatchingPeftModuleError as error:
        raise InputError(f"the adapter was made for another model: {one_line(error):.400}") from None
    if any(map(is_gated_experts, model.modules())):
        # peft has shortened the names. On loading, it would take a bare "up_proj" for the experts at twice the rank.
        config.target_modules = list(adapter.targeted_module_names)
    use_unmerged_expert_adapters(model)
    return adapter


def layers_of_parts(model: Any, *, attention: bool, mlp: bool, head: bool) -> dict[str, Any]:
    """The `saved_layers` of an adapter on whole parts of a model. A recurrent layer counts as attention."""
    layers = [
        layer for layer in _adaptable_layers(model) if (mlp if _MLP_NAMES & set(layer.name.split(".")) else attention)
    ]
    if head:
        layers += [_Layer(name) for name, module in model.named_modules() if module is model.get_output_embeddings()]
    return _config_arguments(layers)


def _choose_layers(model: Any, targets: Sequence[str]) -> dict[str, Any]:
    """The arguments of peft's config that adapt the layers that `targets` name, or all that can be adapted."""
    layers = list(_adaptable_layers(model))
    for target in targets:
        if not any(layer.matches(target) for layer in layers):
            known = sorted({layer.name.rpartition(".")[2] for layer in layers})
            raise InputError(
                f'lora_targets: the model has no linear layer "{target}" that can have an adapter; '
                f"{suggest(target, known)}"
            )
    if targets:
        layers = [layer for layer in layers if any(layer.matches(target) for target in targets)]
    return _config_arguments(layers)


def _config_arguments(layers: Sequence[_Layer]) -> dict[str, Any]:
    experts = [layer.name for layer in layers if layer.is_experts]
    return {
        "target_modules": [layer.name for layer in layers if not layer.is_experts],
        "target_parameters": [f"{name}.{weight}" for name in experts for weight in _EXPERT_WEIGHTS] or None,
    }


def _adaptable_layers(model: Any) -> Iterator[_Layer]:
    """The text model's linear layers and experts, without its routers.

    vLLM applies an adapter to just these. It takes a layer's experts only with both of their matrices, and misreads
    what peft saves for experts of another form, such as Llama 4's and Nemotron-H's.
    """
    text_modules = set(text_model_of(model).modules()) - {model.get_output_embeddings()}
    routers = {
        module
        for mixture in text_modules
        if hasattr(mixture, "experts")
        for name, child in mixture.named_children()
        if name in _ROUTER_NAMES
        for module in child.modules()
    }
    for name, module in model.named_modules():
        if module not in text_modules or module in routers or name.endswith(_UNADAPTABLE_LAYERS):
            continue
        if isinstance(module, torch.nn.Linear | Conv1D):
            yield _Layer(name)
        elif is_gated_experts(module):
            yield _Layer(name, is_experts=True)


def load_onto(model: Any, folder: str) -> Any:
    """Put the peft adapter in a folder, of any kind, on its base model. Returns the peft model.

    An adapter that was trained with another vocabulary holds the embeddings for it, and the model is resized to those.
    """
    embeddings = model.get_input_embeddings()
    [layer_name] = [name for name, module in model.named_modules() if module is embeddings]
    saved = peft.load_peft_weights(folder, "cpu")
    for name, tensor in saved.items():
        if f".{layer_name}." in name and name.endswith(".weight") and len(tensor) != len(embeddings.weight):
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    try:
        with _allowing_tied_layers():
            adapter = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    except RuntimeError as error:  # torch's error for a weight of the wrong shape
        raise InputError(f"the adapter in {folder} does not fit its base model: {one_line(error):.400}") from None
    use_unmerged_expert_adapters(model)
    return adapter


def merge_adapter(adapter: Any) -> Any:
    """Add a peft model's adapter to the base model's weights, and return the base model.

    Adapted embeddings and an adapted LM head are untied first, or merging into one would change the other.
    """
    model = adapter.get_base_model()
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if isinstance(layer, BaseTunerLayer):
            base_layer: Any = layer.get_base_layer()
            base_layer.weight = torch.nn.Parameter(base_layer.weight.detach().clone())
            model.config.tie_word_embeddings = False
    return adapter.merge_and_unload()


@contextmanager
def _allowing_tied_layers() -> Iterator[None]:
    """Hide peft's warning that an adapter on a tied layer is hard to merge. `merge_adapter` handles that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        yield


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
