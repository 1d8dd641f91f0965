"""Training and tuning on a real Ray cluster of two nodes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import folders
import peft
import pytest
import tiny
import transformers
from paths import EXAMPLES, PEERS
from processes import ROLLYARD, eventually, share_venvs
from programs import need
from rays import ADDRESS, NetworkNamespace, TwoNodeCluster, actor_pids, json_output

from rollyard import Client

pytestmark = pytest.mark.slow

CLUSTER_FLAGS = ["--cluster.address", ADDRESS]

ENV_WITH_SHARED_TOOLS = (
    folders.forced_tool_calls("slow", "bump", "bump")
    + """
from rollyard import Tool

def tools_worked(episode):
    return [call.result for call in episode.calls] == ["hello", "1", "2"]

tools = [Tool("slow", shared=True, max_concurrency=3, greeting_file="greeting.txt"), Tool("counter", shared=True)]
env = Environment(tasks, tools=tools, rewards=[lower_case, tools_worked])
"""
)


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory, venvs):
    with TwoNodeCluster(tmp_path_factory.mktemp("hidden"), venvs) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, request, monkeypatch, tiny_model):
    """The cluster, with a fresh home, a `work` folder and a `model` folder, none of which the second node can see."""
    shared_cluster.work = shared_cluster.hidden / re.sub(r"\W", "", request.node.name)[-30:]
    shared_cluster.model = shutil.copytree(tiny_model, shared_cluster.work / "model")
    monkeypatch.setenv("ROLLYARD_HOME", str(shared_cluster.work / "home"))
    return shared_cluster


def tasks_by_step(run):
    """The task of each of a run's training groups, in order."""
    episodes = [episode for episode in Client().episodes(run) if episode["fate"] != "evaluated"]
    groups = {(episode["step"], episode["group"], episode["task"]) for episode in episodes}
    return [task for _, _, task in sorted(groups)]


def test_two_trainers_give_the_gradient_of_one(shared_cluster, tiny_model):
    script = PEERS / "two_trainers.py"
    report = json_output(
        shared_cluster.start(sys.executable, "-P", script, ADDRESS, tiny_model, stdout=subprocess.PIPE)
    )
    # How two batches were partitioned between the trainers.
    uneven, one_empty = report.pop("shares")
    assert 0 < uneven[0] < uneven[1]
    assert one_empty == [0, 1]
    # The rest has the relative errors of each update, for LoRA or full training, sharded or not.
    assert len(report) == 4
    updates = [update for case in report.values() for update in case]
    assert max(error for update in updates for error in update.values()) < 1e-5, report


def test_a_run_survives_the_death_of_each_kind_of_actor_and_resumes_at_another_size(cluster, cli):
    folder = folders.letters(cluster.work / "letters", cluster.model, ENV_WITH_SHARED_TOOLS)
    (folder / "greeting.txt").write_text("hello")
    sizes = (
        "--cluster.rollout-workers 2 --cluster.samplers 2 --cluster.trainers 2 --checkpoints.every 2 --max-steps 9999"
    )
    process = cluster.rollyard(
        "train", folder, *CLUSTER_FLAGS, *sizes.split(), "--name", "hardy", "--learning-rate", 1e-4
    )
    client = Client()

    def log():
        return Path(client.run("hardy").folder, "log.txt").read_text()

    def steps_logged():
        return log().count("  lower_case ")

    def assert_keeps_training():
        before = steps_logged()
        eventually(lambda: process.poll() is not None or steps_logged() >= before + 2, 180)
        assert process.poll() is None

    try:
        eventually(client.runs, 60)
        assert_keeps_training()
        pids = actor_pids(client.run("hardy").folder)
        names = [f"{kind} {number}" for kind in ("sampler", "rollout worker", "trainer") for number in (0, 1)]
        assert {cluster.is_on_second_node(pids[name]) for name in names} == {True, False}, "both nodes are used"

        os.kill(pids["rollout worker 0"], signal.SIGKILL)
        eventually(lambda: "Rollout worker 0 is back" in log(), 180)
        assert_keeps_training()
        assert cluster.tool_log.read_text().count("built") == 1, "a shared tool outlives the workers"
        for name in ('tool "slow"', 'tool "counter"', "sampler 1"):
            os.kill(pids[name], signal.SIGKILL)
            assert_keeps_training()
        os.kill(pids["trainer 1"], signal.SIGKILL)
        eventually(lambda: "Resuming from the checkpoint" in log(), 180)
        assert_keeps_training()

        assert any(cluster.is_on_second_node(pid) for pid in actor_pids(client.run("hardy").folder).values())
        cluster.kill_second_node()
        assert_keeps_training()
        assert_keeps_training()
        client.stop("hardy")
        last_step = json_output(process)["step"] + 2
    finally:
        process.kill()
    cluster.start_second_node()
    smaller = ["--cluster.rollout-workers", "1", "--cluster.samplers", "1", "--cluster.trainers", "1"]
    run = json_output(cluster.rollyard("runs", "resume", "hardy", "--max-steps", last_step, *smaller))

    steps = client.metrics("hardy")
    assert run["state"] == "completed"
    assert [step["step"] for step in steps] == list(range(1, last_step + 1))
    for step in steps:
        assert step["dropped"] == 0
        assert step["rewards"]["tools_worked"] == 1
        assert step["logprob_gap"] < 1e-4
    tool_log = Counter(cluster.tool_log.read_text().splitlines())
    assert max(line for line in tool_log if line.startswith("running")) == "running 3", "max_concurrency holds"
    assert tool_log["closed"] > 0

    local_folder = folders.letters(cluster.work / "alone", cluster.model)
    status, _, _ = cli("train", local_folder, "--max-steps", last_step, "--name", "alone", "--group-size", 2)
    assert status == 0
    assert tasks_by_step("hardy") == tasks_by_step("alone")


