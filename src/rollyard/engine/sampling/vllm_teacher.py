"""Scoring given tokens with a model on a vLLM server, by the log-probabilities that it reports for a prompt."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from rollyard.base.concurrency import gather
from rollyard.base.http_client import JsonClient
from rollyard.engine.learning.interface import TrainingExample
from rollyard.engine.sampling.vllm import api_url, is_finite_number
from rollyard.errors import RollyardError, Unavailable

T = TypeVar("T")

_MAX_CONCURRENT_REQUESTS = 64


class VllmTeacher:
    """A client that scores token ids. Any failure stops the run, as a step cannot do without its teacher."""

    def __init__(self, url: str, model: str | None, *, api_key: str | None, timeout: float) -> None:
        self._server = JsonClient(
            api_url(url), token=api_key, timeout=timeout, max_concurrency=_MAX_CONCURRENT_REQUESTS
        )
        self._model = model

    async def encode(self, text: str) -> list[int]:
        """The ids that the server's tokenizer gives a text."""
        return await self._complete(text, {"return_token_ids": True}, lambda choice: list(choice["prompt_token_ids"]))

    async def logprobs(self, batch: Sequence[TrainingExample]) -> list[list[float]]:
        """For each example, the log-probabilities of its targets. A sequence that another continues is not sent."""
        sequences = {(*sequence.context, *sequence.targets) for example in batch for sequence in example}
        sent_as: dict[tuple[int, ...], tuple[int, ...]] = {}
        longest: tuple[int, ...] = ()
        for tokens in sorted(sequences, reverse=True):  # so a sequence comes straight after those that continue it
            if longest[: len(tokens)] != tokens:
                longest = tokens
            sent_as[tokens] = longest
        prompts = list(dict.fromkeys(sent_as.values()))
        scores = dict(zip(prompts, await gather(partial(self._score, prompt) for prompt in prompts), strict=True))

        result = []
        for example in batch:
            logprobs = []
            for sequence in example:
                tokens = (*sequence.context, *sequence.targets)
                logprobs += scores[sent_as[tokens]][len(sequence.context) - 1 : len(tokens) - 1]
            result.append(logprobs)
        return result

    async def aclose(self) -> None:
        await self._server.aclose()

    async def _score(self, tokens: Sequence[int]) -> list[float]:
        """The log-probability of each token but the first."""

        def read(choice: Any) -> list[float]:
            positions = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
            logprobs = [by_id[str(token)]["logprob"] for token, by_id in positions]
            if not all(map(is_finite_number, logprobs)):
                raise RollyardError("teacher.url: the server gave a log-probability that is not a finite number")
            return logprobs

        return await self._complete(list(tokens), {"prompt_logprobs": 0}, read)

    async def _complete(self, prompt: str | list[int], fields: dict[str, Any], read: Callable[[Any], T]) -> T:
        """Ask for one token, which is the least that vLLM gives, and `read` the choice."""
        body = {"prompt": prompt, "max_tokens": 1, "add_special_tokens": False, **fields}
        try:
            self._model = self._model or (await self._server.get("models"))["data"][0]["id"]
            response = await self._server.post("completions", body | {"model": self._model})
            return read(response["choices"][0])
        except Unavailable as error:
            raise RollyardError(f"teacher.url: {error}") from None
        except (LookupError, TypeError, ValueError):
            raise RollyardError(f"teacher.url: the server does not answer {', '.join(fields)} as vLLM does") from None
