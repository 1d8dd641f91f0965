"""A policy behind any server that speaks OpenAI's chat completions. It gives no tokens, so it is for evaluation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import anyio
import httpx
import tenacity

from rollyard.chat.calls import WrittenCall, split_reasoning
from rollyard.chat.replies import assistant_message
from rollyard.config import Sampling
from rollyard.errors import InputError, RollyardError, Unavailable, one_line
from rollyard.records import Message, NoRoom, ToolSchema, Turn

_ATTEMPTS = 5
_REQUESTS_AT_ONCE = 32
_LONGEST_WAIT = 60
_CONTEXT_FULL = re.compile(r"context[ _](length|size|window)|maximum model length|prompt is too long", re.IGNORECASE)


class _Transient(Unavailable):
    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.retry_after = min(float(retry_after), _LONGEST_WAIT) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else None


def _pause(state: tenacity.RetryCallState) -> float:
    asked = getattr(state.outcome and state.outcome.exception(), "retry_after", None)
    return tenacity.wait_random_exponential(multiplier=0.5)(state) if asked is None else float(asked)


class ApiPolicy:
    def __init__(self, base_url: str, model: str, sampling: Sampling, *, api_key: str | None, timeout: float) -> None:
        if not re.match(r"https?://[^/]", base_url):
            raise InputError(f'"{base_url}" is not a URL: write one such as http://127.0.0.1:8000/v1')
        headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._http = httpx.AsyncClient(base_url=base_url, headers=headers, timeout=httpx.Timeout(timeout, connect=10))
        self._url = self._http.base_url.copy_with(userinfo=b"")
        self._slots = anyio.Semaphore(_REQUESTS_AT_ONCE)
        self._options: dict[str, Any] = {"model": model, "temperature": sampling.temperature}
        if sampling.template:
            self._options["chat_template_kwargs"] = sampling.template
        self._cap_field = "max_tokens"
        self._answered = False
        self.max_tokens = sampling.max_tokens

    def speaker(self, tools: Sequence[ToolSchema], seed: int) -> "_Speaker":
        return _Speaker(self, tools)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def complete(self, request: dict[str, Any], max_tokens: int | None) -> Any:
        """The completion's JSON, or `NoRoom`. A failure that may pass is retried, and then is `Unavailable`."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            wait=_pause,
            reraise=True,
        )
        try:
            async with self._slots:
                return await retrying(self._post, request, max_tokens)
        except _Transient as error:
            if not self._answered:
                raise RollyardError(f"{error}; is the server running at that address?") from None
            raise

    async def _post(self, request: dict[str, Any], max_tokens: int | None) -> Any:
        cap = {self._cap_field: max_tokens} if max_tokens else {}
        try:
            response = await self._http.post("chat/completions", json=self._options | request | cap)
        except httpx.TransportError as error:
            raise _Transient(f"no answer from {self._url} ({one_line(error)})") from None
        self._answered = True
        fault = f"{self._url} answered {response.status_code}: {' '.join(response.text[:300].split())}"
        if response.status_code in (408, 409, 429) or response.is_server_error:
            raise _Transient(fault, response.headers.get("Retry-After", ""))
        if response.status_code in (400, 413, 422):
            if "max_tokens" in cap and re.search("(?i)unsupported.*max_completion_tokens", response.text):
                self._cap_field = "max_completion_tokens"  # OpenAI's reasoning models take only the newer name
                return await self._post(request, max_tokens)
            if _CONTEXT_FULL.search(response.text):
                return NoRoom(fault)
            raise Unavailable(fault)
        if not response.is_success:
            raise RollyardError(f"{fault}; check the URL (it usually ends in /v1), the model's name and the key")
        try:
            return response.json()
        except ValueError:
            raise _Transient(f"{fault}, which is not JSON") from None


@dataclass
class _Speaker:
    policy: ApiPolicy
    tools: Sequence[ToolSchema]
    calls: int = 0

    async def reply(self, messages: Sequence[Message], *, tokens: int, max_tokens: int | None) -> Turn | NoRoom:
        """Only the server can count tokens, so the context's limit is applied to the usage that it reports."""
        history = [{key: value for key, value in message.items() if key != "reasoning_content"} for message in messages]
        request = {"messages": history} | ({"tools": self.tools} if self.tools else {})
        completion = await self.policy.complete(
            request, min(filter(None, (max_tokens, self.policy.max_tokens)), default=None)
        )
        if isinstance(completion, NoRoom):
            return completion
        try:
            choice, usage = completion["choices"][0], completion.get("usage") or {}
            said = choice["message"]
            reasoning, text = split_reasoning(said.get("content") or "")
            functions = [call["function"] for call in said.get("tool_calls") or ()]
            calls = [WrittenCall(function["name"], "" + function["arguments"]) for function in functions]
            prompt, written = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
        except (AttributeError, LookupError, TypeError):
            raise Unavailable(f"the server's answer is not a chat completion: {completion!r:.200}") from None
        if prompt >= tokens:
            return NoRoom(f"it has {prompt} tokens, and limits.tokens allows {tokens}")
        reasoning = said.get("reasoning_content") or said.get("reasoning") or reasoning
        message = assistant_message(text, reasoning, calls, first_id=self.calls)
        self.calls += len(calls)
        return Turn(
            message, sampled_tokens=written, cut=choice.get("finish_reason") == "length" or prompt + written > tokens
        )
