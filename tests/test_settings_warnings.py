"""Settings that are empty, or valid but probably a mistake."""

import folders
import pytest

from rollyard import Client
from rollyard.errors import InputError
from rollyard.jobs.settings_files import load_settings

WARNING = "learning_rate = 3 is above 1"


@pytest.mark.parametrize(
    "overrides",
    [
        {"model": ""},
        {"model": " "},
        {"env": [{"id": ""}]},
        {"eval": {"env": ""}},
        {"eval": {"env": ["a", ""]}},
        {"lora_targets": ""},
        {"system_prompt_file": ""},
        {"sft": {"data": ""}},
    ],
    ids=str,
)
def test_an_empty_name_or_path_is_refused(overrides):
    with pytest.raises(InputError, match="cannot be empty"):
        load_settings(None, overrides)


def test_an_empty_model_flag_is_not_the_default_model(cli, tmp_path):
    status, _, err = cli("train", folders.write(tmp_path / "game"), "-m", "")
    assert status == 2
    assert "model: cannot be empty" in err


def test_an_empty_path_option_does_not_become_the_current_folder():
    assert load_settings(None, {"tools": {"search": {"corpus": ""}}}).tools == {"search": {"corpus": ""}}


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ({}, 0),
        ({"learning_rate": 1}, 0),
        ({"learning_rate": 1e4}, 1),
        ({"checkpoints": {"start_from": ""}}, 1),
        ({"clip": [0.1, 0.1]}, 1),
        ({"clip": [0.1, 0.1], "loss": "ppo"}, 0),
        ({"curriculum": {"explore": 0.5}}, 1),
        ({"curriculum": {"explore": 0.5, "enabled": True}}, 0),
        ({"wandb": {"project": ""}}, 1),
        ({"wandb": {"project": "sums", "entity": ""}}, 0),
    ],
)
def test_only_a_likely_mistake_gets_a_warning(overrides, count):
    assert len(load_settings(None, overrides).warnings()) == count


@pytest.mark.slow
def test_a_learning_rate_above_1_is_named_once_on_the_terminal_and_once_in_the_log(cli, tmp_path, tiny_model):
    folder = folders.letters(tmp_path / "letters", tiny_model)
    _, _, err = cli("train", folder, "--learning-rate", 3, "--max-steps", 1, "--group-size", 2)
    [run] = Client().runs()
    assert err.count(WARNING) == 1
    assert len(list(Client().logs(run.id, search=WARNING))) == 1


def test_a_detached_run_warns_the_one_who_starts_it(tmp_path, tiny_model, monkeypatch, caplog):
    monkeypatch.setattr("rollyard.control.supervision.start", lambda *_, **__: None)
    Client().train(folders.letters(tmp_path / "letters", tiny_model), learning_rate=3, detach=True)
    assert caplog.text.count(WARNING) == 1


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--learning-rate", 3], WARNING),
        (
            ["--checkpoints.start-from", "warm"],
            'start_from names a run that must be trained first, and there is no run "warm"',
        ),
    ],
)
def test_check_warns_of_settings_too(cli, tmp_path, flags, warning):
    _, _, err = cli("check", folders.write(tmp_path / "game", folders.LETTERS), *flags)
    assert warning in " ".join(err.split())
