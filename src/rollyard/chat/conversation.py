"""The token ids of one episode.

A context reuses the ids that were sampled for a reply, unless the chat template or an agent has changed that reply or
what precedes it. Only then is its text encoded again.
"""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rollyard.base.prefixes import common_prefix_length
from rollyard.chat.encoding import MARK
from rollyard.chat.messages import assistant_message, fingerprint
from rollyard.chat.reasoning import THINK_TAGS
from rollyard.chat.replies import Reply
from rollyard.chat.stop_strings import length_through_stop_string
from rollyard.chat.template import SampledReply, Template
from rollyard.records import Message, PolicyRequest


class _Prefix(NamedTuple):
    """A prefix of the rendered conversation, with its token ids."""

    text: str
    ids: list[int]
    last_tag: str = ""
    """The special token that the text ends with, if any."""


@dataclass(frozen=True)
class _Branch:
    """One version of the episode's message history, and the token ids known for it.

    A branch is complete once the reply to its prompt has been read.
    """

    fingerprints: Sequence[Hashable] = ()
    """One for each message of the history."""
    raw_replies: Mapping[int, Message] = field(default_factory=dict)
    """The sampled replies with their tool calls left unparsed, by index in the history."""
    prefixes: Sequence[_Prefix] = (_Prefix("", []),)
    """The prefixes that end with an earlier reply, oldest first."""
    prompt: _Prefix = field(default=_Prefix("", []))
    """The prompt of the last reply."""
    sampled: Sequence[int] = ()
    """The last reply's ids. Empty if they do not decode to exactly its text."""
    reply: Message = field(default_factory=lambda: assistant_message(""))
    """The last reply, parsed."""
    template_args: Mapping[str, Any] = field(default_factory=dict)
    """The request's own variables, with which `prompt` was rendered."""


class _Prefill(NamedTuple):
    """The start of a reply, which is context and is not sampled."""

    ids: Sequence[int] = ()
    text: str = ""
    """The prefill as it is parsed, with no text that the template puts before it."""
    starts_in_reasoning: bool = False
    """Whether the reply's text begins inside a reasoning block that the prompt opened."""


