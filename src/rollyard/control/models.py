"""Lists the models that this machine can train, estimating their memory from their files without importing torch."""

import math
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rollyard.base.memory import main_memory
from rollyard.control.operation import Caller, operation, threaded
from rollyard.engine.learning.interface import default_micro_batch_tokens

_RECOMMENDED_PARAMETER_COUNTS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 134_515_008,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 361_821_120,
    "Qwen/Qwen3-0.6B": 600_000_000,
    "Qwen/Qwen3-1.7B": 1_700_000_000,
    "Qwen/Qwen3-4B-Instruct-2507": 4_000_000_000,
    "Qwen/Qwen3-8B": 8_200_000_000,
}

_WEIGHTS_AND_ADAPTER_FACTOR = 1.1
_PROCESS_BYTES = 0.7e9
_ACTIVATION_FACTOR = 42
"""Measured with SmolLM2-135M on a CPU."""


@dataclass(frozen=True)
class Model:
    """A model, and whether training it would fit in the memory of this machine's device."""

    id: str
    parameters: int | None
    recommended: bool
    cached: bool
    device: str
    memory: int | None
    """An estimate, in bytes, for training a LoRA adapter."""
    fits: bool | None


@operation("GET", "/models")
@threaded
def list_models(caller: Caller) -> list[Model]:
    """List the recommended models and the cached chat models or, if the server's operator has named some, those."""
    cached = _cached_chat_models()
    device, device_memory = _detect_device()
    models = []
    for id in caller.models or {**_RECOMMENDED_PARAMETER_COUNTS, **cached}:
        folder = Path(id) if Path(id).is_absolute() else cached.get(id)
        counted = _count_parameters(folder) if folder else None
        parameters = counted or _RECOMMENDED_PARAMETER_COUNTS.get(id)
        memory = _estimate_memory(parameters, device) if parameters else None
        models.append(
            Model(
                id=id,
                parameters=parameters,
                recommended=id in _RECOMMENDED_PARAMETER_COUNTS,
                cached=bool(folder),
                device=device,
                memory=memory,
                fits=memory <= device_memory if memory else None,
            )
        )
    return sorted(models, key=lambda model: (model.parameters or math.inf, model.id))


def _estimate_memory(parameters: int, device: str) -> int:
    """Bytes for the weights, an adapter with its optimiser, the process, and one micro-batch's activations.

    Activations scale with depth times width, and so roughly with the square root of the parameter count.
    """
    bytes_per_value = 4 if device == "cpu" else 2
    tokens = default_micro_batch_tokens(device)
    weight_bytes = _WEIGHTS_AND_ADAPTER_FACTOR * bytes_per_value * parameters
    activation_bytes = _ACTIVATION_FACTOR * bytes_per_value * tokens * math.sqrt(parameters)
    return int(weight_bytes + _PROCESS_BYTES + activation_bytes)


def _detect_device() -> tuple[str, int]:
    """The device that training would use, and its total memory in bytes."""
    if nvidia_smi := shutil.which("nvidia-smi"):
        with suppress(subprocess.SubprocessError, ValueError, IndexError):
            query = [nvidia_smi, "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
            output = subprocess.check_output(query, text=True, timeout=10)
            first_gpu_mebibytes = int(output.split()[0])
            return "cuda", first_gpu_mebibytes << 20
    return "cpu", main_memory().total


def _cached_chat_models() -> dict[str, Path]:
    """The folders of the chat models in the Hugging Face cache, by id."""
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        repositories = scan_cache_dir().repos
    except CacheNotFound:
        return {}
    folders = {}
    for repository in repositories:
        for revision in repository.revisions:
            if repository.repo_type == "model" and _is_chat_model(revision.snapshot_path):
                folders[repository.repo_id] = revision.snapshot_path
    return folders


def _is_chat_model(folder: Path) -> bool:
    tokenizer_config = folder / "tokenizer_config.json"
    has_template = any(folder.glob("chat_template.*")) or (
        tokenizer_config.exists() and b'"chat_template"' in tokenizer_config.read_bytes()
    )
    return has_template and any(folder.glob("*.safetensors"))


def _count_parameters(folder: Path) -> int:
    """The number of a model's parameters once it is loaded."""
    from safetensors import SafetensorError, safe_open

    total = 0
    with suppress(SafetensorError, OSError):
        for file in folder.glob("*.safetensors"):
            if file.name.startswith("consolidated"):  # Mistral's second copy of the weights
                continue
            with safe_open(file, "numpy") as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    total += _parameters_per_value(name) * math.prod(tensors.get_slice(name).get_shape())
    return total


def _parameters_per_value(name: str) -> int:
    """MXFP4 packs two parameters in each byte of its blocks. A quantized format's scales are not parameters."""
    if name.endswith("_proj_blocks"):
        return 2
    return 0 if name.endswith(("_proj_scales", "_scale_inv")) else 1
