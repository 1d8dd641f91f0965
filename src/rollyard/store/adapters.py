"""Reading a folder of saved weights, such as a peft adapter that was made elsewhere, without loading torch."""

import json
import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rollyard.base.textfiles import read_text
from rollyard.config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rollyard.errors import InputError, one_line

_LORA_VARIANT_KEYS = (
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "modules_to_save",
    "trainable_token_indices",
)
"""Keys of peft's config that make an adapter more than plain LoRA of one rank."""
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of init_lora_weights that leave the base model as it is. PiSSA and its like change it."""
_LAYER_KEYS = ("target_modules", "exclude_modules", "target_parameters", "rank_pattern", "alpha_pattern")
"""Keys of peft's config that say which layers have an adapter, and of what shape."""
_FUSED_EXPERTS_PATTERN = r".*\.gate_up_proj"
"""The key under which peft doubles the rank and alpha of a mixture's fused gate and up projections."""
_TEXT_MODEL_NAMES = {"language_model", "text_model"}
"""The names under which multimodal models hold their text model."""

CHAT_TEMPLATE = "chat_template.jinja"
NAMED_CHAT_TEMPLATES = "additional_chat_templates"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
VOCABULARY_FILES = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt")
"""Patterns for the files that hold a tokenizer's tokens. A folder with none of them has no tokenizer of its own."""
_TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    TOKENIZER_CONFIG,
    CHAT_TEMPLATE,
    f"{NAMED_CHAT_TEMPLATES}/*.jinja",
    GENERATION_CONFIG,
)
_SAVED_NAME = re.compile(rf"\w[\w.]*|{NAMED_CHAT_TEMPLATES}/\w[^/]*")
"""The form of the names that transformers saves. It leaves out hidden files, and copies such as `x (1).model`."""


def is_tokenizer_file(name: str) -> bool:
    """Whether a path within a model's folder is of its tokenizer, its chat templates or its generation config."""
    return bool(_SAVED_NAME.fullmatch(name)) and any(fnmatchcase(name, pattern) for pattern in _TOKENIZER_FILES)


@dataclass(frozen=True)
class WeightLayout:
    """How a model must be built for some saved weights, and their optimiser's state, to fit it."""

    is_multimodal: bool
    """Whether they are of a whole multimodal model, and not of a model that has only text layers."""
    adapter_layers: dict[str, Any]
    """The part of an adapter's peft config that picks its layers. Empty for a whole model."""


def read_layout(folder: Path) -> WeightLayout | None:
    """The layout of the adapter or whole model in a folder.

    None if it holds neither, or they are damaged. Damage is reported when the weights themselves are read.
    """
    try:
        if not (folder / ADAPTER_CONFIG).is_file():
            return WeightLayout("text_config" in json.loads(read_text(folder / "config.json")), {})
        config = {**json.loads(read_text(folder / ADAPTER_CONFIG))}
        names = _weight_names(folder / ADAPTER_WEIGHTS) if (folder / ADAPTER_WEIGHTS).is_file() else []
    except (OSError, ValueError, TypeError, InputError):
        return None
    is_multimodal = any(_TEXT_MODEL_NAMES.intersection(name.split(".")) for name in names)
    return WeightLayout(is_multimodal, {key: config[key] for key in _LAYER_KEYS if config.get(key)})


def tokenizer_files(folder: Path) -> list[str]:
    """The relative paths of a folder's tokenizer, chat templates and generation config. It may have none of them."""
    files = {file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern) if file.is_file()}
    return sorted(filter(is_tokenizer_file, (file.relative_to(folder).as_posix() for file in files)))


def read_chat_template(folder: Path) -> str | dict[str, str] | None:
    """A folder's chat template, as a tokenizer holds it: one template, several by name, or None."""
    templates = {file.stem: read_text(file) for file in folder.glob(f"{NAMED_CHAT_TEMPLATES}/*.jinja")}
    if (folder / CHAT_TEMPLATE).is_file():
        templates["default"] = read_text(folder / CHAT_TEMPLATE)
    if templates:
        return templates["default"] if list(templates) == ["default"] else templates
    if not (folder / TOKENIZER_CONFIG).is_file():
        return None
    in_config: str | list[dict[str, str]] | None = json.loads(read_text(folder / TOKENIZER_CONFIG)).get("chat_template")
    if isinstance(in_config, list):
        return {entry["name"]: entry["template"] for entry in in_config}
    return in_config


def adapter_settings(folder: Path) -> dict[str, Any]:
    """The training settings that match a LoRA adapter: its base model, rank, alpha and target modules."""
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / name).is_file():
            hint = "; to start from a whole model, set model to its folder" if (folder / "config.json").exists() else ""
            raise InputError(f"checkpoints.start_from: {folder} is not a peft adapter's folder: it has no {name}{hint}")
    try:
        config = {**json.loads(read_text(folder / ADAPTER_CONFIG))}
        _check_is_plain_lora(config, folder)
        rank = int(config["r"])
        # rsLoRA scales by alpha / sqrt(rank), and plain LoRA by alpha / rank. This alpha keeps the scale.
        alpha_factor = math.sqrt(rank) if config.get("use_rslora") else 1
        alpha = config["lora_alpha"] * alpha_factor
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{folder / ADAPTER_CONFIG}: not a LoRA config ({one_line(error)})") from None
    settings = {"lora_rank": rank, "lora_alpha": alpha, "lora_targets": _target_modules(folder / ADAPTER_WEIGHTS)}
    if base := config.get("base_model_name_or_path"):
        settings["model"] = base
    return settings


def _check_is_plain_lora(config: dict[str, Any], folder: Path) -> None:
    unsupported = [key for key in _LORA_VARIANT_KEYS if config.get(key)]
    if _doubles_only_fused_experts(config):
        unsupported = [key for key in unsupported if key not in ("rank_pattern", "alpha_pattern")]
    if config.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if config.get("bias", "none") != "none":
        unsupported.append("bias")
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        unsupported.append("init_lora_weights")
    if unsupported:
        raise InputError(
            f"checkpoints.start_from: only plain LoRA can be trained on, and {folder / ADAPTER_CONFIG} has "
            f"{unsupported[0]} = {config.get(unsupported[0])!r}. Merge it into its model, and set model to that"
        )


def _doubles_only_fused_experts(config: dict[str, Any]) -> bool:
    """Whether an adapter's only other rank is the one that peft itself gives to fused experts, at the same scale."""
    return (
        config.get("rank_pattern") == {_FUSED_EXPERTS_PATTERN: 2 * config.get("r", 0)}
        and config.get("alpha_pattern") == {_FUSED_EXPERTS_PATTERN: 2 * config.get("lora_alpha", 0)}
        and not config.get("use_rslora")
    )


def _target_modules(weights: Path) -> list[str]:
    """The names of the adapted modules, such as `q_proj` or `experts`.

    They are read from the weights, because the config may give only a regular expression.
    """
    names = _weight_names(weights)
    if others := [name for name in names if not name.endswith((".lora_A.weight", ".lora_B.weight"))]:
        raise InputError(
            f"checkpoints.start_from: only adapters of linear layers can be trained on, and {weights} has {others[0]}. "
            "Merge it into its model, and set model to that"
        )
    # Where a module has two adapted parameters, as fused experts do, peft puts the first under "base_layer".
    return sorted({name.replace(".base_layer", "").split(".")[-3] for name in names})


def _weight_names(weights: Path) -> list[str]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(weights, "numpy") as tensors:
            return list(tensors.keys())
    except (SafetensorError, OSError) as error:
        raise InputError(f"{weights} is damaged: {error}") from None
