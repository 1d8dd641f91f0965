"""Stored evaluations: making, interrupting, comparing, rescoring and exporting them, in a home and on a server."""

import json
import os
import re
import signal
import subprocess
import threading
import time
from contextlib import suppress
from itertools import combinations

import anyio
import folders
import httpx
import pytest
from chat_servers import Recorder
from cli_output import json_output, stderr_of, stdout_of
from processes import ROLLYARD, eventually
from stored_runs import write_run

from rollyard import Client, Environment, Limits, Reward, RollyardError, Score, Unavailable, evaluate, train
from rollyard.control import evaluations
from rollyard.control.operation import LocalControlPlane
from rollyard.store.runs import EVALUATION_SILENCE_SECONDS, RunFolder

QUIZ = '''
from rollyard import Environment, Reward, Score

def double(n: int) -> int:
    """Double a number."""
    return 2 * n

def correct(episode):
    return {correct}

def polite(episode):
    return "rude" not in episode.reply

tasks = [{{"prompt": f"Double {{n}}.", "answer": str(2 * n), "Kind": "odd" if n % 2 else "even"}} for n in {numbers}]
examples = [{{"role": "user", "content": "Double nothing."}}, {{"role": "assistant", "content": "0"}}]
env = Environment(tasks, system_prompt="Be brief.", examples=examples, tools=[double], rewards=[correct], constraints=[polite])
'''
EXACT = 'episode.reply == episode.task["answer"]'


def quiz(folder, numbers=range(12), correct=EXACT):
    return folders.write(folder, QUIZ.format(numbers=numbers, correct=correct))


def number_in(request):
    prompt = next(message for message in reversed(request["messages"]) if message["role"] == "user")
    return int(re.search(r"\d+", prompt["content"])[0])


def knows(numbers, suffix=""):
    """A model that doubles these numbers, and gets the others wrong."""
    return Recorder(lambda request: f"{2 * number_in(request)}{suffix}" if number_in(request) in numbers else "no")


def uses_the_tool(request):
    if request["messages"][-1]["role"] == "tool":
        return request["messages"][-1]["content"] if number_in(request) < 8 else "no"
    call = {"id": "c", "function": {"name": "double", "arguments": json.dumps({"n": number_in(request)})}}
    return 200, {"choices": [{"finish_reason": "tool_calls", "message": {"content": "", "tool_calls": [call]}}]}


@pytest.fixture
def folder(tmp_path):
    return quiz(tmp_path / "quiz")


@pytest.fixture
def run_eval(cli, serve, folder):
    def run(model, *flags, env=folder):
        return json_output(cli, "eval", env, "-m", "big", "--base-url", serve(model), *flags)

    return run


@pytest.fixture(params=["home", pytest.param("server", marks=pytest.mark.slow)])
def place(request):
    if request.param == "server":
        request.getfixturevalue("server")()


def test_an_evaluation_is_stored_shown_compared_rescored_and_deleted(place, cli, run_eval, folder):
    first = run_eval(knows(range(4)), "--name", "first", "--by", "kind")
    second = run_eval(knows(range(1, 12), suffix="."), "--name", "second")
    assert {value: (each["tasks"], each["reward"]) for value, each in first["by"]["kind"].items()} == {
        "even": (6, 2 / 6),
        "odd": (6, 2 / 6),
    }
    assert json_output(cli, "runs", "list") == []
    assert [run["id"] for run in json_output(cli, "runs", "list", "--evaluations")] == [second["id"], first["id"]]
    shown = json_output(cli, "runs", "show", "first", "--by", "kind")
    assert shown["state"] == "completed"
    assert shown["evals"] == [first]
    assert shown["diagnosis"] == []

    [episode] = json_output(cli, "runs", "episodes", "first", "--order", "highest", "-n", 1)
    assert episode["row"]["answer"] == episode["reply"]
    assert [tool["function"]["name"] for tool in episode["tools"]] == ["double"]

    assert second["reward"] == 0, "the full stop spoils an exact match"
    quiz(folder, correct=EXACT.replace("reply", 'reply.rstrip(".")'))
    regraded = json_output(cli, "runs", "rescore", "second", folder)
    assert regraded["reward"] == 11 / 12
    assert json_output(cli, "runs", "show", "second")["evals"] == [second]

    comparison = json_output(cli, "compare", "first", regraded["id"])
    assert comparison["tasks"] == 12
    assert comparison["difference"] == pytest.approx(7 / 12)
    assert [change["task"] for change in comparison["won"]] == list(range(4, 12))
    assert [change["prompt"] for change in comparison["lost"]] == ["Double 0."]
    assert 0 < comparison["interval"][0] < 7 / 12 < comparison["interval"][1]
    assert comparison["notes"] == []
    assert "B is better than A" in stdout_of(cli, "compare", "first", regraded["id"])

    cli("runs", "delete", "first", "--force")
    assert len(json_output(cli, "runs", "list", "--evaluations")) == 2


