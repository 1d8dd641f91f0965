"""Loading and merging an adapter of the embeddings or the LM head, in a model that ties the two."""

import warnings

import peft
import pytest
import tiny
import torch
import transformers
from learners import assert_close

from rollyard.config import Settings
from rollyard.engine.model import loading, process_state

IDS = torch.tensor([[3, 4, 5, 6]])


def save_adapter(tmp_path, targets):
    """Save a tied model in `base`, and an adapter of it in `adapter`. Returns the logits that peft gives with that."""
    tiny.model("llama", vocab_size=len(tiny.tokenizer()), tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    return adapted(input_ids=IDS).logits


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"], ["q_proj"]], ids=str)
def test_a_merged_model_has_the_logits_of_the_adapted_one(tmp_path, targets):
    expected = save_adapter(tmp_path, targets)
    loading.merge(tmp_path / "adapter", tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(merged(input_ids=IDS).logits, expected)
    assert merged.config.tie_word_embeddings == (targets == ["q_proj"])


@pytest.mark.filterwarnings("error:.*tie_word_embeddings")
def test_an_adapter_that_is_not_merged_leaves_the_head_tied(tmp_path):
    expected = save_adapter(tmp_path, ["lm_head"])
    settings = Settings(model=str(tmp_path / "adapter"), device="cpu", dtype="bfloat16")
    with process_state.restored_on_exit():
        model = loading.load(settings, trainable=False).model
    assert model.hf_model.get_output_embeddings().weight is model.hf_model.get_input_embeddings().weight
    with model.stock_attention():
        states, _ = model.padded_states(IDS)
    torch.testing.assert_close(model.logits(states[0]), expected[0], atol=0.15, rtol=0)
