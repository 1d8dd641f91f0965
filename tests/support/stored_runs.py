"""Writing runs straight to the store, for tests of what is shown of them. No model or environment runs."""

from dataclasses import replace

import tiny

from rollyard.config import Settings
from rollyard.control import run_index, runs
from rollyard.records import LIVE_STATES, EpisodeRecord, Group, RewardValue, Run, Turn, TurnTokens, Usage
from rollyard.rl.advantages import compute_advantages
from rollyard.rl.evaluation import report_of, with_fates
from rollyard.rl.metrics import step_metrics
from rollyard.rl.task_results import append_group_summaries
from rollyard.rl.training.updates import UpdateMetrics
from rollyard.store.files import now

TOKENIZER = tiny.tokenizer()


def episode(task, reward, reply="Yes.", env="sums", **fields):
    """An episode of one turn. `fields` replace its own."""
    prompt = f"Question {task}?"
    message = {"role": "assistant", "content": reply}
    sampled = TOKENIZER.encode(reply)
    tokens = TurnTokens(TOKENIZER.encode(prompt), sampled, [-0.5] * len(sampled), [0] * len(sampled))
    record = EpisodeRecord(
        env=env,
        task=task,
        seed=0,
        outcome="completed",
        reward=float(reward),
        reward_values={"correct": RewardValue(float(reward))},
        messages=[{"role": "user", "content": prompt}, message],
        turns=[Turn(message, Usage(sampled_tokens=len(sampled)), tokens=tokens)],
        task_fields={"prompt": prompt},
        reply=reply,
    )
    return replace(record, **fields)


def write_run(name, *, steps=(), evals=(), state="completed", prompt=None, held_out=None, **settings):
    """Write a run, and return its folder.

    `steps` has each step's groups. `evals` has a step, an environment and each task's reward, for each evaluation.
    """
    checked = Settings(**{"name": name, "env": [{"id": "default/sums@1"}], "max_steps": len(steps) or 1} | settings)
    folder = runs.new_folder()
    folder.log.touch()
    folder.tokenizer.write_text(TOKENIZER.backend_tokenizer.to_str())
    folder.save_settings(checked, prompt)
    for step, played in enumerate(steps, 1):
        groups = [compute_advantages(Group(group), remove_constant=True) for group in played]
        folder.episodes.add(step, groups)
        append_group_summaries(folder, step, groups)
        metrics = step_metrics(step, step, groups, [], UpdateMetrics(), sampling_seconds=1, training_seconds=1)
        folder.add_metrics(metrics | {"perfect": 0, "logprob_gap": 0, "drift": None})
    reports = []
    for step, env, rewards in evals:
        groups = [with_fates(Group([episode(task, reward, env=env)])) for task, reward in enumerate(rewards)]
        folder.episodes.add(step, groups, evaluation=sum(report.step == step for report in reports))
        reports.append(report_of(groups, env, step))
    identity = {"id": folder.id, "name": name, "project": "default", "model": checked.model, "created": now()}
    progress = {"state": state, "step": len(steps), "max_steps": checked.max_steps, "evals": reports}
    run = folder.save(Run(**identity, **progress, envs=[ref.id for ref in checked.env], folder=""))
    folder.keep_checkpoints([])
    if held_out is not None:
        folder.record_held_out(held_out)
    if state not in LIVE_STATES:
        folder.end(state, None)
    run_index.add(run, checked.env_ids)
    return folder