def test_a_version_is_leased_on_the_workers_node_and_the_rewards_match_a_local_run(cluster, cli, venvs):
    need("bwrap")
    share_venvs(cluster.work / "home", venvs)
    folder = folders.letters(cluster.work / "letters", cluster.model)
    flags = [str(Client().deploy(folder)), "-c", folder / "train.toml", "--max-steps", 3]
    # Both runs start from an adapter that has a chat template of its own.
    adapter = cluster.work / "adapter"
    model = transformers.AutoModelForCausalLM.from_pretrained(cluster.model)
    peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).save_pretrained(adapter)
    tokenizer = tiny.tokenizer("llama3")
    tokenizer.save_pretrained(adapter)
    flags += ["--checkpoints.start-from", adapter]
    run = json_output(cluster.rollyard("train", *flags, *CLUSTER_FLAGS, "--cluster.rollout-workers", 2))
    assert cli("train", *flags, "--name", "alone")[0] == 0
    cluster_rewards = [step["reward"] for step in Client().metrics(run["id"])]
    local_rewards = [step["reward"] for step in Client().metrics("alone")]
    assert run["state"] == "completed"
    assert cluster_rewards == pytest.approx(local_rewards)
    assert f'"base_model_name_or_path": "{cluster.model}"' in Path(run["weights"], "adapter_config.json").read_text()
    assert "<|start_header_id|>" in tokenizer.decode(Client().episodes(run["id"])[0]["turns"][0]["added"])
    assert Path(run["weights"], "chat_template.jinja").read_text() == tokenizer.chat_template


def test_demonstrations_give_the_weights_that_one_process_gives(cluster, cli):
    folder = folders.letters(cluster.work / "letters", cluster.model)
    rows = [
        [{"role": "user", "content": f"Task {n}."}, {"role": "assistant", "content": "ab" * n}] for n in range(1, 9)
    ]
    data = folders.demonstrations(cluster.work, rows)
    flags = [folder, "--method", "sft", "--sft.data", data, "--sft.batch-size", 3, "--sft.held-out-rows", 2]
    cluster_run = json_output(cluster.rollyard("train", *flags, *CLUSTER_FLAGS, "--cluster.trainers", 2))
    local_run = json.loads(cli("train", *flags, "-o", "json")[1])
    for clustered, local in zip(cluster_run["evals"], local_run["evals"], strict=True):
        for key in ("loss", "reward"):
            expected = pytest.approx(local[key], rel=1e-4) if local[key] else local[key]
            assert clustered[key] == expected
    assert cluster_run["evals"][-1]["loss"] < cluster_run["evals"][1]["loss"]


