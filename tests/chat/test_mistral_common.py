"""With mistral-common installed, transformers prefers a tokenizer that has no chat template."""

import families
import tiny
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from rollyard.chat.template import Template
from rollyard.engine.model.loading import read_tokenizer_info


def test_a_mistral_model_has_its_chat_template_though_mistral_common_is_installed(tmp_path, monkeypatch):
    tiny.model("mistral").config.save_pretrained(tmp_path)
    families.tokenizer("mistral_medium_3_5").save_pretrained(tmp_path)
    (tmp_path / "tekken.json").write_text("{}")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    assert Template(read_tokenizer_info(str(tmp_path)).tokenizer).format_name == "mistral"