def test_pass_all_is_the_share_of_a_tasks_subsets_in_which_every_episode_passes(serve):
    results = {0: [1, 1, 1, 1], 1: [1, 1, 0, 1], 2: [0, 0, 1, 0]}
    left = {task: list(values) for task, values in results.items()}
    tasks = [{"prompt": f"Task {task}."} for task in results]
    env = Environment(tasks, rewards=[Reward(lambda episode: episode.reply == "1", name="right")])
    url = serve(Recorder(lambda request: str(left[number_in(request)].pop())))
    report = evaluate(env, base_url=url, group_size=4)
    for k in (1, 2, 4):
        subsets = [subset for values in results.values() for subset in combinations(values, k)]
        assert report.pass_all["right"][str(k)] == pytest.approx(sum(map(all, subsets)) / len(subsets))


def test_an_episode_names_its_constraint_and_every_reward_that_failed(cli, serve):
    def polite(episode):
        return episode.reply != "rude"

    rewards = [Reward(lambda _: 1 / 0, name="one"), Reward(lambda _: {}["key"], name="other")]
    env = Environment([{"prompt": "Task 0."}, {"prompt": "Task 1."}], rewards=rewards, constraints=[polite])
    report = evaluate(env, base_url=serve(Recorder(lambda request: ["rude", "kind"][number_in(request)])))
    rude, kind = sorted(Client().episodes(report.id), key=lambda episode: episode["task"])
    assert rude["constraint"] == "polite"
    assert kind["constraint"] is None
    shown = stdout_of(cli, "runs", "episodes", report.id, "--fate", "dropped")
    assert shown.count("ZeroDivisionError") == 1
    assert "KeyError" in shown


def test_a_row_that_json_cannot_hold_is_stored_as_far_as_it_can_be(serve):
    task = {"prompt": "Task 0.", "tags": {"b", "a"}, "check": object(), "large": "x" * 10**6, "nan": float("nan")}
    report = evaluate(Environment([task], rewards=[lambda _: 1]), base_url=serve(knows([])), by="tags")
    [episode] = Client().episodes(report.id)
    lost = dict.fromkeys(["check", "large", "nan"], "(not stored)")
    assert episode["row"] == {"prompt": "Task 0.", "tags": ["a", "b"], **lost}
    assert list(report.by["tags"]) == ["a", "b"]


# Comparing


def test_tasks_are_paired_by_content_and_any_difference_between_the_sets_is_said(cli, run_eval, tmp_path):
    first = run_eval(knows([5, 6]))["id"]
    shuffled = run_eval(
        knows([5, 6]), "--sampling.temperature", 0, env=quiz(tmp_path / "shuffled", [7, 6, 5, 4, 3, 99])
    )["id"]
    comparison = json_output(cli, "compare", first, shuffled)
    assert comparison["tasks"] == 5
    assert comparison["won"] == comparison["lost"] == []
    assert comparison["notes"][0] == "The setting sampling.temperature is 1.0 in A, and 0.0 in B"
    assert comparison["notes"][1].startswith("The tasks differ: A has 12 and B has 6")

    others = run_eval(knows([]), env=quiz(tmp_path / "others", range(50, 62)))["id"]
    assert "no task in common" in stderr_of(cli, "compare", first, others)
    assert "RUN@0" in stderr_of(cli, "compare", first, first)
    assert 'no reward "corect"' in stderr_of(cli, "compare", first, shuffled, "--reward", "corect")


