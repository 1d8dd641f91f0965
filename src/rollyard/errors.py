"""The errors that Rollyard raises on purpose, and helpers for writing error messages."""

import difflib
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_MAX_TRACEBACK_FRAMES = 20
_MAX_TEXT_CHARS = 100_000
_CUT_NOTICE_CHARS = 40
"""The room that `shorten` leaves for its notice."""


class RollyardError(Exception):
    """The base class of Rollyard's errors. The message says what failed and what to do about it."""

    # In an HTTP response, the error has this code in the body, and this status.
    code = "failed"
    status = 500


class InputError(RollyardError):
    """A file, setting or argument is wrong. The command line exits with status 2."""

    code = "invalid"
    status = 400


class NotFound(InputError):
    """The run, environment or other thing that was named does not exist."""

    code = "not_found"
    status = 404


class TooLarge(InputError):
    """An upload or a request is over a size limit."""

    code = "too_large"
    status = 413


class Unauthorized(RollyardError):
    """The request has no valid token."""

    code = "unauthorized"
    status = 401


class Forbidden(RollyardError):
    """The caller is not allowed to do this."""

    code = "forbidden"
    status = 403


class TooMany(RollyardError):
    """The request is over a rate limit."""

    code = "too_many"
    status = 429


class Conflict(RollyardError):
    """The request is valid, but conflicts with the current state, such as resuming a run that is running."""

    code = "conflict"
    status = 409


class Unavailable(RollyardError):
    """Something outside the policy's control failed, so the episode must not be scored.

    Raise it from a tool, a world or a reward: the episode is retried, and dropped if it keeps failing.
    """

    code = "unavailable"
    status = 503


class TrainerLost(RollyardError):
    """A trainer's process died. The run replaces it, and repeats the steps since the last checkpoint."""


BY_CODE = {
    kind.code: kind
    for kind in (RollyardError, InputError, NotFound, TooLarge, Unauthorized, Forbidden, TooMany, Conflict, Unavailable)
}
"""The error class for each code, to raise again an error that came from another process."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint for an error about an unknown name: the closest known name, or all of them if none is close."""
    known = list(known)
    name = name.lower().replace("-", "_")
    if nearest := spelled_out(name, known) or difflib.get_close_matches(name, known, n=1):
        return f'did you mean "{nearest[0]}"?'
    return f"expected one of: {', '.join(known)}" if known else "none is expected here"


def spelled_out(initials: str, known: Iterable[str]) -> list[str]:
    """The known names of several words that have these initials: "learning_rate" for "lr"."""
    initials_of = {name: "".join(word[0] for word in re.findall("[a-z]+", name)) for name in known}
    return [name for name in initials_of if len(initials) > 1 and initials_of[name] == initials]


def one_line(error: BaseException) -> str:
    """The error's type and message, without line breaks."""
    text = f"{type(error).__name__}: {message_of(error)}".removesuffix(": ")
    return " ".join(text.split())


def message_of(error: BaseException) -> str:
    """An error's message, as `clean_text` gives it. It is empty if the error's own `__str__` fails."""
    try:
        return clean_text(str(error))
    except BaseException:
        return ""


def clean_text(text: str) -> str:
    """Text from a user's code in a form that can be stored and sent: not too long, and with no lone surrogate."""
    text = str.__str__(text)  # a subclass may override any method
    return shorten(text, _MAX_TEXT_CHARS).encode(errors="backslashreplace").decode()


def shorten(text: str, max_chars: int) -> str:
    """Fit text in `max_chars` by replacing its middle with a notice. A long output often has its error at the end."""
    if len(text) <= max_chars:
        return text
    kept = (max_chars - _CUT_NOTICE_CHARS) // 2
    return f"{text[:kept]} [... {len(text) - 2 * kept} characters cut ...] {text[-kept:]}"


def with_author_frames(error: BaseException) -> str:
    """Format an error from a user's code: one line, then a traceback without Rollyard's and the importer's frames."""
    package_prefix = f"{Path(__file__).parent}{os.sep}"
    stdlib = Path(sysconfig.get_path("stdlib"))
    hidden_prefixes = (package_prefix, "<frozen ", str(stdlib / "importlib"), str(stdlib / "contextlib"))
    all_frames = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in all_frames if not frame.filename.startswith(hidden_prefixes)]
    lines = traceback.format_list(frames[-_MAX_TRACEBACK_FRAMES:])
    if isinstance(error, SyntaxError):
        lines += traceback.format_exception_only(error)[:-1]  # the faulty source line, without the message
    headline = message_of(error) if isinstance(error, RollyardError) else one_line(error)
    return f"{headline}\n{clean_text(''.join(lines))}".rstrip()


def read_secret(variable: str, purpose: str) -> str:
    """Read a secret from an environment variable, or raise if it is not set. `purpose` describes it in the error.

    Users give the variable's name rather than the secret itself, so that no file or log holds the secret.
    """
    if value := os.environ.get(variable, "").strip():
        return value
    raise InputError(f"the variable {variable}, which should hold {purpose}, is not set")
