"""Sampling from a vLLM server. `tests/engine/test_vllm_contract.py` holds what this relies on."""

import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from rollyard.base.http_client import ErrorInBody, JsonClient, RequestRejected
from rollyard.chat.completions import finished_choice
from rollyard.errors import RollyardError, Unavailable
from rollyard.records import Sample, SampleRequest
from rollyard.store.adapters import read_layout

_REQUIRED_FLAGS = (
    "start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank of lora_rank or more"
)
_FUSED_EXPERTS_FLAG = "--enable-mixed-moe-lora-format"
_MAX_CONCURRENT_REQUESTS = 512
_MIN_TOP_P = 1e-6
"""vLLM refuses 0. This too leaves only the likeliest token."""
_UNLOAD_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class VllmAdapter:
    """One version of the LoRA adapter, in a folder that the server can read.

    Each version has a new name and a new path, since vLLM's caches are keyed by those.
    """

    path: str
    version: int
    has_fused_experts: bool = False
    """Whether it adapts a mixture's experts as stacked matrices. vLLM must be told: it does not look."""

    @classmethod
    def read(cls, folder: Path, version: int) -> "VllmAdapter":
        """The adapter that is saved in a folder."""
        layout = read_layout(folder)
        has_fused_experts = layout is not None and "target_parameters" in layout.adapter_layers
        return cls(str(folder), version, has_fused_experts)

    @property
    def name(self) -> str:
        return Path(self.path).name


