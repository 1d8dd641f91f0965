"""The description of an external OpenEnv server, for use as an environment's world."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from rollyard.base.validation import set_fields
from rollyard.env.outcomes import as_finite_number
from rollyard.errors import InputError
from rollyard.records import Missing


@dataclass(frozen=True, init=False, eq=False)
class OpenEnv:
    """A world that an OpenEnv server runs. Its tools become the model's; if it has none, its action becomes one.

    A task's `reset` field, if it has one, holds more keywords for the server's reset.

    Args:
        url: The server's address, such as "http://127.0.0.1:8000".
        token_env: The environment variable that holds a bearer token for it.
        quit_reward: The reward for a reply with no tool call, which ends the episode before the server says `done`.
            Where steps cost, keep it below what playing on earns, or the model gains by quitting.
        show_metadata: The keys of an observation's `metadata` that the model sees, or True for all. By default it sees
            none, since they may hold the answer.
    """

    url: str
    """The server's address with an HTTP scheme, and without a trailing `/ws`."""
    token_env: str | None
    quit_reward: float
    show_metadata: bool | Sequence[str]

    def __init__(
        self,
        url: str,
        *,
        token_env: str | None = None,
        quit_reward: float = 0,
        show_metadata: bool | Sequence[str] = False,
    ) -> None:
        try:
            parts = urlsplit(url)
            is_url = parts.scheme in ("http", "https", "ws", "wss") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url:
            raise InputError(f'"{url}" is not an OpenEnv server\'s URL: write one such as http://127.0.0.1:8000')
        if "@" in parts.netloc or parts.query:
            raise InputError("a run would store a password or a query in this URL: use OpenEnv(url, token_env=...)")
        if isinstance(as_finite_number(quit_reward), Missing):
            raise InputError(f"OpenEnv: quit_reward must be a finite number, not {quit_reward!r:.80}")
        if not isinstance(show_metadata, bool | list | tuple):
            raise InputError('OpenEnv: show_metadata must be True, or a list of keys such as ["board"]')
        path = parts.path.rstrip("/").removesuffix("/ws")
        scheme = parts.scheme.replace("ws", "http")
        url = f"{scheme}://{parts.netloc}{path}"
        set_fields(self, url=url, token_env=token_env, quit_reward=quit_reward, show_metadata=show_metadata)
