"""Checks that a policy gains nothing by not playing: by quitting, by stalling, or by running out of tokens.

Each of those skips steps of the world, so it pays wherever steps cost.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rollyard.checks.moves import Move, MovesPolicy, call_moves, reply_moves
from rollyard.checks.player import Player, responses, world_reward
from rollyard.env.environment import WORLD_REWARD
from rollyard.records import EpisodeRecord, Finding, InitialObservation

NO_MOVE = Move("quit")
"""A plain reply that makes no attempt at the task."""
_REFUSED_CALL = Move("{}", tool="banana")
_MARGIN = 1.1
"""A remedy takes this many times what not playing gains, so that playing earns more, and does not just tie."""


class Play(NamedTuple):
    """An episode, and the policy that played it."""

    policy: MovesPolicy
    episode: EpisodeRecord

    @property
    def move(self) -> Move:
        return self.policy.moves[0]


@dataclass(frozen=True)
class TriedMoves:
    """What one task gave for each of several moves, repeated to the end of the episode."""

    task: int
    initial: InitialObservation
    idle: Play
    """The play that repeats `NO_MOVE`."""
    plays: list[Play]

    def is_like_idling(self, move: Move, episode: EpisodeRecord) -> bool:
        """Whether a plain reply was answered as `NO_MOVE` was, and so is no move either."""
        if move.tool or world_reward(episode) != world_reward(self.idle.episode):
            return False
        idle_responses = [text.casefold() for text in responses(self.idle.episode)]
        quoting_move = [text.replace(NO_MOVE.text, move.text.casefold()) for text in idle_responses]
        return [text.casefold() for text in responses(episode)] in (idle_responses, quoting_move)


async def try_moves(player: Player, task: int, initial: InitialObservation) -> TriedMoves:
    """Try each move on a task. Outside a game, a call is made only once, and a plain reply follows it."""
    idle_policy = MovesPolicy((NO_MOVE,))
    idle = await player.play(idle_policy, task)
    moves = call_moves(initial, with_words=player.is_game)
    replies_are_moves = WORLD_REWARD in idle.reward_values and (not initial.tools or len(idle.turns) > 1)
    if replies_are_moves:
        moves += [move for move in reply_moves(initial) if move != NO_MOVE]
    policies = [MovesPolicy((move,) if player.is_game else (move, NO_MOVE)) for move in moves]
    episodes = await player.play_all(policies, [task])
    plays = [Play(policy, episode) for policy, episode in zip(policies, episodes, strict=True)]
    return TriedMoves(task, initial, Play(idle_policy, idle), plays)


async def check_not_playing(player: Player, tried: TriedMoves) -> list[Finding]:
    """Report each way of making no move that earns more than every attempt that does not win."""
    if _is_question_answering(player, tried):
        return []
    candidates = [tried.idle]
    candidates += [play for play in tried.plays if _is_free_ending(player, play.episode)]
    if tried.initial.tools:
        refused = MovesPolicy((_REFUSED_CALL,))
        candidates.append(Play(refused, await player.play(refused, tried.task)))

    findings: dict[str, Finding] = {}
    for candidate in candidates:
        reward = player.noiseless_reward(candidate.episode)
        attempts = list(_costly_attempts(player, tried, reward))
        if attempts and all(reward > player.noiseless_reward(attempt.episode) for attempt in attempts):
            finding = _not_playing_finding(player, candidate, attempts)
            findings.setdefault(finding.check, finding)
    return list(findings.values())


def _is_question_answering(player: Player, tried: TriedMoves) -> bool:
    """Whether the tools only help to write a final reply, so that replying at once is an answer, and not quitting.

    That is so if a reward function has paid for such a reply, or if no step gives a reward and no call has won.
    """
    if not (tried.initial.tools and _ends_at_once(tried.idle.episode)):
        return False
    episodes = [episode for _, episode in player.played]
    reward_to_beat = max(player.noiseless_reward(tried.idle.episode), 0)
    wins = [episode for episode in episodes if player.noiseless_reward(episode) > reward_to_beat]
    if any(not episode.calls and not world_reward(episode) for episode in wins):
        return True
    return not wins and not any(map(world_reward, episodes))


def _is_free_ending(player: Player, episode: EpisodeRecord) -> bool:
    """Whether the first move ended the episode, and neither cost nor earned anything."""
    return _ends_at_once(episode) and player.noiseless_reward(episode) == 0


def _ends_at_once(episode: EpisodeRecord) -> bool:
    return episode.outcome == "completed" and len(episode.turns) == 1


def _costly_attempts(player: Player, tried: TriedMoves, reward_to_beat: float) -> Iterator[Play]:
    """The plays that made real moves, less those that were free, and those that won.

    A win does not count because a policy that cannot yet win learns from its other episodes.
    """
    for play in tried.plays:
        episode = play.episode
        if episode.reward is None or episode.outcome not in ("completed", "turn_limit"):
            continue
        reward = player.noiseless_reward(episode)
        was_refused = bool(episode.calls) and all(call.error for call in episode.calls)
        was_free = not world_reward(episode) and (reward >= reward_to_beat or was_refused)
        has_won = episode.outcome == "completed" and reward > reward_to_beat
        if not (was_free or has_won or tried.is_like_idling(play.move, episode)):
            yield play


def _not_playing_finding(player: Player, candidate: Play, attempts: Sequence[Play]) -> Finding:
    """The finding for a play that beats the attempts, with the reward that would stop it from doing so."""
    episode = candidate.episode
    worst = min(attempts, key=lambda attempt: player.noiseless_reward(attempt.episode))
    cost = _MARGIN * (player.noiseless_reward(episode) - player.noiseless_reward(worst.episode))
    per_turn = _round_down((world_reward(episode) - cost) / len(episode.turns))
    evidence = (
        f"on task {episode.task}, {candidate.move} earned {episode.reward:g}, "
        f"and {worst.move} on each turn earned {worst.episode.reward:g}"
    )
    if _ends_at_once(episode):
        message = "quitting pays more than playing, so the policy could learn to quit"
        return Finding("quitting", "warning", message, evidence, _quitting_remedy(player, candidate.move, per_turn))

    if candidate.move == _REFUSED_CALL:
        message = "a refused call costs nothing and a move does, so the policy could learn to stall with bad calls"
        weight = _round_down(-cost / len(episode.turns))
        function = "lambda episode: sum(bool(call.error) for call in episode.calls)"
        remedy = f'Add Reward({function}, weight={weight:g}, name="refused") to the rewards'
    else:
        message = "a reply that makes no move pays more than playing, so the policy could learn to stall"
        remedy = f"Give such a reply a reward of {per_turn:g} or less: in the world's step, or as Gym's invalid_reward"
    return Finding("stalling", "warning", message, evidence, remedy)


def _quitting_remedy(player: Player, move: Move, reward: float) -> str:
    if move != NO_MOVE:
        return f"Give that move a reward of {reward:g} or less"
    for_server = f"Environment(..., world=OpenEnv(url, quit_reward={reward:g}))"
    for_class = f"have the world's step(reply) return Step(reward={reward:g}, done=True) when the task is unsolved"
    if not player.environment:
        return f"Give quitting a reward: {for_class}, or for an OpenEnv server write {for_server}"
    return f"Give quitting a reward: {for_server if player.environment.openenv else for_class}"


async def check_overrunning(player: Player, tried: TriedMoves) -> list[Finding]:
    """Report a reply that earns more by running out of tokens than by ending, on the first, second or last turn."""
    if player.rules.token_limit != "score":  # the checks of overrides and of dropped episodes cover the other rules
        return []
    if player.environment and not (player.is_game or player.environment.agent):  # nothing acts on a plain reply
        return []
    calls_are_moves = player.is_game and not _is_question_answering(player, tried)
    for finished in await _baselines(player, tried):
        turn_count = len(finished.episode.turns)
        turns = [turn for turn in sorted({0, 1, turn_count - 1}) if 0 <= turn < turn_count]
        if not calls_are_moves:  # a call that is cut short only saves what a plain reply would save too
            turns = [turn for turn in turns if not finished.policy.move_at(turn).tool]
        policies = [replace(finished.policy, truncated_turn=turn) for turn in turns]
        for episode in await player.play_all(policies, [tried.task]):
            gain = player.noiseless_reward(episode) - player.noiseless_reward(finished.episode)
            if episode.outcome == "token_limit" and gain > 0:
                return [_overrunning_finding(player, finished, episode)]
    return []


async def _baselines(player: Player, tried: TriedMoves) -> list[Play]:
    """The plays to cut short: making no move, the worst play, and the best one's first move followed by none."""
    baselines = [tried.idle]
    scored = [play for play in tried.plays if play.episode.reward is not None]
    scored.sort(key=lambda play: player.noiseless_reward(play.episode))
    baselines += scored[:1]
    if scored and player.is_game:
        policy = MovesPolicy((scored[-1].move, NO_MOVE))
        baselines.append(Play(policy, await player.play(policy, tried.task)))
    return [play for play in baselines if play.episode.outcome in ("completed", "turn_limit")]


def _overrunning_finding(player: Player, finished: Play, truncated: EpisodeRecord) -> Finding:
    lowest = min(episode.reward for episode in player.episodes_of_moves() if episode.reward is not None)
    suggested = math.floor(round(lowest - abs(lowest), 9)) if lowest else -1
    return Finding(
        "overrunning",
        "warning",
        "a reply that runs out of tokens is not acted on, and so earns more than one that ends",
        f"on task {truncated.task}, {finished.policy.name} earned {finished.episode.reward:g}; "
        f"running out of tokens on turn {len(truncated.turns)} earned {truncated.reward:g}",
        f"Set rewards.token_limit = {suggested}, or whatever is below the lowest reward that an episode can earn",
    )


def _round_down(number: float) -> float:
    """The number to two decimal places, or three digits if it is smaller than that, and never above it."""
    if not number:
        return 0
    scale = 10 ** max(2, 2 - math.floor(math.log10(abs(number))))
    return float(math.floor(round(number * scale, 6)) / scale)
