"""How long each dashboard page takes to load in Chromium, for 1,000 episodes and for 100,000."""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download
from machine import describe

from rollyard.base.event_loop import block_on
from rollyard.config import Settings
from rollyard.control import runs
from rollyard.control.operation import Caller, LocalControlPlane
from rollyard.jobs.evaluation_recording import Recording
from rollyard.records import Call, EpisodeRecord, Group, RewardValue, Turn, TurnTokens, Usage
from rollyard.rl.advantages import compute_advantages
from rollyard.rl.evaluation import with_fates
from rollyard.rl.metrics import step_metrics, summarise
from rollyard.rl.task_results import append_group_summaries
from rollyard.rl.training.updates import UpdateMetrics

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from browsers import chromium, sign_in
from processes import RollyardServer

CALCULATOR = Path(__file__).parents[1] / "examples/calculator"
SMALL_RUN_STEPS = 32
LARGE_RUN_STEPS = 3125
LOADS_PER_PAGE = 5
EVALUATION_PAGES = [
    "/runs/{a}",
    "/runs/{a}?by=kind",
    "/runs/{a}/tasks",
    "/runs/{a}/episodes",
    "/runs/{a}/episodes?order=lowest",
    "/runs/{a}/episodes/eval-000000-0:999",
    "/compare/tasks?a={a}&b={b}",
]
RUN_PAGES = [
    "",
    "/episodes",
    "/episodes?fate=dropped",
    "/episodes?min_reward=5",
    "/episodes?step={last}",
    "/episodes?order=lowest",
    "/tasks",
    "/episodes/step-{last:06}:9",
    "/episodes/step-{last:06}:9/tokens",
    "/held-out?task=31",
    "/log",
    "/settings",
]


def random_episode(task):
    """An episode of about the size of the calculator example's."""
    context = random.choices(range(40_000), k=300)
    reward = float(random.random() < 0.6)
    turn = Turn({}, Usage(300, 25), tokens=TurnTokens(context, context[:25], [-0.3] * 25, [0] * 25))
    return EpisodeRecord(
        env="sums",
        task=task,
        seed=0,
        outcome="completed",
        reward=reward,
        turns=[turn] * 2,
        reward_values={"correct": RewardValue(reward)},
        task_fields={"prompt": f"Task {task}: " + "words " * 12, "kind": task % 5},
        calls=[Call("calc", {}, "1")],
        messages=[{"role": role, "content": "words " * 12} for role in ("user", "assistant") * 6],
    )


def random_group(task):
    return compute_advantages(Group(random_episode(task) for _ in range(8)), remove_constant=True)


def write_run(steps):
    """Write a made-up run through the store, as training would, and return its id."""
    folder, lock = runs.create(Caller(), Settings(env=[{"id": str(CALCULATOR)}], max_steps=steps), None)
    folder.tokenizer.symlink_to(hf_hub_download(Settings().model, "tokenizer.json"))
    all_groups = [random_group(task) for task in range(64)]
    evals = []
    with lock, folder.log.open("w") as log:
        for step in range(1, steps + 1):
            groups = random.sample(all_groups, 4)
            folder.episodes.add(step, groups)
            append_group_summaries(folder, step, groups)
            metrics = step_metrics(step, step, groups, [], UpdateMetrics(), sampling_seconds=3, training_seconds=3)
            folder.add_metrics(metrics | {"perfect": 0, "logprob_gap": 1e-5, "drift": None})
            print(f"step {step} reward {metrics['reward']}", file=log)
            if step % 30 == 0 or step == 1:
                evaluated_step = 0 if step == 1 else step
                folder.episodes.add(evaluated_step, [group[:1] for group in all_groups], evaluation=0)
                evals.append(summarise([group[0] for group in all_groups], env="sums", step=evaluated_step))
        folder.update(state="completed", step=steps, evals=evals)
    return folder.id


async def write_evaluation(tasks):
    """Store a made-up evaluation of eight episodes for each task, as `eval` would, and return its id."""
    patterns = [random_group(0) for _ in range(64)]
    recording = Recording(LocalControlPlane(), "sums", tasks)
    await recording.create(Settings(env=[{"id": str(CALCULATOR)}]), None)
    for task in range(tasks):
        row = {"prompt": f"Task {task}: " + "words " * 12, "kind": task % 5}
        group = (replace(episode, task=task, task_fields=row, advantage=None) for episode in random.choice(patterns))
        recording.groups.append(with_fates(Group(group)))
    return (await recording.finish()).id


def load_times(page, url):
    times = []
    for _ in range(LOADS_PER_PAGE):
        started = time.perf_counter()
        assert page.goto(url).ok
        times.append(time.perf_counter() - started)
    return times


def compare_loads(page, name, small_url, large_url):
    """Print the load times of one page for the small run and for the large one."""
    small = load_times(page, small_url)
    large = load_times(page, large_url)
    seconds = {"small": statistics.median(small), "large": statistics.median(large), "large_worst": max(large)}
    print(json.dumps({"page": name} | {key: round(value, 2) for key, value in seconds.items()}))


with tempfile.TemporaryDirectory() as home:
    os.environ.update(ROLLYARD_HOME=home, ROLLYARD_URL="")
    small_run = write_run(SMALL_RUN_STEPS)
    large_run = write_run(LARGE_RUN_STEPS)
    with RollyardServer(home) as server, chromium() as browser:
        page = browser.new_page()
        sign_in(page, server.url, server.token)
        print(json.dumps(describe("pygal")))
        other_small_run = write_run(SMALL_RUN_STEPS)
        for path in RUN_PAGES:
            small_url = f"{server.url}/runs/{small_run}{path.format(last=SMALL_RUN_STEPS)}"
            large_url = f"{server.url}/runs/{large_run}{path.format(last=LARGE_RUN_STEPS)}"
            compare_loads(page, path or "/", small_url, large_url)
        compare_url = f"{server.url}/compare?run={small_run}"
        compare_loads(page, "compare", f"{compare_url}&run={other_small_run}", f"{compare_url}&run={large_run}")
        small, large = ({side: block_on(partial(write_evaluation, tasks)) for side in "ab"} for tasks in (125, 12_500))
        for path in EVALUATION_PAGES:
            compare_loads(page, path, server.url + path.format(**small), server.url + path.format(**large))