class Conversation:
    """Converts message histories to context ids, and sampled ids to messages, over the turns of one episode.

    Each turn renders the whole history. As far as that text agrees with earlier turns, their ids are reused, and only
    the rest is encoded. So where a template or an agent rewrites history, as Qwen3's template does when it removes
    old reasoning, the context diverges from the earlier ones and starts a new version of the history.
    """

    def __init__(self, template: Template) -> None:
        self._own_template = template
        self._decode = template.encoder.decode
        self._branches: list[_Branch] = []

        # The turn in progress, as set by `context`.
        self._request = PolicyRequest([])
        self._template = template
        self._branch = _Branch()
        self._prefill = _Prefill()

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end the turn in progress."""
        return self._template.stop

    def for_one_turn(self) -> "Conversation":
        """A view with the same history, but with a turn in progress of its own, so that turns can overlap."""
        return copy.copy(self)

    def context(self, request: PolicyRequest) -> list[int]:
        """Start a turn, and return its prompt's ids.

        They end with the start of the reply, if the request gives one or requires a tool call.
        """
        if request.tool_choice == "none":
            request = replace(request, tools=[])
        messages = request.messages[:-1] if request.continues else request.messages
        template = self._own_template.with_variables(request.template_args)
        prefill_text = _text_with_reasoning(request.messages[-1]) if request.continues else ""
        prefill_text = template.syntax.translate_think_tags(prefill_text)
        fingerprints = [fingerprint(message) for message in messages]
        parent = self._find_parent(messages, fingerprints)
        history = [_as_sampled(message, parent.raw_replies.get(index)) for index, message in enumerate(messages)]
        text = template.render(history, request.tools, mark_ends_of=parent.raw_replies.keys())

        # If `template_args` has changed since the last turn, the old ones show where the last reply's ids belong.
        parent_template = template
        parent_text = text
        if parent.sampled and parent.template_args != request.template_args:
            parent_template = self._own_template.with_variables(parent.template_args)
            parent_text = parent_template.render(history, request.tools, mark_ends_of=parent.raw_replies.keys())
        prefixes = list(parent.prefixes)
        if newest := self._prefix_through_last_reply(parent_template, parent, parent_text):
            prefixes.append(newest)

        ids = self._encode(text, prefixes)
        prefill = _Prefill(starts_in_reasoning=template.syntax.opens_reasoning(text))
        if prefill_text:
            # The prefill is encoded with the prompt, since one token may span the two. The prompt is what they share.
            prefilled = template.with_prefill(text, history, request.tools, prefill_text)
            joined = self._encode(prefilled, prefixes)
            text = text[: common_prefix_length(text, prefilled)]
            ids = joined[: common_prefix_length(ids, joined)]
            prefill = _Prefill(joined[len(ids) :], prefill_text)
        if request.tool_choice == "required":
            prefill = _with_call_begun(prefill, template, request)

        self._request = request
        self._template = template
        self._prefill = prefill
        prompt = _Prefix(text, ids)
        self._branch = _Branch(fingerprints, parent.raw_replies, prefixes, prompt, template_args=request.template_args)
        return [*ids, *prefill.ids]

    def length_through_stop_string(self, sampled: Sequence[int]) -> int | None:
        """The length of the shortest prefix of `sampled` that holds one of the request's stop strings, or None."""
        return length_through_stop_string(sampled, self._request.stop, self._decode)

    def read(self, sampled: Sequence[int]) -> Message:
        """End the turn: parse the ids sampled after the last `context` into a message, and keep them for reuse."""
        ids, text = self._reply_ids_and_text(sampled)
        is_unfinished = not ids or ids[-1] not in self.stop_tokens
        reasoning, body, prose, calls = self._parse(text, is_unfinished=is_unfinished)
        earlier_calls = sum(len(_call_ids(branch.reply)) for branch in self._branches)
        reply = assistant_message(prose, reasoning, calls, first_id=earlier_calls)
        raw_reply = assistant_message(body, reasoning)
        branch = self._branch
        # The template gets the calls as raw text: it could not render malformed ones from their parts.
        raw_replies = {**branch.raw_replies, len(branch.fingerprints): raw_reply}
        fingerprints = [*branch.fingerprints, fingerprint(reply)]
        completed = replace(branch, fingerprints=fingerprints, raw_replies=raw_replies, sampled=ids, reply=reply)
        self._branches.append(completed)
        return reply

    def partial_reply(self, sampled: Sequence[int]) -> Message:
        """The part of an unfinished reply that is safe to stream, because no later token can change it."""
        _, text = self._reply_ids_and_text(sampled)
        text = text.rstrip("\ufffd")  # a character whose bytes are incomplete
        syntax = self._template.syntax
        markers = [*syntax.delimiters, *self._request.stop]
        reasoning, body, prose, calls = self._parse(_strip_partial_marker(text, markers), is_unfinished=True)
        if calls:  # until a call is finished, it is not known which of the text after its start is prose
            prose = prose[: len(body.partition(syntax.calls.tags.opening)[0])].strip()
        may_be_call = self._request.tools and syntax.calls.is_bare_json and prose.lstrip().startswith("{")
        return assistant_message("" if may_be_call else prose.rstrip(), reasoning)

    def _encode(self, text: str, prefixes: Sequence[_Prefix]) -> list[int]:
        """The ids of rendered text: those of the latest prefix that it starts with, and then the rest encoded."""
        reused = next(prefix for prefix in reversed(prefixes) if text.startswith(prefix.text))
        return reused.ids + self._own_template.encoder.encode(text[len(reused.text) :], after=reused.last_tag)

    def _reply_ids_and_text(self, sampled: Sequence[int]) -> tuple[list[int], str]:
        """The reply's ids and text, prefill included, up to any stop string.

        The ids are empty if the stop string starts inside a token, since then no ids decode to exactly that text.
        """
        ids = [*self._prefill.ids, *sampled]
        decoded = self._decode(ids[:-1] if ids[-1] in self.stop_tokens else ids)
        prefill_length = len(self._decode(self._prefill.ids))
        positions = (decoded.find(stop, prefill_length) for stop in self._request.stop)
        if stop_positions := [position for position in positions if position >= 0]:
            decoded = decoded[: min(stop_positions)]
            while len(self._decode(ids)) > len(decoded):
                ids.pop()
            if self._decode(ids) != decoded:
                ids = []
        return ids, self._prefill.text + decoded[prefill_length:]

    def _parse(self, text: str, *, is_unfinished: bool) -> Reply:
        in_reasoning = self._prefill.starts_in_reasoning
        return self._template.syntax.read(
            text, self._request.tools, starts_in_reasoning=in_reasoning, is_unfinished=is_unfinished
        )

    def _find_parent(self, messages: Sequence[Message], fingerprints: Sequence[Hashable]) -> _Branch:
        """The longest branch that the messages continue, or an empty one.

        Replies with equal fingerprints are told apart by call ids, then by exact text. The newest wins a tie.
        """

        def match_quality(branch: _Branch) -> tuple[int, bool, bool]:
            echoed = messages[len(branch.fingerprints) - 1]
            same_call_ids = _call_ids(branch.reply) == _call_ids(echoed)
            same_text = branch.reply["content"] == echoed.get("content")
            return len(branch.fingerprints), same_call_ids, same_text

        candidates = (
            branch
            for branch in reversed(self._branches)
            if branch.fingerprints == fingerprints[: len(branch.fingerprints)]
            and not any(_edits_reasoning(messages[index], reply) for index, reply in branch.raw_replies.items())
        )
        return max(candidates, key=match_quality, default=_Branch())

    def _prefix_through_last_reply(self, template: Template, branch: _Branch, text: str) -> _Prefix | None:
        """The prefix of `text` that ends with the branch's last reply, with the ids that were sampled for it.

        None if those ids cannot be reused, as when the template has changed the reply or what came before it.
        """
        reply_start = len(branch.prompt.text)
        mark_position = text.find(MARK, reply_start)
        if not branch.sampled or mark_position < 0 or not text.startswith(branch.prompt.text):
            return None
        if not self._keeps_reasoning(template, branch, text[reply_start:mark_position]):
            return None

        reply_end = mark_position + len(MARK)
        end_tag, tag_end = template.end_of_reply(text, reply_end)
        sampled = branch.sampled
        if sampled[-1] in template.stop:
            # The sampled end token replaces the template's, unless the template needs a different end token there, as
            # those of gpt-oss, Gemma 4 and GLM can.
            if not template.end_of_turn_tokens or self._decode(sampled[-1:]) == end_tag:
                return _Prefix(text[:tag_end], [*branch.prompt.ids, *sampled], end_tag)
            sampled = sampled[:-1]

        # No end token was sampled, so the template's stays. Sampled white space replaces any that comes before it.
        sampled_text = self._decode(sampled)
        ends_in_space = sampled_text != sampled_text.rstrip()
        prefix_end = tag_end - len(end_tag) if ends_in_space else reply_end
        return _Prefix(text[:prefix_end], [*branch.prompt.ids, *sampled])

    def _keeps_reasoning(self, template: Template, branch: _Branch, rendered: str) -> bool:
        """Whether the text that the template has written for the branch's last reply has that reply's reasoning."""
        reasoning = branch.reply.get("reasoning_content")
        if reasoning is None:
            return True
        closing = template.syntax.reasoning.closing
        if not reasoning:
            return closing in rendered or closing not in self._decode(branch.sampled)
        return template.encoder.escape_reply(reasoning) in rendered.rpartition(closing)[0]


