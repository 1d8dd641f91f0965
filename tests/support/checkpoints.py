"""Tiny random models in the forms that real ones are published in: with a vision or audio tower, or with experts."""

import copy
import json

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GEMMA_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}

MULTIMODAL = {
    "mistral3": {"text_config": {"model_type": "mistral"}, "vision_config": _VISION | {"head_dim": 8}},
    "idefics3": {"text_config": {"model_type": "llama"}, "vision_config": _VISION},
    "llava": {"text_config": {"model_type": "llama"}, "vision_config": _VISION},
    "qwen3_vl": {"text_config": _MROPE, "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    "qwen3_vl_moe": {
        "text_config": _MROPE | _EXPERTS,
        "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": []},
    },
    "qwen2_5_vl": {"text_config": _MROPE, "vision_config": _QWEN_VISION},
    "qwen3_5": {"text_config": tiny.ARCHITECTURES["qwen3_5_text"], "vision_config": _QWEN_VISION},
    "gemma3": {"text_config": _GEMMA_LAYERS, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": _GEMMA_LAYERS
        | {"global_head_dim": 8, "vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16},
    },
    "llama4": {
        "text_config": {"num_local_experts": 4, "intermediate_size_mlp": 48, "attention_chunk_size": 4},
        "vision_config": _VISION | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
}
MIXTURES = {
    "qwen3_moe": _EXPERTS,
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 24, "num_hidden_layers": 3},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
}


def build(model_type, **changes):
    """A model of the class that checkpoints of this type name, for `tiny.tokenizer()`. `changes` are to its text model."""
    torch.manual_seed(0)
    text = tiny.BASE_CONFIG | {"vocab_size": len(tiny.tokenizer()), "initializer_range": 0.1}
    if model_type in MIXTURES:
        config = transformers.AutoConfig.for_model(model_type, **text | MIXTURES[model_type] | changes)
        return transformers.AutoModelForCausalLM.from_config(config).eval()
    options = copy.deepcopy(MULTIMODAL[model_type])
    options["text_config"] = text | options["text_config"] | changes
    config = transformers.AutoConfig.for_model(model_type, **options)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def save_quantized(method, folder):
    """Write a model in the format of gpt-oss ("mxfp4") or of Ministral 3 ("fp8"). Returns the model that it stands for."""
    model = build("gpt_oss", intermediate_size=32) if method == "mxfp4" else build("mistral3")
    for name, weight in model.named_parameters():
        if method == "mxfp4" and name.endswith(("gate_up_proj", "down_proj")):
            weight.data = torch.randint(-3, 4, weight.shape) / 16
        elif method == "fp8" and "language_model" in name and name.endswith("_proj.weight"):
            weight.data = torch.randint(-8, 9, weight.shape) / 32
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)

    tensors = load_file(folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if method == "mxfp4" and name.endswith(("gate_up_proj", "down_proj")):
            # A code is a sign bit and one of 0, 0.5, 1, 1.5 and so on. A byte has two, and 32 share a power of 2.
            halves = 16 * tensors.pop(name).mT
            codes = (halves.abs() + 8 * (halves < 0)).byte().unflatten(2, (-1, 16, 2))
            tensors[f"{name}_blocks"] = (codes[..., 0] + 16 * codes[..., 1]).contiguous()
            tensors[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 3, dtype=torch.uint8)
        elif method == "fp8" and "language_model" in name and name.endswith("_proj.weight"):
            tensors[name] = (32 * weight).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.tensor(1 / 32)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method} | ({"weight_block_size": None} if method == "fp8" else {})
    (folder / "config.json").write_text(json.dumps(config))
    return model


def save(model_type, folder, **changes):
    """Write such a model and its tokenizer to a folder, and return its path as a string."""
    build(model_type, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
