"""Turning what an author's code returns into text for the model."""

import json
from typing import Any

import pydantic_core


def as_text(value: Any) -> str:
    """A value as the model sees it: a string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(pydantic_core.to_jsonable_python(value, fallback=_json_fallback), ensure_ascii=False)


def _json_fallback(value: Any) -> Any:
    """Convert a value that JSON has no form for: a NumPy value with `tolist`, and anything else to a string."""
    convert = getattr(value, "tolist", value.__str__)
    return convert()
