"""Group rewards on a Ray cluster."""

import asyncio

import folders
import pytest
from rays import NetworkNamespace, actor_pids, json_output

from rollyard import Client
from rollyard.jobs.ray.actors import ActorDied
from rollyard.jobs.ray.rollouts import RayRolloutRunner
from rollyard.records import EpisodeRecord, EpisodeSnapshot
from rollyard.rl.rollout.episode import GroupSpec
from rollyard.rl.rollout.groups import play_groups

pytestmark = pytest.mark.slow

GROUP_REWARD = """
from rollyard import Score

def tokens_of_the_others(episodes):
    total = sum(episode.sampled_tokens for episode in episodes)
    return [Score(total - episode.sampled_tokens, why=str(os.getpid())) for episode in episodes]

env = Environment(tasks, eval_tasks=tasks[:1], rewards=[lower_case], group_rewards=[tokens_of_the_others])
"""


@pytest.mark.long
def test_a_rollout_worker_adds_group_rewards_in_training_and_in_evaluation(tmp_path, tiny_model):
    folder = folders.letters(tmp_path / "letters", tiny_model, GROUP_REWARD)
    flags = "--cluster.address local --max-steps 1 --group-size 3 --eval.group-size 2 --eval.no-base-model"
    with NetworkNamespace() as namespace:
        run = json_output(namespace.rollyard("train", folder, *flags.split()))
    episodes = list(Client().episodes(run["id"]))
    assert {episode["fate"] for episode in episodes} >= {"trained", "evaluated"}
    for episode in episodes:
        others = [other for other in Client().episodes(run["id"], group=episode["id"]) if other["id"] != episode["id"]]
        expected = sum(len(turn["sampled"]) for other in others for turn in other["turns"])
        reward_values = episode["grades"]
        assert reward_values["tokens_of_the_others"]["value"] == expected > 0
        assert int(reward_values["tokens_of_the_others"]["why"]) == actor_pids(run["folder"])["rollout worker 0"]
        assert episode["reward"] == expected + reward_values["lower_case"]["value"]


class Worker:
    """Stands in for a rollout worker's actor. It signs the episodes that it plays and scores."""

    def __init__(self, name, *, dies_in_scoring):
        self.name = name
        self.dies_in_scoring = dies_in_scoring

    async def call(self, method, spec, *arguments):
        await asyncio.sleep(0.01)
        if method == "play":
            snapshot = EpisodeSnapshot([], "", [], [], {})
            return EpisodeRecord(env=self.name, task=0, seed=0, outcome="completed", reward=0, snapshot=snapshot)
        if self.dies_in_scoring:
            raise ActorDied(self.name)
        return [f"played by {episode.env}, scored by {self.name}" for episode in arguments[0]]

    async def ready(self):
        await asyncio.Event().wait()


@pytest.mark.anyio
@pytest.mark.parametrize(("dies", "scorer"), [(False, "second"), (True, "first")])
async def test_a_group_is_scored_where_it_was_played_unless_that_worker_dies(dies, scorer):
    runner = RayRolloutRunner([Worker("first", dies_in_scoring=False), Worker("second", dies_in_scoring=dies)], [])
    groups = await play_groups(runner, [GroupSpec(None, task, 0) for task in range(2)], 2, lambda episode: None)
    runner.close()
    assert groups == [("played by first, scored by first",) * 2, (f"played by second, scored by {scorer}",) * 2]
