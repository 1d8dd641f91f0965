"""Runs on the cluster: the same batches through one trainer here, and through two there. Prints what differed."""

import json
import random
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import torch
from safetensors.torch import load_file

from rollyard.cluster.connection import connected
from rollyard.config import Settings
from rollyard.learning.scoring import inputs
from rollyard.learning.trainer import LocalTrainer
from rollyard.model import loading
from rollyard.records import Lesson, Trace
from rollyard.tree import deal

ADDRESS, MODEL = sys.argv[1:]
rng = random.Random(0)


def lesson(length, advantage):
    tokens = [rng.randrange(20, 200) for _ in range(length)]
    return Lesson([Trace([20, 21, *tokens[:3]], tokens[3:], [-5.5] * (length - 3))], advantage)


UNEVEN = [lesson(90, 1), *(lesson(length, -0.25) for length in (5, 9, 30, 12)), lesson(20, 0)]
ONE_EMPTY = [lesson(12, 0.5)]


def saved(folder):
    """Adam's first moment is a running mean of the gradients."""
    state = torch.load(folder / "optimizer.pt")["state"]
    weights = load_file(next(folder.glob("*.safetensors")))
    moments = torch.cat([state[index]["exp_avg"].flatten() for index in sorted(state)])
    return moments, torch.cat([weights[name].flatten() for name in sorted(weights)])


async def compare(stack, **given):
    from rollyard.cluster.actors import Placer
    from rollyard.cluster.trainers import Trainers, open_member

    settings = Settings(
        model=MODEL, micro_batch_tokens=16, learning_rate=1e-3, kl_coefficient=0.1, device="cpu", **given
    )
    network, manners = loading.load(settings, trainable=True)
    one, place = LocalTrainer(network, settings, manners.tokenizer), Placer(300, {}).place
    two = Trainers(lambda: [place(stack, f"trainer {rank}", open_member, settings, None, rank) for rank in range(2)])
    root, errors = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
    await one.update(UNEVEN)
    for number, batch in enumerate((UNEVEN, ONE_EMPTY)):
        folders = [root / f"{name}{number}" for name in ("start", "one", "two")]
        for folder in folders:
            folder.mkdir()
        await one.save(folders[0])
        await two.restore(folders[0], network.version)
        updates = [await each.update(batch) for each in (one, two)]
        await one.save(folders[1])
        await two.save(folders[2])
        (before, _), (expected, weights), (found, their_weights) = map(saved, folders)
        errors.append(
            {
                "gradient": float((found - expected).norm() / (expected - 0.9 * before).norm()),
                "weights": float((weights - their_weights).norm() / weights.norm()),
                **{key: abs(getattr(updates[1], key) / getattr(updates[0], key) - 1) for key in ("grad_norm", "loss")},
            }
        )
    return errors


async def main():
    shares = [deal([[inputs(each.traces[0])] for each in batch], 2) for batch in (UNEVEN, ONE_EMPTY)]
    found = {"shares": [sorted(map(len, each)) for each in shares]}
    async with connected(ADDRESS):
        for rank in (4, 0):
            for shard in (False, True):
                async with AsyncExitStack() as stack:
                    found[f"rank {rank}, shard {shard}"] = await compare(
                        stack, lora_rank=rank, cluster={"trainers": 2, "shard": shard}
                    )
    print(json.dumps(found))


anyio.run(main)