class VllmSampler:
    """The `Sampler` for a vLLM server, which is given each version of the policy as a LoRA adapter."""

    def __init__(self, url: str, *, api_key: str | None, timeout: float) -> None:
        self._url = api_url(url)
        self._server = JsonClient(self._url, token=api_key, timeout=timeout, max_concurrency=_MAX_CONCURRENT_REQUESTS)
        self._load_lock = anyio.Lock()
        self.adapter = VllmAdapter("", 0)

    async def context_length(self) -> int | None:
        """The server's `--max-model-len`, or None if it lists no length, as behind some proxies."""
        try:
            listing = await self._server.get("models")
        except RequestRejected as rejection:
            if rejection.status in (404, 405):
                return None
            raise RollyardError(f"sampling.url: {rejection}") from None
        except Unavailable as error:
            raise RollyardError(f"sampling.url: {error}") from None
        try:
            lengths = [model.get("max_model_len") for model in listing["data"]]  # an adapter's entry has none
        except (AttributeError, LookupError, TypeError):
            raise RollyardError(f"sampling.url: the answer is not a list of models: {listing!r:.200}") from None
        return min((length for length in lengths if type(length) is int), default=None)

    async def sample(self, request: SampleRequest) -> Sample:
        """Sample from the current adapter, until one of the request's stop tokens or its `max_tokens`.

        The server may end a reply sooner, at a cap or a stop token of its own. Such a reply is continued, or the policy
        would be scored for a cut that it did not cause. With a `top_p` below 1, vLLM's log-probabilities are those
        within the tokens that are left.
        """
        tokens: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        top_logprobs: list[Mapping[int, float]] = []
        while True:
            rest = replace(
                request,
                prompt=[*request.prompt, *tokens],
                max_tokens=request.max_tokens - len(tokens),
                seed=request.seed ^ len(tokens),
            )
            part = await self._sample_current_adapter(rest)
            tokens += part.tokens
            logprobs += part.logprobs
            versions += part.versions
            top_logprobs += part.top_logprobs
            if tokens[-1] in request.stop or len(tokens) >= request.max_tokens:
                return Sample(tokens, logprobs, versions, top_logprobs or ())

    async def publish(
        self, adapter: VllmAdapter, announce: Callable[[VllmAdapter], Awaitable[None]] | None = None
    ) -> None:
        """Switch the server to a new adapter. `announce` tells its other clients, before the old one is unloaded."""
        await self._load(adapter)
        old = self.adapter
        self.adapter = adapter
        if announce:
            await announce(adapter)
        await self._unload(old)

    async def aclose(self, *, unload: bool = True) -> None:
        with anyio.move_on_after(_UNLOAD_TIMEOUT_SECONDS, shield=True):
            if unload:
                await self._unload(self.adapter)
        await self._server.aclose()

    async def _sample_current_adapter(self, request: SampleRequest) -> Sample:
        """One completion, with the adapter loaded again if the server has lost it.

        A server failure that outlasts the retries stops the run: dropping the failed episodes would bias the batch
        against long replies.
        """
        try:
            try:
                return await self._sample(request, self.adapter)
            except RequestRejected as rejection:
                if rejection.status != 404:
                    raise
            await self._load(self.adapter)  # the adapter has just been replaced, or the server has restarted
            return await self._sample(request, self.adapter)
        except Unavailable as error:
            raise RollyardError(f"sampling.url: {error}") from None

    async def _sample(self, request: SampleRequest, adapter: VllmAdapter) -> Sample:
        body = {
            "model": adapter.name,
            "prompt": list(request.prompt),
            "max_tokens": request.max_tokens,
            "stop_token_ids": sorted(request.stop),
            "temperature": request.temperature,
            "seed": request.seed,
            "logprobs": request.top_logprobs,
            "return_token_ids": True,
            "add_special_tokens": False,
            # If omitted, these would come from the model's generation_config.json, or the server's own settings.
            "top_p": max(request.top_p, _MIN_TOP_P),
            "top_k": request.top_k,
            "min_p": 0,
            "repetition_penalty": 1,
            "watermarking": False,
            "presence_penalty": 0,
            "frequency_penalty": 0,
        }
        if request.top_logprobs:
            body["return_tokens_as_token_ids"] = True
        read = partial(self._parse_response, request=request, adapter=adapter)
        sample: Sample = await self._server.post("completions", body, read=read)
        return sample

    def _parse_response(self, response: Any, request: SampleRequest, adapter: VllmAdapter) -> Sample:
        """The sample in a completion response. Raises `Unavailable` if it cannot be trained on."""
        choice, finish = finished_choice(response)
        if finish not in ("stop", "length"):
            raise ErrorInBody(f"the server did not finish its reply (finish_reason is {choice.get('finish_reason')!r})")
        try:
            model = response["model"]
            tokens = choice.get("token_ids")
            logprobs = (choice.get("logprobs") or {}).get("token_logprobs") or []
        except (AttributeError, LookupError, TypeError):
            raise Unavailable(f"the answer is not a completion: {response!r:.200}") from None
        if model != adapter.name:
            raise Unavailable(f'the server answered from "{model}", the base model, in place of the adapter')
        if not tokens:
            raise Unavailable("the server gave no token ids: it must be a vLLM that has return_token_ids")
        if len(logprobs) != len(tokens) or not all(is_finite_number(logprob) for logprob in logprobs):
            raise Unavailable("the server omits log-probabilities, without which the loss cannot be computed")
        if choice.get("prompt_token_ids") != list(request.prompt):
            raise Unavailable("the server changed the prompt's tokens")
        top_logprobs = _top_logprobs(choice, request.top_logprobs) if request.top_logprobs else ()
        return Sample(tokens, logprobs, [adapter.version] * len(tokens), top_logprobs)

    async def _load(self, adapter: VllmAdapter) -> None:
        body = {"lora_name": adapter.name, "lora_path": adapter.path, "is_3d_lora_weight": adapter.has_fused_experts}
        try:
            async with self._load_lock:
                await self._server.post("load_lora_adapter", body, is_json=False)
        except Unavailable as error:
            if "already been loaded" in str(error):
                return
            remedy = f"{_REQUIRED_FLAGS}, where it can read {Path(adapter.path).parent}"
            if adapter.has_fused_experts:
                remedy += f". An adapter of a mixture's experts also needs {_FUSED_EXPERTS_FLAG}"
            raise RollyardError(f"sampling.url: the adapter was not loaded ({error}); {remedy}") from None

    async def _unload(self, adapter: VllmAdapter) -> None:
        if adapter.path:
            with suppress(Unavailable):  # a server that has restarted has forgotten it already
                await self._server.post("unload_lora_adapter", {"lora_name": adapter.name}, is_json=False)


def _top_logprobs(choice: dict[str, Any], count: int) -> list[dict[int, float]]:
    """The `count` likeliest tokens at each position of a choice. vLLM adds the sampled token, however unlikely."""
    top_logprobs = []
    try:
        for _, by_name in zip(choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True):
            names = sorted(by_name, key=by_name.get, reverse=True)[:count]
            top_logprobs.append({int(name.removeprefix("token_id:")): float(by_name[name]) for name in names})
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Unavailable("the server gave no top_logprobs by token id") from None
    return top_logprobs


def api_url(url: str) -> str:
    """The URL of a vLLM server's API, whether or not the user wrote its /v1."""
    return url.rstrip("/").removesuffix("/v1") + "/v1"


def is_finite_number(value: object) -> bool:
    return (type(value) is int or type(value) is float) and math.isfinite(value)
