"""The result of an MCP tool as text. It takes plain JSON, so it serves OpenEnv's tools too, without MCP's SDK."""

import json
from collections.abc import Mapping, Sequence
from typing import Any


def result_text(blocks: Sequence[Mapping[str, Any]], structured: Any) -> str:
    """A result's content blocks, one per line, and then its structured content as JSON.

    MCP asks a server to repeat structured content in a text block, so it is left out if there is one.
    """
    lines = [_block_text(block) for block in blocks]
    has_text = any(str(block.get("text") or "").strip() for block in blocks)
    if structured is None or has_text:
        return "\n".join(lines)
    data = json.dumps(structured, ensure_ascii=False)
    for block, line in zip(blocks, lines, strict=True):
        if encoded := block.get("data") or _contents(block).get("blob"):  # some servers repeat an image's base64
            data = data.replace(json.dumps(encoded), json.dumps(line, ensure_ascii=False))
    return "\n".join([*filter(str.strip, lines), data])


def _contents(block: Mapping[str, Any]) -> Mapping[str, Any]:
    """The resource that a block embeds, or else the block itself."""
    resource = block.get("resource")
    return resource if isinstance(resource, Mapping) else block


def _block_text(block: Mapping[str, Any]) -> str:
    """A content block as text. The model reads only text, so any other block becomes its URI or type in brackets."""
    contents = _contents(block)
    if contents.get("text") is not None:
        return str(contents["text"])
    placeholder = f"[{contents.get('uri') or block.get('type')}]"
    if description := block.get("description"):  # of a link
        return f"{placeholder} {description}"
    return placeholder
