"""Loading settings from train.toml and from overrides."""

import re
import tomllib
from pathlib import Path

import pytest

from rollyard.cli.scaffold import commented_settings
from rollyard.config import Settings
from rollyard.errors import InputError
from rollyard.jobs.settings_files import load_settings


def load(tmp_path, text, **overrides):
    (tmp_path / "train.toml").write_bytes(text.encode())
    return load_settings(tmp_path / "train.toml", overrides)


def test_a_flag_overrides_the_file_which_overrides_the_default(tmp_path):
    text = "\ufeffseed = 1\r\nmax_steps = 7\r\n[sampling]\r\nmax_tokens = 9\r\ntemplate = { a = 1 }\r\n"
    settings = load(tmp_path, text, max_steps=3, sampling={"template": {"b": 2}})
    assert settings.max_steps == 3
    assert settings.seed == 1
    assert settings.group_size == 8
    assert settings.sampling.max_tokens == 9
    assert settings.sampling.template == {"a": 1, "b": 2}


def test_paths_resolve_against_where_they_were_named(tmp_path, monkeypatch):
    for folder in ("weights", "game", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "weights/config.json").touch()
    monkeypatch.chdir(tmp_path / "elsewhere")
    text = 'model = "weights"\nsystem_prompt_file = "p.txt"\n[[env]]\nid = "game"'
    settings = load(tmp_path, text)
    assert Path(settings.model) == tmp_path / "weights"
    assert settings.system_prompt_file == tmp_path / "p.txt"
    assert Path(settings.env[0].id) == tmp_path / "game"

    settings = load(tmp_path, text, system_prompt_file="p.txt", model="org/name")
    assert settings.system_prompt_file == tmp_path / "elsewhere" / "p.txt"
    assert settings.model == "org/name"


def test_full_fine_tuning_has_a_lower_default_learning_rate(tmp_path):
    assert load(tmp_path, "", lora_rank=0).learning_rate == 1e-6
    assert load(tmp_path, "learning_rate = 1e-4", lora_rank=0).learning_rate == 1e-4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_step = 3", 'unknown key "max_step": did you mean "max_steps"?'),
        ("Max-Steps = 3", 'did you mean "max_steps"?'),
        ("temperature = 1", 'did you mean "sampling.temperature"?'),
        ("[sampling]\ntemprature = 1", 'unknown key "sampling.temprature": did you mean "temperature"?'),
        ("[sampling]\nmax_steps = 1", 'move "max_steps" above the first [table]'),
        ('[[env]]\nid = "."\nwieght = 1', 'unknown key "env.wieght": did you mean "weight"?'),
        ("[[env]]\nweight = 1", '"env.id" is missing'),
        ("[sampling]\ntop_p = 0.9", "top_p is refused"),
        ("[sampling]\ntop_k = 50", "top_k is refused"),
        ("max_steps = 0", "max_steps = 0: should be greater than 0"),
        ("max_steps = true", "max_steps: cannot be true or false"),
        ("learning_rate = nan", "should be a finite number"),
        ("clip = [0.2]", '"clip" is missing or incomplete'),
        ('loss = "grpo"', "is not one of importance_sampling, ppo, cispo, gspo"),
        ('[rewards]\nmetric_failure = "score"', "; or should be 'drop'"),
        ("seed = 1\nmodel = unquoted", "line 2"),
    ],
)
def test_a_wrong_key_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"train\.toml: .*{re.escape(message)}"):
        load(tmp_path, text)


def test_the_commented_file_changes_nothing_and_every_line_of_it_can_be_uncommented(tmp_path):
    text = commented_settings()
    assert load(tmp_path, text).model_dump() == Settings().model_dump()
    uncommented = re.sub(r"(?m)^# (?=\w+ = |\[)", "", text)
    assert set(tomllib.loads(uncommented)) == set(Settings.model_fields)
    assert load(tmp_path, uncommented).limits.seconds == 60
