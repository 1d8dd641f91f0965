"""Tokenization that escapes special tokens in the text of messages, so that no text can end or forge a turn.

Prompts and replies may hold the `<think>` and `<tool_call>` tags, and replies the tags of their model's own calls. In a
tool's result, every tag is escaped.
"""

import copy
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from rollyard.chat.call_tags import CALL, END_CALL
from rollyard.chat.parsers import PYTHON_TAG
from rollyard.chat.reasoning import END_THINK, THINK

# Unicode sets these code points aside for a program's own use, so real text does not hold them.
_BREAK = "\ufdd0"
"""Inserted into the text of a special token to escape it. It encodes to nothing."""
MARK = "\ufdd1"
"""A marker to put anywhere in a message, so as to find that place in the rendered text. It encodes to nothing."""
SLOT = "\ufdd2"
"""A marker for text that is rendered in place of other text, and is then replaced."""
_RESERVED_OR_SURROGATE = re.compile(f"[{_BREAK}{MARK}{SLOT}\ud800-\udfff]")

# A byte-level vocabulary spells a visible byte as the character with its number, and the others from U+0100 on.
_VISIBLE_BYTES = {ord(character) for character in pre_tokenizers.ByteLevel.alphabet() if ord(character) < 256}
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - _VISIBLE_BYTES))
}


class Encoder:
    """A tokenizer that can escape special tokens in untrusted text.

    Escaping puts a break character inside the token's text, and the tokenizer drops that character after it has
    matched special tokens. Rendering and encoding then go as usual, so ordinary text gets exactly the ids that the
    original tokenizer would give.

    A "tag" is a special token, or any other added token in brackets or bars, such as `<tool_response>`.
    """

    def __init__(self, backend: Tokenizer) -> None:
        self._tokenizer = Tokenizer.from_str(backend.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        steps = [pre_tokenizers.Split(_BREAK, "removed"), self._tokenizer.pre_tokenizer]
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])

        added = backend.get_added_tokens_decoder().values()
        self._special = {token.content for token in added if token.special}
        bracketed = {token.content for token in added if re.fullmatch(r"<.+>|\[.+\]|｜.+｜", token.content)}
        self.tags = frozenset(self._special | bracketed)
        self._set_escaped(self._special)
        self._escaped_in_tool_results = _first_character_pattern(self.tags)
        self._leading_tag = re.compile(rf"\s*({_any_of(self.tags)})")

    def with_control_tags(self, source: str) -> "Encoder":
        """An encoder that also treats as special the tags in a template's source, but for plain XML tags.

        DeepSeek's tokenizers do not mark even the tokens that begin a turn as special.
        """
        control = {tag for tag in self.tags - self._special if tag in source and not re.fullmatch(r"</?\w+>", tag)}
        encoder = copy.copy(self)
        encoder._set_escaped(self._special | control)
        return encoder

    def escape_special_tokens(self, value: Any, role: str = "user") -> Any:
        """A copy of a string, list or dict with the special tokens escaped that this role may not write."""
        if isinstance(value, str):
            pattern = self._escape_pattern(role)
            return pattern.sub(rf"\g<0>{_BREAK}", _RESERVED_OR_SURROGATE.sub("\ufffd", value))
        if isinstance(value, dict):
            return {
                self.escape_special_tokens(key, role): self.escape_special_tokens(item, role)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.escape_special_tokens(item, role) for item in value]
        return value

    def escape_reply(self, text: str, kept: Iterable[str] = ()) -> str:
        """A reply's text with its special tokens escaped, except for those in `kept`."""
        pieces = re.split(f"({_any_of(kept)})", text)
        pieces[::2] = self.escape_special_tokens(pieces[::2], "assistant")
        return "".join(pieces)

    def encode(self, text: str, *, after: str = "") -> list[int]:
        """The ids of rendered text.

        `after` is the tag that precedes the text, if any. Without it, some tokenizers would add a leading space.
        """
        ids: list[int] = self._tokenizer.encode(after + text.replace(MARK, ""), add_special_tokens=False).ids
        return ids[1:] if after else ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token adds to a text. They may be only part of a character."""
        before = self.encode("a")  # some tokenizers drop the space that a text's first token starts with
        text = self.decode([*before, token]).removeprefix(self.decode(before))
        if "\ufffd" not in text:
            return text.encode()
        piece = str(self._tokenizer.id_to_token(token))
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        if all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        return text.encode()

    def as_json(self) -> str:
        """The tokenizer, serialised."""
        return str(self._tokenizer.to_str())

    def tag_at(self, text: str, position: int) -> tuple[str, int]:
        """The tag at `position`, after any white space, and where it ends. If there is none, "" and `position`."""
        match = self._leading_tag.match(text, position)
        return (match[1], match.end()) if match else ("", position)

    def _set_escaped(self, tokens: set[str]) -> None:
        in_prompts = tokens - {THINK, END_THINK, CALL, END_CALL}
        self._escaped_in_prompts = _first_character_pattern(in_prompts)
        self._escaped_in_replies = _first_character_pattern(in_prompts - {PYTHON_TAG})

    def _escape_pattern(self, role: str) -> re.Pattern[str]:
        if role == "tool":
            return self._escaped_in_tool_results
        if role == "assistant":
            return self._escaped_in_replies
        return self._escaped_in_prompts


def _any_of(texts: Iterable[str]) -> str:
    """A regex that matches any of the texts, longest first. With no texts, it never matches."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _first_character_pattern(texts: Collection[str]) -> re.Pattern[str]:
    """A regex that matches the first character of each of the texts, wherever they occur, overlaps included."""
    first_characters = _any_of({text[0] for text in texts})
    return re.compile(f"(?={first_characters})(?={_any_of(texts)}).", flags=re.DOTALL)
