"""The Jinja filters that format values for a page."""

import json
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlencode

from markupsafe import Markup

from rollyard.base.charts import Chart
from rollyard.base.numbers import NumberFormat, format_number
from rollyard.chat.tool_calls import describe_call
from rollyard.records import Run
from rollyard.rl.summaries import format_interval, report_rows, run_scores, subset_rows, verdict, verdict_on_training
from rollyard.server.dashboard.curves import run_label
from rollyard.store.episodes import is_evaluation
from rollyard.store.runs import RunFolder


def _exact(value: Any) -> str:
    """Format a value that someone chose, such as a setting: in full, as JSON unless it is text."""
    if value is None:
        return format_number(None)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _value(value: Any, neighbours: NumberFormat = format_number) -> str:
    """Format a value of any type. A float is rounded, but not so far that it looks like one of its neighbours."""
    return neighbours(value) if isinstance(value, float) else _exact(value)


def _state(run: Run) -> str:
    """A run's state, or "stopping" between a request to stop and the stop."""
    return "stopping" if run.state == "running" and RunFolder(run.id).stop_request.exists() else run.state


def _with(query: Mapping[str, Any], **changes: Any) -> str:
    """A query string with some parameters changed, from the first page. None removes a parameter."""
    values = {**query, "cursor": None, **changes}
    return "?" + urlencode({name: value for name, value in values.items() if value not in (None, "")})


def _duration(seconds: float) -> str:
    if seconds < 2 * 60:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _svg(chart: Chart) -> Markup:
    """Embed a chart. This is the only value that Jinja does not escape: pygal builds it as XML, escaping its text."""
    return Markup(chart.svg())


def _timestamp(iso_time: str) -> str:
    """Shorten an ISO 8601 time to the minute."""
    return iso_time[: len("YYYY-MM-DDTHH:MM")].replace("T", " ")


def _short_name(name: str) -> str:
    """Shorten an absolute path to its last part. An id stays as it is."""
    return name.rpartition("/")[2] if name.startswith("/") else name


def _sentence(text: str) -> str:
    """Start with a capital, and end with a full stop or a question mark."""
    sentence = text[:1].upper() + text[1:]
    return sentence if text.endswith((".", "?")) else sentence + "."


FILTERS: dict[str, Callable[..., Any]] = {
    "number": format_number,
    "exact": _exact,
    "value": _value,
    "interval": format_interval,
    "state": _state,
    "label": run_label,
    "scores": run_scores,
    "with": _with,
    "is_evaluation": is_evaluation,
    "duration": _duration,
    "svg": _svg,
    "timestamp": _timestamp,
    "short_name": _short_name,
    "sentence": _sentence,
}
GLOBALS: dict[str, Callable[..., Any]] = {
    "numbers": NumberFormat,
    "describe_call": describe_call,
    "verdict": verdict,
    "verdict_on_training": verdict_on_training,
    "report_rows": report_rows,
    "subset_rows": subset_rows,
}
