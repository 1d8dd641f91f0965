"""Loading a model's weights and tokenizer by name, on the device and in the dtype that suit this machine."""

import copy
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers
from safetensors import SafetensorError
from transformers.utils.hub import cached_file
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from rollyard.base.concurrency import WorkerThread
from rollyard.base.textfiles import read_text
from rollyard.config import ADAPTER_CONFIG, Settings
from rollyard.engine.model import process_state
from rollyard.engine.model.hardware import keep_freed_memory, pick_device, pick_dtype
from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.model.lora import LoraShape, load_onto, merge_adapter
from rollyard.errors import InputError, one_line
from rollyard.store.adapters import GENERATION_CONFIG, VOCABULARY_FILES, WeightLayout, read_chat_template, read_layout

log = logging.getLogger(__name__)

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_PROCESSOR_CHAT_TEMPLATE = "chat_template.json"
_DEQUANTIZING_CONFIGS: dict[str, Any] = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}
"""Formats that models are published in, and that a GPU would keep. Their kernels have no backward pass."""


class TokenizerInfo(NamedTuple):
    """A model's tokenizer, stop tokens and context length."""

    tokenizer: Any
    stop: list[int]
    context_length: int | None
    generation_config: Any
    processor_files: Sequence[Path] = ()
    """A multimodal model's settings for images and audio. Training has no use for them, but serving an export has."""

    def save_pretrained(self, folder: Path) -> None:
        """Write the tokenizer, and a generation config with the stop tokens, as transformers reads them."""
        self.tokenizer.save_pretrained(folder)
        generation_config = copy.deepcopy(self.generation_config)
        generation_config.eos_token_id = self.stop or None
        # Its own `save_pretrained` refuses some configs that load, such as one with a temperature and no do_sample.
        generation_config.to_json_file(folder / GENERATION_CONFIG)
        for file in self.processor_files:
            shutil.copyfile(file, folder / file.name)


class LoadedModel(NamedTuple):
    """A model together with its tokenizer."""

    model: LanguageModel
    tokenizer_info: TokenizerInfo


def load(
    settings: Settings,
    worker: WorkerThread | None = None,
    *,
    trainable: bool,
    to_shard: bool = False,
    source: str | None = None,
    start: Path | None = None,
    layout: WeightLayout | None = None,
    adapter: Path | None = None,
) -> LoadedModel:
    """Load `settings.model`, which may be a whole model or, unless it is to be trained, an adapter.

    It seeds torch's generator and tunes the allocator, so call it within `process_state.restored_on_exit`.

    Args:
        to_shard: Whether the model will be sharded. Until then it stays on the CPU.
        source: This machine's copy of the model's folder, if `settings.model` is a path on another machine.
        start: As for `read_tokenizer_info`.
        layout: That of the saved weights that will be restored. The model gets their class and adapted layers.
        adapter: The folder of an adapter to put on the model, whichever base model that folder names.
    """
    device = pick_device(settings.device)
    dtype = pick_dtype(settings.dtype, device)
    # Small updates vanish when added to bfloat16 weights, so weights that are trained stay in float32.
    is_mixed_precision = trainable and settings.lora_rank == 0 and dtype != torch.float32
    weights_dtype = torch.float32 if is_mixed_precision else dtype
    name = source or settings.model
    base = _base_of(name)
    tokenizer_info = read_tokenizer_info(name, adapter or start)
    name = str(adapter or name)
    is_adapter = base != name
    if is_adapter and trainable:
        raise InputError(f"{name} is an adapter: train its base model, {base}, with checkpoints.start_from set to it")
    with _explaining_load_errors(name):
        hf_model = _read_weights(
            base,
            device=torch.device("cpu") if to_shard else device,
            dtype=weights_dtype,
            layout=read_layout(Path(name)) if is_adapter else layout,
        )
    if is_adapter:
        with _explaining_load_errors(name):
            adapted = load_onto(hf_model, name)
        # Merging is faster, but in bfloat16 it would round most of a small update away.
        hf_model = merge_adapter(adapted) if dtype == torch.float32 else adapted.get_base_model()
    _check_tokens_have_embeddings(tokenizer_info.tokenizer, hf_model, base)
    if source:
        hf_model.name_or_path = settings.model  # which an adapter records as its base

    torch.default_generator.manual_seed(settings.seed)  # an adapter is initialised on the CPU, whatever the device
    saved_layers = layout.adapter_layers if layout else None
    lora = LoraShape(settings.lora_rank, settings.lora_alpha, settings.lora_targets, saved_layers)
    model = LanguageModel(
        hf_model.requires_grad_(trainable),
        lora=lora if trainable and settings.lora_rank else None,
        autocast=dtype if is_mixed_precision else None,
        worker=worker,
        accelerate=not to_shard,
    )
    keep_freed_memory()
    log.info("Model %s on %s, in %s", base if is_adapter else settings.model, device, str(dtype).removeprefix("torch."))
    if model.needs_padding:
        log.warning("This model trains on padded batches, where episodes share no tokens, because %s", model.why_padded)
    return LoadedModel(model, tokenizer_info)


