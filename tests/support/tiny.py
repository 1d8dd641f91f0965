"""Tiny random models of real architectures, and a small tokenizer that takes real chat templates."""

import importlib.util
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

BASE_CONFIG = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,  # large enough that a wrong context visibly moves the logits
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ARCHITECTURES = {
    "llama": {"attention_dropout": 0.5},
    "qwen3": {},
    "qwen2": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 3, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "granite": {"logits_scaling": 4.0},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {
        "attention_chunk_size": 4,
        "moe_layers": [],
        "intermediate_size_mlp": 48,
        "no_rope_layers": [1, 0],
        "floor_scale": 4,
    },
    "gpt2": {},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 3,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 32,
        "hidden_size_per_layer_input": 8,
    },
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "bloom": {},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 2,
        "shared_intermediate_size": 48,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
    },
}


def model(architecture, **changes):
    """A tiny transformers model with fixed random weights. `changes` override its configuration."""
    torch.manual_seed(0)
    options = BASE_CONFIG | ARCHITECTURES[architecture] | changes
    config = transformers.AutoConfig.for_model(architecture, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def stock_logprobs(stock, context, sampled, temperature=1.0):
    """The reference log-probabilities of `sampled`, from transformers' own forward pass over that one sequence."""
    ids = torch.tensor([[*context, *sampled]], device=stock.device)
    logits = stock(input_ids=ids, use_cache=False).logits[0, len(context) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(sampled)), list(sampled)]


SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|python_tag|>",
    "<start_of_turn>",
    "<end_of_turn>",
]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
MERGES = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo")]


def tokenizer(template="smollm2", eos="<|im_end|>"):
    """A byte-level tokenizer, whose only merges make "hello".

    Its chat template is a real model's, as the trl package ships it.
    """
    pieces = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(left + right for left, right in MERGES)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in MARKUP])
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|endoftext|>",
        eos_token=eos,
        pad_token=eos,
        chat_template=(folder / f"{template}.jinja").read_text(),
    )