def test_tasks_whose_prompts_are_too_long_to_store_are_paired_by_those_prompts(serve):
    def evaluated(numbers, known):
        tasks = [{"prompt": f"Task {number}." + " Read on." * 8000} for number in numbers]
        env = Environment(tasks, rewards=[lambda episode: episode.reply != "no"], limits=Limits(tokens=10**6))
        return evaluate(env, base_url=serve(knows(known))).id

    comparison = Client().compare(evaluated([0, 1, 2], known=[0]), evaluated([2, 7, 0], known=[0, 2]))
    assert comparison.tasks == 2
    assert [change.prompt[:7] for change in comparison.won] == ["Task 2."]
    assert comparison.lost == []


def test_a_comparison_says_when_episodes_are_lost(cli, run_eval, home):
    first = run_eval(knows([]), "--group-size", 2)["id"]
    second = run_eval(knows([]), "--group-size", 2)["id"]
    [file] = home.glob(f"runs/{second}/episodes/*")
    file.write_text(file.read_text().partition("\n")[2])
    assert Client().compare(first, second).notes == ["B has lost 1 of its 24 episodes to a damaged file"]
    file.unlink()
    assert f"episodes of {second} are missing" in stderr_of(cli, "compare", first, second)


def test_a_dropped_task_is_left_out_of_both_sides_and_other_rewards_are_named(serve):
    tasks = [{"prompt": f"Task {n}."} for n in range(6)]
    url = serve(Recorder(lambda request: str(number_in(request))))
    whole = evaluate(Environment(tasks, rewards=[Reward(lambda e: int(e.reply), name="n")]), base_url=url)
    fails_on_five = Reward(lambda e: None if e.reply == "5" else int(e.reply), 2, name="n")
    partial = evaluate(Environment(tasks, rewards=[fails_on_five]), base_url=url)
    comparison = Client().compare(whole.id, partial.id)
    assert (comparison.tasks, comparison.reward_a, comparison.reward_b) == (5, 2, 4)
    assert any("A adds up n, and B n x 2" in note for note in comparison.notes)
    assert any("no score" in note for note in comparison.notes)
    assert Client().compare(whole.id, partial.id, reward="n").difference == 0


@pytest.mark.slow
def test_runs_are_compared_on_one_environment_and_each_with_its_own_start(cli, tmp_path, tiny_model):
    letters = folders.letters(tmp_path / "letters", tiny_model)
    other = folders.letters(tmp_path / "other", tiny_model)
    for name in ("one", "two"):
        train(letters, other, config=letters / "train.toml", name=name, max_steps=1)
    assert "choose one of the environments" in stderr_of(cli, "compare", "one", "two")
    comparison = json_output(cli, "compare", "one@0", "one", "--env", "other")
    before, after = (report.reward for report in Client().run("one").evals if report.env == "other")
    assert comparison["difference"] == pytest.approx(after - before)
    assert re.search(r"other: .*step 1.* the start.* of 4 tasks", stdout_of(cli, "runs", "show", "one"), re.IGNORECASE)
    assert re.search(r"letters [\d.]+, other [\d.]+", stdout_of(cli, "runs", "list"))
    assert json_output(cli, "runs", "rescore", "one@0", other)["reward"] == before

    evaluate(letters, model="one", name="one")
    assert Client().run("one").method == "rl", "an evaluation of the same name does not hide the run"
    assert "give the id" in stderr_of(cli, "runs", "delete", "one", "--force")
    with pytest.raises(RollyardError, match="could be any of these"):
        Client().delete_run("one")