def _read_weights(name: str, *, device: torch.device, dtype: torch.dtype, layout: WeightLayout | None) -> Any:
    """A transformers model. Each tensor goes from its file to the device, so the host never holds them all."""
    config = _read_config(name)
    quantization = getattr(config, "quantization_config", None) or {}
    dequantizing_config = _DEQUANTIZING_CONFIGS.get(quantization.get("quant_method", ""))
    options = {"quantization_config": dequantizing_config(dequantize=True)} if dequantizing_config else {}
    # By default, transformers downloads kernels from the hub. Outside its training mode, some have no backward pass.
    return _auto_class(config, layout).from_pretrained(
        name, dtype=dtype, device_map=device, use_kernels=False, trust_remote_code=False, **options
    )


def _auto_class(config: Any, layout: WeightLayout | None) -> Any:
    """The transformers class that loads a model.

    A multimodal model is loaded whole, so that what is saved has the names that its own class and vLLM expect. Some
    also have a class for their text layers alone, which is used for weights that were made with it.
    """
    has_text_only_weights = layout is not None and not layout.is_multimodal
    if _is_causal(config) and (has_text_only_weights or not _is_multimodal(config)):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForMultimodalLM


def read_tokenizer_info(name: str, start: Path | None = None) -> TokenizerInfo:
    """Read a model's tokenizer, stop tokens and context length, without loading its weights.

    An adapter's own tokenizer, chat template and stop tokens are used, and its base model's for any that it lacks.
    So are those in `start`, the folder of the weights that a run starts from. That folder need not exist.
    """
    if Path(name).is_absolute() and not any(Path(name, file).is_file() for file in (ADAPTER_CONFIG, "config.json")):
        raise InputError(f"model {name} was not found: that is not a folder with a config.json")
    with _explaining_load_errors(name):
        base = _base_of(name)
        config = _read_config(base)
        own_folder = start if base == name else Path(name)
        tokenizer = _read_tokenizer(base, own_folder)
        generation_config = _read_generation_config(base, config, own_folder)
        processor_files = []
        if _is_multimodal(config):
            processor_files = _existing_files(base, _PROCESSOR_FILES)
            tokenizer.chat_template = tokenizer.chat_template or _read_processor_chat_template(base)
    stop = generation_config.eos_token_id
    if isinstance(stop, int):
        stop = [stop]
    return TokenizerInfo(tokenizer, stop or [], _context_length(config), generation_config, processor_files)


