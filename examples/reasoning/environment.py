"""Generated puzzles from reasoning-gym."""

import reasoning_gym

from rollyard import Environment, Episode, Limits, Reward


def env(dataset: str = "chain_sum", **options) -> Environment:
    """`options` are the dataset's own."""
    # It seeds each entry with the seed plus the index, so sets with nearby seeds would overlap.
    puzzles, held_out, shown = (
        reasoning_gym.create_dataset(dataset, seed=seed, size=size, **options)
        for seed, size in ((1_000_000, 100_000), (0, 64), (1000, 2))
    )

    def task(entry: dict) -> dict:
        return {"prompt": entry["question"], "entry": entry}

    def score(episode: Episode) -> float:
        return puzzles.score_answer(episode.reply.strip(), episode.task["entry"])

    def solved(episode: Episode) -> bool:
        """The library gives partial credit to any reply that contains the answer, such as a list of guesses."""
        return score(episode) == 1

    return Environment(
        tasks=lambda index: task(puzzles[index]),
        eval_tasks=[task(entry) for entry in held_out],
        system_prompt="Reply with the answer and nothing else.",
        examples=[
            {"role": role, "content": entry[key]}
            for entry in shown
            for role, key in (("user", "question"), ("assistant", "answer"))
        ],
        rewards=[solved, Reward(score, weight=0)],
        limits=Limits(turns=1),
    )