# Interruptions


class Stalling:
    """A model that answers the first tasks, and the others only once it is released."""

    def __init__(self):
        self.released = threading.Event()
        self.model = knows(range(12))

    def __call__(self, request):
        if number_in(request) >= 5:
            self.released.wait(60)
        return self.model(request)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["interrupt", "kill", "stop"])
def test_finished_tasks_survive_and_the_others_are_added_later(ending, cli, serve, folder, home):
    model = Stalling()
    arguments = ["eval", folder, "-m", "big", "--base-url", serve(model), "--group-size", "2"]
    client = Client()
    with subprocess.Popen([*ROLLYARD, *arguments], stderr=subprocess.DEVNULL) as process:
        eventually(lambda: [run.step for run in client.runs(evaluations=True)] == [5])
        [run] = client.runs(evaluations=True)
        assert run.state == "running"
        if ending == "stop":
            client.stop(run.id)
        else:
            process.send_signal(signal.SIGINT if ending == "interrupt" else signal.SIGKILL)
    if ending == "kill":
        long_ago = time.time() - EVALUATION_SILENCE_SECONDS - 1
        os.utime(home / "runs" / run.id / "run.json", (long_ago, long_ago))
        with (home / "runs" / run.id / "episodes/eval-000000-0.jsonl").open("a") as file:
            file.write('{"format": 2, "group": 7, "en')
    assert client.run(run.id).state == ("failed" if ending == "kill" else "stopped")
    assert client.run(run.id).evals[0].episodes == 10
    assert "5 of 12 tasks" in stdout_of(cli, "runs", "list", "--evaluations")

    model.released.set()
    assert "had another seed" in stderr_of(cli, *arguments, "--seed", 1, "--resume", run.id)
    quiz(folder, range(11, -1, -1))
    assert "had another task" in stderr_of(cli, *arguments, "--resume", run.id)
    partial = json_output(cli, "runs", "rescore", run.id, quiz(folder))
    assert (client.run(partial["id"]).step, client.run(partial["id"]).max_steps) == (5, 12)
    assert "--resume" in stderr_of(cli, "runs", "resume", run.id)
    later = knows(range(12))
    model.model = later
    report = json_output(cli, *arguments, "--resume", run.id)
    assert min(map(number_in, later.requests)) == 5
    assert report["episodes"] == 24
    assert sorted(episode["task"] for episode in client.episodes(run.id)) == sorted([*range(12)] * 2)
    assert client.diagnosis(run.id) == []


def call(operation, *arguments):
    return anyio.run(LocalControlPlane().call, operation, *arguments)


def test_resuming_an_evaluation_that_has_lost_its_record_keeps_its_episodes(serve, folder, home):
    id = evaluate(folder, base_url=serve(knows([]))).id
    (home / "runs" / id / "run.json").unlink()
    with suppress(RollyardError):
        call(evaluations.resume_evaluation, id)
    assert len(Client().episodes(id)) == 12


def test_an_evaluation_that_is_resumed_with_no_finished_task_is_not_damaged():
    run = call(evaluations.create_evaluation, {"env": [{"id": "/anywhere"}]}, 3)
    RunFolder(run.id).end("stopped", None)
    call(evaluations.resume_evaluation, run.id)
    assert Client().diagnosis(run.id) == []


def test_many_evaluations_of_one_name_do_not_hide_a_later_run():
    for _ in range(20):
        call(evaluations.create_evaluation, {"name": "nightly", "env": [{"id": "/anywhere"}]}, 1)
    trained = write_run("nightly")
    assert Client().run("nightly").id == trained.id


def test_an_evaluation_that_fails_before_any_task_leaves_nothing(serve, folder):
    with pytest.raises(RollyardError, match="404"):
        evaluate(folder, base_url=serve(lambda request: (404, {})))
    assert Client().runs(evaluations=True) == []


