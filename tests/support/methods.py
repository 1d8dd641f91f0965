"""An environment and settings for each way of training, to try them in each place where a run can be carried out."""

import folders

ENVIRONMENT = """
import signal
from rollyard import Limits, Reward, Step

class Again:
    def step(self, reply):
        return Step("Again.", reward=len(reply) % 2)

def tokens_of_the_others(episodes):
    total = sum(episode.sampled_tokens for episode in episodes)
    return [total - episode.sampled_tokens for episode in episodes]

if "KILL_IN_SECOND_CHECKPOINT" in os.environ:
    import torch

    def save_once(*arguments, save=torch.save):
        torch.save = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        save(*arguments)

    torch.save = save_once

def env(group_rewards=False):
    return Environment(
        tasks[2:],
        eval_tasks=tasks[:2],
        examples=[{"role": "user", "content": "An example."}, {"role": "assistant", "content": "its answer"}],
        world=Again,
        rewards=[lower_case],
        group_rewards=[Reward(tokens_of_the_others, weight=0.1)] if group_rewards else [],
        limits=Limits(turns=2),
    )
"""

EARLIER_RUN = "earlier"
"""The name of a run on demonstrations, which the test must train first."""

SETTINGS = {
    "demonstrations": {"method": "sft", "sft": {"data": "demonstrations.jsonl", "batch_size": 2, "held_out_rows": 2}},
    "warm start": {"checkpoints": {"start_from": EARLIER_RUN}, "kl_coefficient": 0.1, "kl_reference": "start"},
    "teacher": {"teacher": {"model": EARLIER_RUN, "weight": 0.5}},
    "teacher of the examples": {"show_examples": False, "teacher": {"weight": 1}},
    "curriculum": {"curriculum": {"enabled": True}},
    "credit for each turn": {"credit": "turn", "discount": 0.5},
    "group rewards": {"env": [{"id": ".", "args": {"group_rewards": True}}]},
}
SETTINGS["all of RL"] = {
    key: value
    for name in (
        "warm start",
        "teacher of the examples",
        "teacher",
        "curriculum",
        "credit for each turn",
        "group rewards",
    )
    for key, value in SETTINGS[name].items()
}


def write_demonstrations(folder):
    """Write nine short conversations as the folder's demonstrations, and return the file."""
    rows = [
        [{"role": "user", "content": f"Task {n}."}, {"role": "assistant", "content": "bc" * n}] for n in range(1, 10)
    ]
    return folders.demonstrations(folder, rows)