def _read_config(name: str) -> Any:
    """A model's config. Raises if it is of a kind that cannot be trained."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.is_encoder_decoder or not (_is_causal(config) or _is_multimodal(config)):
        raise InputError(
            f'model "{name}" is of type {config.model_type}, which is not a decoder-only language model: '
            "choose a chat model"
        )
    return config


def _is_causal(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _is_multimodal(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING


def _auto_tokenizer(name: str | Path) -> Any:
    # If mistral-common is installed, transformers would prefer its tokenizer, which has no chat template.
    return transformers.AutoTokenizer.from_pretrained(name, mistral_format=False, trust_remote_code=False)


def _existing_files(model: str, names: Sequence[str]) -> list[Path]:
    """Those of these files that a model has, in its folder or on the hub."""
    paths = []
    for name in names:
        with suppress(OSError):
            paths.append(cached_file(model, name))
    return [Path(path) for path in paths if path]


def _read_processor_chat_template(model: str) -> str | None:
    """The chat template that some multimodal models keep only for their processor."""
    files = _existing_files(model, [_PROCESSOR_CHAT_TEMPLATE])
    return json.loads(read_text(files[0])).get("chat_template") if files else None


def _read_tokenizer(base: str, own_folder: Path | None) -> Any:
    if not own_folder:
        return _auto_tokenizer(base)
    if not any(any(own_folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        tokenizer = _auto_tokenizer(base)
        tokenizer.chat_template = read_chat_template(own_folder) or tokenizer.chat_template
        return tokenizer
    tokenizer = _auto_tokenizer(own_folder)
    if not tokenizer.chat_template:
        tokenizer.chat_template = _auto_tokenizer(base).chat_template
    return tokenizer


def _read_generation_config(base: str, config: Any, own_folder: Path | None) -> Any:
    if own_folder and (own_folder / GENERATION_CONFIG).is_file():
        own = transformers.GenerationConfig.from_pretrained(own_folder)
        if own.eos_token_id is not None:
            return own
    try:
        return transformers.GenerationConfig.from_pretrained(base)
    except OSError:  # the file is optional
        return transformers.GenerationConfig.from_model_config(config)


def _check_tokens_have_embeddings(tokenizer: Any, hf_model: Any, base: str) -> None:
    """Raise if an adapter's tokenizer adds tokens that neither the model nor the adapter has embeddings for."""
    rows = len(hf_model.get_input_embeddings().weight)
    if len(tokenizer) <= rows:
        return
    # Some models' own tokenizers have such tokens, as Gemma 3's has one for images. Text does not hold those.
    first_added = max(rows, len(_auto_tokenizer(base)))
    if added := tokenizer.convert_ids_to_tokens(list(range(first_added, len(tokenizer)))):
        raise InputError(
            f"the adapter's tokenizer adds tokens that {base} has no embeddings for, and the adapter holds none: "
            f"{', '.join(added):.200}. Save it with save_embedding_layers=True, or merge it into the resized model"
        )


@contextmanager
def _explaining_load_errors(name: str) -> Iterator[None]:
    """Turn a failure to load a model into an `InputError` that says what to do."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f'model "{name}" was not found. It must be a folder, or a Hugging Face id that this machine can download '
            f"(a gated one needs HF_TOKEN).\n{one_line(error)}"
        ) from None
    except (ValueError, ImportError, SafetensorError) as error:
        raise InputError(f'model "{name}" cannot be loaded as a language model: {one_line(error):.400}') from None


def merge(adapter: Path, target: Path) -> None:
    """Merge an adapter into its base model, and write the result to `target`.

    The result is in float32, since bfloat16 would round most of a small update away.
    """
    with process_state.restored_on_exit():
        loaded = load(Settings(model=str(adapter), device="cpu", dtype="float32"), trainable=False)
        loaded.model.save(target)
    loaded.tokenizer_info.save_pretrained(target)


def _base_of(name: str) -> str:
    """The base model of an adapter, or `name` itself if it is a whole model."""
    if Path(name, ADAPTER_CONFIG).is_file():
        return str(peft.PeftConfig.from_pretrained(name).base_model_name_or_path)
    return name


def _context_length(config: Any) -> int | None:
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    # Past this length, LongRoPE re-encodes every position, so a token's probability depends on what comes after it.
    length = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return length or getattr(config, "max_position_embeddings", None)