@pytest.mark.slow
def test_a_server_stores_only_what_a_writer_sends_in_the_right_form(server, serve, folder, monkeypatch, caplog):
    running = server()
    client = httpx.Client(base_url=running.url, headers={"Authorization": f"Bearer {running.token}"})
    run = client.post("/v1/evaluations", json={"settings": {"env": [{"id": "/anywhere"}]}, "tasks": 1}).json()
    assert client.put(f"/v1/evaluations/{run['id']}/episodes?offset=0", content='{"group": 0}').status_code == 400
    assert client.put(f"/v1/evaluations/{run['id']}", json={"report": {}, "tasks": 0}).status_code == 400
    assert client.post(f"/v1/runs/{run['id']}/resume").status_code == 409

    monkeypatch.setenv("ROLLYARD_TOKEN", Client().create_token("reader", write=False).token)
    report = evaluate(folder, base_url=serve(knows(range(6))))
    assert report.reward == 0.5
    assert report.id is None
    assert "cannot be stored: this token can only read" in caplog.text


# Rescoring


class Counter:
    def reset(self, episode):
        self.secret = 3


def test_a_reward_that_needs_the_world_is_refused_even_if_it_hides_the_error(serve):
    def guessed(episode):
        try:
            return episode.reply == str(episode.world.secret)
        except Exception:
            return 0

    async def built(episode):
        return episode.sandbox is not None

    def env(weight):
        rewards = [guessed, built, Reward(lambda episode: len(episode.messages), weight, name="messages")]
        return Environment([{"prompt": "Task 0."}], world=Counter, rewards=rewards)

    report = evaluate(env(0), base_url=serve(Recorder(lambda request: "3")))
    with pytest.raises(RollyardError, match=r'"guessed" uses the episode\'s world; .*"built" uses .* sandbox'):
        Client().rescore(report.id, env(10))
    assert len(Client().runs(evaluations=True)) == 1
    assert Client().rescore(report.id, env(10), keep=["guessed", "built"]).reward == 1 + 1 + 10 * 2


def test_rescoring_with_the_same_rewards_gives_the_same_episodes(serve):
    def everything(episode):
        seen = [episode.task, episode.messages, episode.reply, episode.calls, episode.sampled_tokens_by_turn]
        return Score(episode.rng.random(), repr(seen))

    def ranks(episodes):
        return [len(episodes) + episode.rewards["everything"] for episode in episodes]

    def double(n: int) -> int:
        """Double a number."""
        return 2 * n

    env = Environment(
        lambda index: {"prompt": f"Double {index}.", "pair": (index, index)},
        system_prompt="Be brief.",
        examples=[{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}],
        tools=[double],
        rewards=[everything],
        group_rewards=[ranks],
        constraints=[lambda episode: episode.reply != "4"],
    )
    report = evaluate(env, base_url=serve(Recorder(uses_the_tool)), num_tasks=4, group_size=2)
    again = Client().rescore(report.id, env)
    assert report.outcomes == {"completed": 6, "constraint_failure": 2}
    for before, after in zip(Client().episodes(report.id), Client().episodes(again.id), strict=True):
        assert after == before


def test_a_mended_reward_scores_what_it_had_dropped_and_a_corrected_answer_counts(serve):
    def env(answer, reward):
        return Environment([{"prompt": "Task 1.", "answer": answer}], rewards=[reward], limits=Limits(turns=1))

    report = evaluate(env("1", lambda episode: 1 / 0), base_url=serve(knows([1])))
    assert report.dropped == 1
    again = Client().rescore(report.id, env("2", lambda episode: episode.reply == episode.task["answer"]))
    assert again.outcomes == {"completed": 1}
    assert again.reward == 1


def test_a_task_that_is_made_up_anew_is_rescored_as_it_was_played(serve):
    secrets = iter(range(100))
    reward = Reward(lambda episode: episode.task["secret"], name="secret")
    env = Environment(lambda index: {"prompt": "Task 0.", "secret": next(secrets)}, rewards=[reward])
    report = evaluate(env, base_url=serve(knows([])), num_tasks=1)
    assert Client().rescore(report.id, env).reward == report.reward