def test_demonstrations_need_only_a_trainer_and_survive_its_death_before_any_checkpoint(cluster):
    data = folders.demonstrations(
        cluster.work, [[{"role": "user", "content": "Go."}, {"role": "assistant", "content": "a"}]]
    )
    flags = "--method sft --name alone --max-steps 99999 --checkpoints.every 99999"
    process = cluster.rollyard("train", *flags.split(), "--sft.data", data, "-m", cluster.model, *CLUSTER_FLAGS)
    client = Client()
    try:
        eventually(lambda: client.runs() and client.run("alone").step, 120)
        folder = client.run("alone").folder
        assert set(actor_pids(folder)) - {"the coordinator"} == {"trainer 0"}
        os.kill(actor_pids(folder)["trainer 0"], signal.SIGKILL)
        eventually(lambda: process.poll() is not None or Path(folder, "log.txt").read_text().count("step 1 ") == 2, 120)
        client.stop("alone")
        assert json_output(process)["state"] == "stopped"
    finally:
        process.kill()


def test_a_private_ray_tries_no_address_beyond_loopback_and_leaves_nothing(tmp_path, tiny_model):
    folder = folders.letters(tmp_path / "letters", tiny_model)
    trace = tmp_path / "trace"
    strace = [
        need("strace"),
        "--follow-forks",
        "--seccomp-bpf",
        "--trace=connect,bind,sendto",
        "-qq",
        "--output",
        trace,
    ]
    flags = ["--cluster.address", "local", "--max-steps", 2, "--max-staleness", 1, "-o", "json"]
    with NetworkNamespace() as namespace:  # strace ends only once every process under it has
        run = json_output(namespace.start(*strace, *ROLLYARD, "train", folder, *flags, stdout=subprocess.PIPE))
    assert run["state"] == "completed"
    addresses = set(re.findall(r'port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses
    loopback = ("127.0.0.1", "::ffff:127.0.0.1", "::1")
    assert {(port, host) for port, host in addresses if host not in loopback} == set()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--cluster.trainers", 2], "needs an address"), (["--cluster.address", "ray://127.0.0.1:1"], "Ray Client")],
)
def test_settings_that_cannot_work_are_refused(cli, tmp_path, tiny_model, flags, message):
    status, _, err = cli("train", folders.letters(tmp_path / "letters", tiny_model), *flags)
    assert status == 2
    assert message in err


@pytest.mark.long
def test_the_calculator_learns(cluster):
    sizes = ["--cluster.rollout-workers", "2", "--cluster.samplers", "2", "--cluster.trainers", "2"]
    run = json_output(cluster.rollyard("train", EXAMPLES / "calculator", *CLUSTER_FLAGS, *sizes))
    before, after = (report["rewards"]["correct"] for report in run["evals"])
    print(before, after, sum(step["seconds"] for step in Client().metrics(run["id"])))
    assert after >= max(0.9, before + 0.3)
    assert all(step["logprob_gap"] < 1e-3 for step in Client().metrics(run["id"]))


@pytest.mark.long
@pytest.mark.parametrize("example", ["code_rl", "mcp_files"])
def test_examples_with_sandboxes_and_servers_take_steps(cluster, example):
    need("bwrap")
    folder = shutil.copytree(EXAMPLES / example, cluster.work / example)
    flags = "--max-steps 2 --group-size 4 --eval.no-base-model --eval.num-tasks 1 --eval.group-size 1"
    sizes = "--groups-per-batch 4 --cluster.rollout-workers 2 --cluster.samplers 2"
    run = json_output(cluster.rollyard("train", folder, *CLUSTER_FLAGS, *flags.split(), *sizes.split()))
    steps = Client().metrics(run["id"])
    assert run["state"] == "completed"
    assert any(step["grad_norm"] for step in steps)
    for step in steps:
        assert step["dropped"] == 0
        assert step["logprob_gap"] < 1e-3


def test_a_search_runs_its_commands_on_both_nodes(cluster):
    # The command fails for x = 3. It reports far = 1 on the second node, which cannot see the work folder.
    script = f"[ $1 = 3 ] && exit 1; sleep 0.5; [ -d '{cluster.work}' ]; echo '{{\"x\": '$1', \"far\": '$?'}}'"
    tune = f"""command = ["sh", "bench.sh", "{{x}}"]\nmetrics = ["x", "far"]\nreward = "identity"
    [space]\nx = [1, 2, 3, 4]\n[cluster]\naddress = "{ADDRESS}" """
    folder = folders.write(cluster.work / "search", **{"bench.sh": script, "tune.toml": tune})
    search = json_output(cluster.rollyard("tune", folder, "--jobs", 2))
    assert [trial["reward"] for trial in search["trials"]] == [1, 2, -1, 4]
    assert {trial["metrics"]["far"] for trial in search["trials"]} == {0, 1, None}
