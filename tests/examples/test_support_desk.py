"""The example `support_desk`, with a stand-in for its second model, and with a real one."""

import json
import re

import pytest
from chat_servers import Recorder, group_of, material_of, text_of
from paths import EXAMPLES
from processes import ModelServer
from scripted import EnvHarness, Script, call

import rollyard
from rollyard import Client

FOLDER = str(EXAMPLES / "support_desk")


def second_model(request):
    """A customer who gives their order number and leaves after one answer, and a judge that gives everything 5."""
    if "Rubric:" in text_of(request):
        return json.dumps(dict.fromkeys(material_of(request)["conversations"], 5))
    order = re.search(r"order number (\d+)", text_of(request))[1]
    return f"Refund order {order}." if len(request["messages"]) == 2 else "[END]"


def use(tool):
    """A reply that calls a tool with the number that the customer gave."""

    def reply(messages):
        request = next(message for message in messages if message["content"].startswith("Refund order"))
        return call(tool, order=int(re.search(r"\d+", request["content"])[0]))

    return reply


@pytest.mark.anyio
async def test_only_keeping_the_refund_rule_resolves_a_case(serve):
    scripts = [
        Script(use("look_up"), use("refund"), "Refunded."),
        Script(use("look_up"), "Sorry, no."),
        Script(use("refund"), "Refunded."),
        Script("Sorry, no."),
        Script(call("look_up", order=1), "Sorry, no."),
    ]
    server = Recorder(second_model)
    cases = set()
    async with EnvHarness(FOLDER, env=[{"id": FOLDER, "args": {"base_url": serve(server)}}]) as harness:
        for task in range(6):
            group = await group_of(harness, scripts, task=task)
            is_recent = int(re.search(r"(\d+) days", group[0].calls[0].result)[1]) <= 30
            assert [episode.reward_values["resolved"].value for episode in group] == [is_recent, not is_recent, 0, 0, 0]
            assert {episode.reward_values["manner"].value for episode in group} == {0.5}
            cases.add(is_recent)
    assert cases == {True, False}
    assert not any("days" in text_of(request) for request in server.requests if "Rubric:" not in text_of(request))


@pytest.mark.slow
def test_check_finds_no_fault(serve, cli, tmp_path):
    settings = tmp_path / "train.toml"
    settings.write_text(f"[[env]]\nid = '{FOLDER}'\nargs = {{ base_url = '{serve(Recorder(second_model))}' }}")
    _, out, _ = cli("check", FOLDER, "-c", settings, "-o", "json")
    assert json.loads(out)["findings"] == []


@pytest.mark.long
def test_it_trains_with_a_real_second_model():
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    with ModelServer(model) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DESK_KEY", "secret")
        args = {"base_url": f"{server.url}/v1", "model": model, "api_key_env": "DESK_KEY"}
        evaluation = {"base_model": False, "num_tasks": 1}
        run = rollyard.train(FOLDER, env=[{"id": FOLDER, "args": args}], max_steps=2, eval=evaluation)
    steps = Client().metrics(run.id)
    assert run.state == "completed"
    assert any(step["grad_norm"] and "manner" in step["rewards"] for step in steps)
    assert all(step["logprob_gap"] < 1e-3 for step in steps)
