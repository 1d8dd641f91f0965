"""Episodes that people play by hand, in a browser. Each is the usual episode loop, with a person for its policy."""

import asyncio
import logging
import secrets
from collections.abc import Sequence

import anyio

from rollyard.chat.messages import assistant_message
from rollyard.config import EnvRef, Settings
from rollyard.control.operation import Caller, LocalControlPlane
from rollyard.errors import NotFound, RollyardError, TooMany
from rollyard.records import EpisodeRecord, FunctionCall, PolicyRequest, Turn

log = logging.getLogger(__name__)

IDLE_SECONDS = 900
"""An episode that gets no reply for this long is ended, which releases its lease."""
_MAX_LIVE_PLAYS = 32
_MAX_KEPT_PLAYS = 256
_MAX_WAIT_SECONDS = 3


class ManualEpisode:
    """One episode: a `Policy`, and its only `PolicySession`, whose replies come from a page."""

    def __init__(self, caller: Caller, env: str, task: int, seed: int, *, held_out: bool) -> None:
        self.id = secrets.token_hex(8)
        self.token = caller.token
        self.env = env
        self.task = task
        self.seed = seed
        self.held_out = held_out
        self.request = PolicyRequest([])
        """The latest request, which has the conversation so far."""
        self.turn = 0
        """The number of replies so far."""
        self.episode: EpisodeRecord | None = None
        self.failure: str | None = None
        self._call_count = 0
        self._answer: asyncio.Future[Turn] | None = None
        self._one_at_a_time = anyio.Lock()
        self._needs_reply_or_has_ended = asyncio.Event()
        self._task = asyncio.create_task(self._run(caller))

    @property
    def is_waiting_for_reply(self) -> bool:
        return self._answer is not None and not self._answer.done()

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    def session(self, seed: int) -> "ManualEpisode":
        return self

    async def reply(self, request: PolicyRequest, *, max_context: int, tokens_left: int | None) -> Turn:
        async with self._one_at_a_time:  # an agent may make several requests at once
            self.request = request
            self._answer = asyncio.Future()
            self._needs_reply_or_has_ended.set()
            with anyio.move_on_after(IDLE_SECONDS):
                return await self._answer
            raise RollyardError(f"it was ended after {IDLE_SECONDS // 60} minutes with no reply")

    def answer(self, text: str, calls: Sequence[FunctionCall]) -> None:
        """Give the reply that the episode is waiting for."""
        assert self._answer
        message = assistant_message(text, None, calls, first_id=self._call_count)
        self._call_count += len(calls)
        self.turn += 1
        self._needs_reply_or_has_ended.clear()
        self._answer.set_result(Turn(message))

    async def wait_for_environment(self) -> None:
        """Wait a few seconds at most for the episode to need a reply, or to end."""
        with anyio.move_on_after(_MAX_WAIT_SECONDS):
            await self._needs_reply_or_has_ended.wait()

    async def end(self) -> None:
        if not self.has_ended:
            self.failure = "you ended it, so it was not scored"
            self._task.cancel()
            await asyncio.wait([self._task], timeout=_MAX_WAIT_SECONDS)

    async def _run(self, caller: Caller) -> None:
        from rollyard.jobs import evaluation
        from rollyard.jobs.planning import Job

        job = Job(Settings(env=[EnvRef(id=self.env)], seed=self.seed))
        try:
            self.episode = await evaluation.play(
                job, LocalControlPlane(caller), self, self.task, held_out=self.held_out
            )
        except RollyardError as error:
            self.failure = str(error)
        except Exception:
            log.exception("An episode of %s that was played by hand has failed", self.env)
            self.failure = "the server failed: its log says why"
        finally:
            self._needs_reply_or_has_ended.set()


class Plays:
    """The episodes that are being played on this server, and the latest that have ended."""

    def __init__(self) -> None:
        self._by_id: dict[str, ManualEpisode] = {}

    def start(self, caller: Caller, env: str, task: int, seed: int, *, held_out: bool) -> ManualEpisode:
        ended = [id for id, play in self._by_id.items() if play.has_ended]
        if len(self._by_id) - len(ended) >= _MAX_LIVE_PLAYS:
            raise TooMany(f"{_MAX_LIVE_PLAYS} episodes are being played by hand already: end one, or try again later")
        if len(self._by_id) >= _MAX_KEPT_PLAYS:
            del self._by_id[ended[0]]
        play = ManualEpisode(caller, env, task, seed, held_out=held_out)
        self._by_id[play.id] = play
        return play

    def find(self, caller: Caller, id: str) -> ManualEpisode:
        play = self._by_id.get(id)
        if not play or play.token != caller.token:
            raise NotFound("there is no such episode: one that is played by hand is not stored")
        return play
