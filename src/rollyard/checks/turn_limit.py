"""The check that a game can be finished within the turn limit. It searches for the shortest way to finish one."""

from dataclasses import dataclass, field
from functools import partial

import anyio

from rollyard.base.concurrency import gather
from rollyard.checks.moves import Move, MovesPolicy
from rollyard.checks.player import Player, responses
from rollyard.checks.shortcuts import TriedMoves
from rollyard.env.main_rewards import main_function_values
from rollyard.env.outcomes import is_at_maximum
from rollyard.records import EpisodeRecord, Finding, Limits

_EXTRA_TURNS = 45
"""How far past the limit the search looks."""
_MAX_EPISODES = 300
_MAX_SECONDS = 10

_MovePath = tuple[Move, ...]
"""One move for each turn, from the start of an episode."""


async def check_turn_limit(player: Player, tried: TriedMoves) -> list[Finding]:
    """Report a game whose shortest known win takes more turns than the limit allows.

    An ending that earns nothing may be a loss or the game's own time-out. It counts only if no play ends the game
    within the limit, and the limit is the default one.
    """
    if not any(play.episode.outcome == "turn_limit" for play in tried.plays):
        return []
    limit = tried.initial.limits.turns
    search = _Search(player, tried)
    with anyio.move_on_after(_MAX_SECONDS):
        await search.repeat_each_move()
        if player.is_repeatable:  # or a path would not lead to the same place twice
            await search.breadth_first()

    is_default = limit == Limits().turns and not player.tasks.settings.limits.turns
    path = min(search.wins or (search.endings if is_default else []), key=len, default=())
    if len(path) <= limit:
        return []
    verb = "win" if search.wins else "end"
    moves = f"{path[0]} on each" if len(set(path)) == 1 else f"the last is {path[-1]}"
    return [
        Finding(
            "turn_limit",
            "warning",
            f"the turn limit of {limit} seems too low to {verb} the game, so good play would end at turn_limit too",
            f"on task {tried.task}, the shortest way found to {verb} it takes {len(path)} turns: {moves}",
            f"Set limits.turns = {2 * len(path)}, or Limits(turns=...), to leave room for mistakes",
        )
    ]


@dataclass
class _Search:
    """A search of one task for the moves that finish it, with the turn limit lifted."""

    player: Player
    tried: TriedMoves
    endings: list[_MovePath] = field(default_factory=list)
    """The paths whose last move ends the episode."""
    wins: list[_MovePath] = field(default_factory=list)
    """The paths whose last move earns full reward, or earns something and ends the episode."""

    @property
    def _limit(self) -> int:
        return self.tried.initial.limits.turns

    async def repeat_each_move(self) -> None:
        """Repeat each move until the episode ends. This finds a win even if the world shows nothing of its state."""
        for play in sorted(self.tried.plays, key=lambda play: len(play.episode.turns)):
            episode = play.episode
            if episode.outcome == "turn_limit" and not self.tried.is_like_idling(play.move, episode):
                episode = await self._play((play.move,) * (self._limit + _EXTRA_TURNS))
            if episode.outcome == "completed":
                path = (play.move,) * len(episode.turns)
                before = await self._play(path[:-1]) if len(path) > 1 else None
                self._record_if_finished(path, episode, before)
            if self._has_won_within(self._limit):
                return

    async def breadth_first(self) -> None:
        """Try every move after each path, shortest first. A path whose response was seen before is not extended."""
        moves = self._moves()
        queue: list[tuple[_MovePath, EpisodeRecord | None]] = [((), None)]
        seen: set[tuple[str, ...]] = set()
        for _ in range(_MAX_EPISODES // len(moves)):
            if not queue:
                return
            path, before = queue.pop(0)
            if self._has_won_within(max(self._limit, len(path) + 1)):
                return
            longer_paths = [(*path, move) for move in moves]
            episodes = await gather(partial(self._play, longer) for longer in longer_paths)
            for longer, episode in zip(longer_paths, episodes, strict=True):
                self._record_if_finished(longer, episode, before)
                response = tuple(responses(episode)[-1:])
                if episode.outcome == "turn_limit" and response not in seen:
                    seen.add(response)
                    queue.append((longer, episode))

    def _moves(self) -> list[Move]:
        """The moves that the world took as such. If it took only one, the others may become valid later on."""
        plays = self.tried.plays
        accepted = [play.move for play in plays if not self.tried.is_like_idling(play.move, play.episode)]
        return accepted if len(accepted) > 1 else [play.move for play in plays]

    def _has_won_within(self, turns: int) -> bool:
        return any(len(path) <= turns for path in self.wins)

    async def _play(self, path: _MovePath) -> EpisodeRecord:
        policy = MovesPolicy(path)
        episode = await self.player.play_with_turn_limit(len(path), policy, self.tried.task)
        if episode.error and episode.reward is None and len(episode.turns) <= self._limit:
            self.player.played.append((MovesPolicy(path[: len(episode.turns) or 1]), episode))  # to be reported
        return episode

    def _record_if_finished(self, path: _MovePath, episode: EpisodeRecord, before: EpisodeRecord | None) -> None:
        """Record a path that ends or wins the game. `before` is the episode of the path without its last move."""
        reward_before = self.player.noiseless_reward(before) if before else 0
        has_gained = self.player.noiseless_reward(episode) > reward_before
        has_ended = episode.outcome == "completed"
        last_move = path[-1]
        is_quitting = not last_move.tool and len(self.tried.idle.episode.turns) == 1 and not has_gained
        if has_ended and not is_quitting:
            self.endings.append(path)
        if has_gained and (has_ended or _is_solved(episode)):
            self.wins.append(path)


def _is_solved(episode: EpisodeRecord) -> bool:
    """Whether a reward function with the largest weight is at its `max` or, with none, at 1."""
    main = next(iter(main_function_values(episode).values()), None)
    if not main or not isinstance(main.value, float):
        return False
    return main.value == 1 if main.max is None else is_at_maximum(main.value, main.max)
