"""Turning stored episodes into demonstrations, in OpenAI's messages format."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rollyard.env.rescoring import without_examples
from rollyard.errors import InputError
from rollyard.records import Message
from rollyard.sft.formats import parse_row
from rollyard.store.episode_format import restored


class NotADemonstration(Exception):
    """An episode cannot be imitated. The message says why, and is the same for all such episodes."""


def as_demonstration(stored: Mapping[str, Any], *, with_examples: bool) -> dict[str, Any]:
    """An episode as a row of `messages` and `tools`, in which only the model's own finished replies are trained."""
    episode = restored(stored)
    if episode.rewrote_history:
        raise NotADemonstration("the agent rewrote or forked its history")
    finished = (
        turn for turn in episode.turns if not (turn.is_truncated or turn.usage.is_capped or _is_empty(turn.message))
    )
    trained = {turn.position or 0 for turn in finished}
    if not trained:
        raise NotADemonstration("the model finished no reply")

    weighted = [
        message | {"weight": 0} if message["role"] == "assistant" and index not in trained else message
        for index, message in enumerate(episode.messages[: max(trained) + 1])
    ]
    messages = weighted if with_examples else without_examples(replace(episode, messages=weighted))
    row = {"messages": messages, "tools": episode.tools or []}
    try:
        parse_row(row, stored["id"], "episode")
    except InputError:
        raise NotADemonstration("a call is malformed, or the roles are in an order that cannot be trained") from None
    return row


def _is_empty(message: Message) -> bool:
    return not (message["content"].strip() or message.get("tool_calls"))