def test_a_task_function_that_fails_in_rescoring_is_named(serve):
    def env(make_task):
        return Environment(make_task, rewards=[lambda _: 1])

    report = evaluate(env(lambda index: {"prompt": "Task 0."}), base_url=serve(knows([])), num_tasks=1)
    with pytest.raises(RollyardError, match="the task function raised ZeroDivisionError"):
        Client().rescore(report.id, env(lambda index: 1 / 0))


def test_rescoring_finds_each_task_wherever_it_has_moved(serve):
    def env(tasks):
        return Environment(tasks, rewards=[Reward(lambda episode: episode.task["worth"], name="worth")])

    shared = [{"prompt": "Task 0.", "worth": worth} for worth in (1, 2)]
    report = evaluate(env([*shared, {"prompt": "Task 1.", "worth": 3}]), base_url=serve(knows([])))
    again = Client().rescore(report.id, env([{"prompt": "Task 1.", "worth": 30}, *reversed(shared)]))
    assert {episode["task"]: episode["reward"] for episode in Client().episodes(again.id)} == {0: 1, 1: 2, 2: 30}

    reordered = evaluate(env(shared[::-1]), base_url=serve(knows([])))
    comparison = Client().compare(report.id, reordered.id)
    assert (comparison.tasks, comparison.won, comparison.lost) == (2, [], [])


def test_rescoring_keeps_the_rules_and_what_the_world_wrote_in_the_task(serve):
    class Dealer:
        def reset(self, episode):
            episode.task["card"] = 7

    cut = 200, {"choices": [{"finish_reason": "length", "message": {"content": "Never end"}}]}
    tasks = [{"prompt": "Task 0."}, {"prompt": "Task 1."}]
    env = Environment(tasks, world=Dealer, rewards=[lambda episode: episode.task.get("card", 0)])
    url = serve(Recorder(lambda request: cut if number_in(request) else "Mine."))
    report = evaluate(env, base_url=url, rewards={"token_limit": -1})
    assert Client().rescore(report.id, env).reward == report.reward == 3


def test_what_was_dropped_in_rescoring_while_a_judge_was_down_is_graded_later(serve):
    def down(episode):
        raise Unavailable("the judge is down")

    def env(reward):
        return Environment([{"prompt": "Task 0."}], rewards=[reward])

    report = evaluate(env(lambda _: 0), base_url=serve(knows([])))
    during = Client().rescore(report.id, env(down))
    assert during.outcomes == {"environment_failure": 1}
    assert Client().rescore(during.id, env(lambda _: 1)).reward == 1


def test_a_report_has_no_id_if_its_end_could_not_be_stored(serve, home, caplog):
    def block_the_folder(episode):
        (next(home.glob("runs/*")) / "episodes").touch()  # a file, where the folder is to be
        return 1

    report = evaluate(Environment([{"prompt": "Task 0."}], rewards=[block_the_folder]), base_url=serve(knows([])))
    assert (report.reward, report.id) == (1, None)
    assert "At most 0 of its tasks are stored" in caplog.text


def test_a_lone_surrogate_in_a_call_is_scored_and_stored(serve, folder):
    call = {"id": "c", "function": {"name": "\ud83d", "arguments": "{}"}}
    calling = 200, {"choices": [{"finish_reason": "tool_calls", "message": {"content": "", "tool_calls": [call]}}]}
    url = serve(Recorder(lambda request: "0" if request["messages"][-1]["role"] == "tool" else calling))
    report = evaluate(folder, base_url=url, num_tasks=1)
    assert [episode["reward"] for episode in Client().episodes(report.id)] == [1]


# Exporting demonstrations


