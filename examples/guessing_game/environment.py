"""A world with state: find a hidden number from hints."""

import re

from rollyard import Environment, Episode, Limits, Step

HIGHEST = 9


class Game:
    def reset(self, episode: Episode) -> str:
        # The episodes of a group get the same random numbers, so they all look for the same secret.
        self.secret = episode.rng.randint(1, HIGHEST)
        self.low, self.high = 1, HIGHEST
        self.found = False
        return self.ask()

    def ask(self) -> str:
        return f"Guess my number. It is one of: {', '.join(map(str, range(self.low, self.high + 1)))}."

    def step(self, reply: str) -> Step:
        guess = re.fullmatch(r"\s*([0-9]{1,3})\.?\s*", reply)
        if not guess or not self.low <= int(guess[1]) <= self.high:
            return Step(f"That cannot be it. {self.ask()}", reward=-0.2)
        if int(guess[1]) < self.secret:
            self.low = int(guess[1]) + 1
            return Step(f"Higher. {self.ask()}")
        if int(guess[1]) > self.secret:
            self.high = int(guess[1]) - 1
            return Step(f"Lower. {self.ask()}")
        self.found = True
        return Step("Yes!", done=True)


def found(episode: Episode) -> bool:
    return episode.world.found


env = Environment(
    tasks=lambda index: {},  # an endless supply: the world makes each game from its seed
    eval_tasks=lambda index: {},
    system_prompt="Reply with one number and nothing else.",
    examples=[
        {"role": "user", "content": "Guess my number. It is one of: 11, 12, 13, 14, 15, 16, 17."},
        {"role": "assistant", "content": "14"},
        {"role": "user", "content": "Higher. Guess my number. It is one of: 15, 16, 17."},
        {"role": "assistant", "content": "16"},
    ],
    world=Game,
    rewards=[found],
    limits=Limits(turns=4),
)
