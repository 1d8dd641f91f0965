"""From a model's name to its weights and tokenizer, on the device and in the type that suit this machine."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers
from safetensors import SafetensorError

from rollyard.concurrency import Worker
from rollyard.config import Settings
from rollyard.errors import InputError, one_line
from rollyard.model.hardware import keep_freed_memory, pick_device, pick_dtype
from rollyard.model.network import Network

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    network: Network
    tokenizer: Any
    stop: list[int]
    context_length: int | None


def load(settings: Settings, worker: Worker | None = None, *, trainable: bool) -> Loaded:
    device = pick_device(settings.device)
    dtype = pick_dtype(settings.dtype, device)
    # Small updates vanish when added to bfloat16 weights, so weights that are trained stay in float32.
    mixed = trainable and settings.lora_rank == 0 and dtype != torch.float32
    name = settings.model
    is_adapter = Path(name, "adapter_config.json").is_file()
    if Path(name).is_absolute() and not (is_adapter or Path(name, "config.json").is_file()):
        raise InputError(f"model {name} was not found: that is not a folder with a config.json")
    transformers.utils.logging.disable_progress_bar()
    try:
        base = _base_of(name) if is_adapter else name
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32 if mixed else dtype)
    except OSError as error:
        raise InputError(
            f'model "{name}" was not found. It must be a folder, or a Hugging Face id that this machine can download '
            f"(a gated one needs HF_TOKEN).\n{one_line(error)}"
        ) from None
    except (ValueError, SafetensorError) as error:
        raise InputError(f'model "{name}" cannot be loaded as a language model: {one_line(error):.400}') from None
    if is_adapter:
        if trainable:
            raise InputError(f"{name} is an adapter: train its base model, {base}, with checkpoints.start_from = RUN")
        adapted = peft.PeftModel.from_pretrained(model, name)
        # Merging is faster, but in bfloat16 it would round most of a small update away.
        model = adapted.merge_and_unload() if dtype == torch.float32 else adapted.get_base_model()

    torch.manual_seed(settings.seed)
    network = Network(
        model.to(device).requires_grad_(trainable),
        lora_rank=settings.lora_rank if trainable else 0,
        autocast=dtype if mixed else None,
        worker=worker,
    )
    keep_freed_memory()
    log.info("Model %s on %s, in %s", name, device, str(dtype).removeprefix("torch."))
    if network.why_flat:
        log.warning("This model runs flat, sharing no tokens, because %s", network.why_flat)
    stop = model.generation_config.eos_token_id
    return Loaded(network, tokenizer, [stop] if isinstance(stop, int) else stop or [], _context_length(model.config))


def merge(adapter: Path, target: Path) -> None:
    """Write the whole model. It is in float32, since bfloat16 would round most of a small update away."""
    loaded = load(Settings(model=str(adapter), device="cpu", dtype="float32"), trainable=False)
    loaded.network.save(target)
    transformers.AutoTokenizer.from_pretrained(adapter).save_pretrained(target)


def _base_of(adapter: str) -> str:
    return str(peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path)


def _context_length(config: Any) -> int | None:
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    # Past this length, LongRoPE re-encodes every position, so a token's probability depends on what comes after it.
    length = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return length or getattr(config, "max_position_embeddings", None)