@pytest.mark.slow
def test_a_large_models_good_episodes_train_a_small_one(cli, run_eval, folder, tmp_path, tiny_model):
    run_eval(Recorder(uses_the_tool), "--name", "teacher")
    data = tmp_path / "good.jsonl"
    data.write_text(stdout_of(cli, "runs", "episodes", "teacher", "--min-reward", 1, "--format", "openai"))
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    assert len(rows) == 8
    assert [message["role"] for message in rows[0]["messages"]] == ["system", "user", "assistant", "tool", "assistant"]
    assert rows[0]["tools"][0]["function"]["name"] == "double"
    _, out, err = cli("train", folder, "-m", tiny_model, "--method", "sft", "--sft.data", data, "-o", "json")
    assert json.loads(out)["state"] == "completed"
    assert "Warning" not in err


def test_only_the_models_own_finished_replies_are_exported_for_training(cli, serve):
    history = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Given."}]
    tasks = [{"prompt": [*history, {"role": "user", "content": f"Task {n}."}]} for n in range(2)]
    cut = 200, {"choices": [{"finish_reason": "length", "message": {"content": "Never end"}}]}
    url = serve(Recorder(lambda request: cut if number_in(request) else "Mine."))
    report = evaluate(Environment(tasks, rewards=[lambda _: 1]), base_url=url)
    _, out, err = cli("runs", "episodes", report.id, "--format", "openai")
    replies = [message for message in json.loads(out)["messages"] if message["role"] == "assistant"]
    assert [(reply["content"], reply.get("weight", 1)) for reply in replies] == [("Given.", 0), ("Mine.", 1)]
    assert "Left out 1, in which the model finished no reply" in err


def test_an_agents_separate_conversations_are_not_exported_as_one(cli, serve):
    def agent(episode, endpoint):
        for number in range(episode.task["conversations"]):
            body = {"model": "any", "messages": [{"role": "user", "content": f"Task {number}."}]}
            headers = {"Authorization": f"Bearer {endpoint.api_key}"}
            httpx.post(f"{endpoint.base_url}/chat/completions", json=body, headers=headers)
        return "The agent's own words."

    env = Environment([{"conversations": 1}, {"conversations": 2}], agent=agent, rewards=[lambda _: 1])
    report = evaluate(env, base_url=serve(knows([0, 1])))
    _, out, err = cli("runs", "episodes", report.id, "--format", "openai")
    assert len(out.splitlines()) == 1
    assert "forked its history" in err
    assert {episode["reply"] for episode in Client().episodes(report.id)} == {"The agent's own words."}


def test_an_agents_row_keeps_its_context_and_trains_only_what_the_model_finished(cli, serve):
    def agent(episode, endpoint):
        def ask(text, **fields):
            messages.append({"role": "user", "content": text})
            headers = {"Authorization": f"Bearer {endpoint.api_key}"}
            body = {"model": "any", "messages": messages, **fields}
            response = httpx.post(f"{endpoint.base_url}/chat/completions", json=body, headers=headers)
            messages.append({"role": "assistant", "content": response.json()["choices"][0]["message"]["content"]})

        messages = [{"role": "user", "content": "Remember 4172."}, {"role": "assistant", "content": "Noted."}]
        ask("Task 1.")
        messages += [{"role": "user", "content": "More."}, {"role": "assistant", "content": "Inserted."}]
        ask("Task 2.")
        ask("Task 3.", max_tokens=2)

    capped = 200, {"choices": [{"finish_reason": "length", "message": {"content": "The answer is"}}]}
    url = serve(Recorder(lambda request: capped if number_in(request) == 3 else f"Reply {number_in(request)}."))
    report = evaluate(Environment([{}], agent=agent, rewards=[lambda _: 1]), base_url=url)
    messages = json.loads(stdout_of(cli, "runs", "episodes", report.id, "--format", "openai"))["messages"]
    assert messages[0]["content"] == "Remember 4172."
    replies = {each["content"]: each.get("weight", 1) for each in messages if each["role"] == "assistant"}
    assert replies == {"Noted.": 0, "Reply 1.": 1, "Inserted.": 0, "Reply 2.": 1}