def _as_sampled(message: Message, raw_reply: Message | None) -> Message:
    """A message of the history or, if it is a sampled reply, that reply with its calls as they were written."""
    if raw_reply is None:
        return message
    return SampledReply(**raw_reply, calls_in_content=message.get("tool_calls", []))


def _text_with_reasoning(prefill: Message) -> str:
    """A prefill's text, with any reasoning in `<think>` tags. Reasoning that no answer follows is left open."""
    content = prefill.get("content") or ""
    reasoning = prefill.get("reasoning_content")
    if not reasoning:
        return content
    if not content:
        return THINK_TAGS.before_reasoning + reasoning
    return THINK_TAGS.before_reasoning + reasoning + THINK_TAGS.after_reasoning + content


def _with_call_begun(prefill: _Prefill, template: Template, request: PolicyRequest) -> _Prefill:
    """The prefill followed by the start of a tool call, outside any reasoning, unless it has begun a call already."""
    if template.syntax.read(prefill.text, request.tools, is_unfinished=True).calls:
        return prefill
    ending = template.syntax.before_call(prefill.text, starts_in_reasoning=prefill.starts_in_reasoning)
    forced = ending + template.begin_call(request.tool)
    ids = template.encoder.encode(forced)
    return prefill._replace(ids=[*prefill.ids, *ids], text=prefill.text + template.encoder.decode(ids))


def _edits_reasoning(echoed: Message, sampled: Message) -> bool:
    """Whether a reply has come back with other reasoning. Many clients leave it out, which is no edit."""
    reasoning = (echoed.get("reasoning_content") or "").strip()
    return reasoning not in ("", sampled.get("reasoning_content"))


def _call_ids(message: Message) -> list[str]:
    return [call["id"] for call in message.get("tool_calls", ())]


def _strip_partial_marker(text: str, markers: Sequence[str]) -> str:
    """Remove the longest suffix that later text could complete into one of the markers."""
    longest = 0
    for marker in markers:
        for length in range(len(marker)):
            if text.endswith(marker[:length]):
                longest = max(longest, length)
    cut = len(text) - longest
    # That suffix may also be the end of a whole marker, which is then removed too.
    starts = [text.find(marker, max(0, cut - len(marker) + 1)) for marker in markers]
    return text[: min([cut, *(start for start in starts if start >= 0)])]
