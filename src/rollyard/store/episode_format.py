"""The form in which an episode is stored as JSON, and the way back from it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from rollyard.base.prefixes import common_prefix_length
from rollyard.records import Call, EpisodeRecord, Fate, Missing, Outcome, RewardValue, Turn, Usage

FORMAT_1_KEYS = {
    *("group", "env", "task", "seed", "outcome", "reward", "error", "retries", "seconds", "grades", "calls"),
    *("messages", "preamble", "turns", "advantage", "fate"),
}
"""The keys that every release has stored. A line that lacks one is damaged."""
FORMAT_2_DEFAULTS = {
    "row": None,
    "tools": None,
    "reply": None,
    "constraint": None,
    "ended_by": None,
    "changed_fields": None,
    "by_agent": False,
    "rewrote_history": False,
}
"""The keys that format 2 added, with the values that they have for an older episode."""
_UNSTORED_FIELDS = ("hidden_examples", "simulated_user_from", "snapshot")
_STORED_KEYS = {
    "preamble_length": "preamble",
    "reward_values": "grades",
    "task_fields": "row",
    "session_outcome": "ended_by",
}
"""The keys of the fields of `EpisodeRecord` that are stored under another name."""
_FIELD_NAMES = {key: name for name, key in _STORED_KEYS.items()}
_PLAIN_KEYS = (
    *("env", "task", "seed", "outcome", "reward", "error", "retries", "seconds", "messages", "preamble"),
    *("advantage", "fate"),
    *FORMAT_2_DEFAULTS,
)
"""The keys whose values need no conversion."""


def stored(episode: EpisodeRecord) -> dict[str, Any]:
    """An episode in the form in which it is stored as JSON."""
    fields = {name: value for name, value in vars(episode).items() if name not in _UNSTORED_FIELDS}
    return {_STORED_KEYS.get(name, name): value for name, value in fields.items()} | {
        "grades": {name: _stored_reward(reward) for name, reward in episode.reward_values.items()},
        "calls": [vars(call) for call in episode.calls],
        "turns": list(_stored_turns(episode.turns)),
    }


def _stored_reward(reward: RewardValue) -> dict[str, Any]:
    row = dict(vars(reward))
    if isinstance(reward.value, Missing):
        row["value"] = None
        row["why"] = reward.value.why
    return row


def _stored_turns(turns: Sequence[Turn]) -> Iterator[dict[str, Any]]:
    """Yield the turns in their compact, stored form.

    A context is stored as the length of the prefix that it shares with the previous turn (`kept`), and the rest
    (`added`). Policy versions are run-length encoded.
    """
    previous: list[int] = []
    for turn in turns:
        row: dict[str, Any] = {"sampled_tokens": turn.usage.sampled_tokens, "cut": turn.is_truncated}
        row["capped"] = turn.usage.is_capped
        row["position"] = turn.position
        row["reward"] = turn.reward
        row["advantage"] = turn.advantage
        if tokens := turn.tokens:
            kept = common_prefix_length(previous, tokens.context)
            row["kept"] = kept
            row["added"] = tokens.context[kept:]
            row["sampled"] = tokens.sampled
            row["logprobs"] = [round(logprob, 6) for logprob in tokens.logprobs]
            row["versions"] = [[version, len(list(repeats))] for version, repeats in groupby(tokens.versions)]
            previous = [*tokens.context, *tokens.sampled]
        yield row


def restored(row: Mapping[str, Any]) -> EpisodeRecord:
    """A stored episode as a record. Its turns lack their token ids."""
    messages = row["messages"]
    # Format 1 does not say where the replies are. Unless an agent has added some, they are the assistant's last.
    from_assistant = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    guesses = from_assistant[len(from_assistant) - len(row["turns"]) :]
    turns = []
    for turn, guess in zip(row["turns"], guesses, strict=False):
        position = guess if turn.get("position") is None else turn["position"]
        usage = Usage(sampled_tokens=turn["sampled_tokens"], is_capped=turn.get("capped", False))
        turns.append(Turn(messages[position], usage, turn["cut"], position=position, reward=turn.get("reward", 0)))
    return EpisodeRecord(
        **{_FIELD_NAMES.get(key, key): row[key] for key in _PLAIN_KEYS},
        reward_values={name: _restored_reward(reward) for name, reward in row["grades"].items()},
        calls=[Call(**call) for call in row["calls"]],
        turns=turns,
    )


def _restored_reward(row: Mapping[str, Any]) -> RewardValue:
    if row["value"] is None:
        return RewardValue(Missing(row["why"]), row["weight"])
    return RewardValue(float(row["value"]), row["weight"], row["why"], row.get("max"))


# The schema that an episode must have if a client sends it to be stored


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _Open(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class _Function(_Open):
    name: str
    arguments: str


class _ToolCall(_Open):
    function: _Function


class _Message(_Open):
    role: str
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] = []


class _Reward(_Strict):
    value: float | None
    weight: float
    why: str
    max: float | None


class _Call(_Strict):
    name: str
    arguments: dict[str, Any]
    result: str | None
    error: str | None
    seconds: float


class _Turn(_Strict):
    sampled_tokens: int
    cut: bool
    capped: bool
    reward: float
    advantage: None
    position: int | None = Field(ge=0)


class SentEpisode(_Strict):
    """An episode of an evaluation, which has no token ids."""

    group: int = Field(ge=0)
    env: str
    task: int = Field(ge=0)
    seed: int
    outcome: Outcome
    reward: float | None
    error: str | None
    retries: int
    seconds: float
    grades: dict[str, _Reward]
    calls: list[_Call]
    messages: list[_Message]
    preamble: int = Field(ge=0)
    turns: list[_Turn]
    advantage: None
    fate: Fate
    row: dict[str, Any] | None
    tools: list[dict[str, Any]] | None
    reply: str | None
    constraint: str | None
    ended_by: Outcome | None
    changed_fields: dict[str, Any] | None
    by_agent: bool
    rewrote_history: bool
