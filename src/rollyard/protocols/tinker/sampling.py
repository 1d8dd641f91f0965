"""A request to `sample`, as requests to the sampler and, for the prompt's log-probabilities, to a learner."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import numpy as np
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from rollyard.base.concurrency import gather
from rollyard.chat.stop_strings import length_through_stop_string
from rollyard.engine.learning.interface import TokenSequence
from rollyard.engine.learning.learner import LocalLearner
from rollyard.errors import InputError
from rollyard.protocols.tinker.limits import MAX_SAMPLES_PER_REQUEST, MAX_STOPS, MAX_TOP_LOGPROBS, ONLY_TEXT
from rollyard.protocols.tinker.samplers import LoadedSampler
from rollyard.protocols.tinker.served_model import ServedModel
from rollyard.records import GREEDY_TEMPERATURE, Sampler, SampleRequest

_TOKENS_PER_STOP_CHECK = 16
"""With stop strings, a reply is sampled in pieces of this many tokens."""
_UNSUPPORTED_FIELDS = ("topk_prompt_logprobs", "target_prompt_logprobs", "prompt_alt_tokens_k")


@dataclass(frozen=True)
class SamplingJob:
    """A request that has been checked."""

    request: SampleRequest
    """The request that all the samples share. Only its seed differs."""
    seeds: Sequence[int]
    stop_strings: Sequence[str]
    decode: Callable[[Sequence[int]], str]
    scored_tokens: int | None
    """How many of the prompt's last tokens get a log-probability. None if the client asks for none."""

    async def run(self, loaded: LoadedSampler) -> proto.SampleResponse:
        sequences = await gather(partial(self._sample, loaded.sampler, seed) for seed in self.seeds)
        response = proto.SampleResponse(sequences=sequences)
        if self.scored_tokens is not None:
            # Not cancelled with its request, since that would interrupt the thread that every client shares.
            response.prompt_logprobs = _float_bytes(await asyncio.shield(self._score_prompt(loaded)))
        return response

    async def _score_prompt(self, loaded: LoadedSampler) -> list[float]:
        prompt = self.request.prompt
        start = len(prompt) - (self.scored_tokens or 0)
        logprobs: list[float] = []
        if self.scored_tokens:
            [logprobs] = await LocalLearner(loaded.model).logprobs([[TokenSequence(prompt[:start], prompt[start:])]])
        return [math.nan] * start + logprobs

    async def _sample(self, sampler: Sampler, seed: int) -> proto.SampledSequence:
        request = self.request
        rng = Random(seed)
        tokens: list[int] = []
        logprobs: list[float] = []
        top: list[Mapping[int, float]] = []
        end = None
        while end is None and len(tokens) < request.max_tokens:
            room = request.max_tokens - len(tokens)
            piece = await sampler.sample(
                replace(
                    request,
                    prompt=[*request.prompt, *tokens],
                    max_tokens=min(room, _TOKENS_PER_STOP_CHECK) if self.stop_strings else room,
                    seed=rng.getrandbits(63),
                )
            )
            tokens += piece.tokens
            logprobs += piece.logprobs
            top += piece.top_logprobs
            end = self._length_through_stop(tokens)

        sequence = proto.SampledSequence(
            stop_reason=proto.STOP_REASON_LENGTH if end is None else proto.STOP_REASON_STOP,
            tokens=np.array(tokens[:end], np.int32).tobytes(),
            logprobs=_float_bytes(logprobs[:end]),
        )
        if top := top[:end]:
            sequence.topk_sampled_logprobs.CopyFrom(
                proto.TopkLogprobs(
                    token_ids=np.array([list(row) for row in top], np.int32).tobytes(),
                    logprobs=_float_bytes([logprob for row in top for logprob in row.values()]),
                    k=len(top[0]),
                    length=len(top),
                )
            )
        return sequence

    def _length_through_stop(self, tokens: Sequence[int]) -> int | None:
        """How many tokens there are up to and including the one that stops the reply. None if none does."""
        if length := length_through_stop_string(tokens, self.stop_strings, self.decode):
            return length
        return len(tokens) if tokens[-1] in self.request.stop else None


def read_sampling_job(request: types.SampleRequest, base: ServedModel) -> SamplingJob:
    """Check a request. Raises `InputError` for anything that could not be done as asked."""
    for name in _UNSUPPORTED_FIELDS:
        if getattr(request, name):
            raise InputError(f"{name} is not supported")
    if not all(isinstance(chunk, types.EncodedTextChunk) for chunk in request.prompt.chunks):
        raise InputError(ONLY_TEXT)
    prompt = request.prompt.to_ints()
    limits = base.limits
    limits.check_input(prompt, "the prompt")

    params = request.sampling_params
    room = limits.context_length - len(prompt)
    max_tokens = room if params.max_tokens is None else params.max_tokens
    if not 0 < max_tokens <= room:
        raise InputError(
            f"max_tokens is {max_tokens}, and the prompt's {len(prompt)} tokens leave room for {room} "
            f"in the model's context window of {limits.context_length}"
        )
    _check_range("num_samples", request.num_samples, 1, MAX_SAMPLES_PER_REQUEST)
    _check_range("topk_sample_logprobs", request.topk_sample_logprobs, 0, MAX_TOP_LOGPROBS)
    _check_range("temperature", params.temperature, 0, 100)
    _check_range("top_p", params.top_p, 0, 1)
    _check_range("top_k", params.top_k, -1, 2**31)
    scored_tokens = len(prompt) - 1 if request.prompt_logprobs else None
    if request.prompt_logprobs_last_n is not None:
        _check_range("prompt_logprobs_last_n", request.prompt_logprobs_last_n, 1, len(prompt) - 1)
        scored_tokens = request.prompt_logprobs_last_n

    stop_tokens, stop_strings = _read_stops(params.stop, base)
    shared_request = SampleRequest(
        prompt,
        max_tokens,
        stop_tokens,
        temperature=params.temperature if params.temperature > GREEDY_TEMPERATURE else 0,
        top_p=params.top_p,
        top_k=max(params.top_k, 0),
        top_logprobs=request.topk_sample_logprobs,
    )
    rng = Random(params.seed)
    seeds = [rng.getrandbits(63) for _ in range(request.num_samples)]
    return SamplingJob(shared_request, seeds, stop_strings, base.tokenizer_info.tokenizer.decode, scored_tokens)


def _read_stops(
    stop: str | Sequence[str] | Sequence[int] | None, base: ServedModel
) -> tuple[frozenset[int], list[str]]:
    """The tokens and the strings that end a reply. The model's end tokens do too, unless `stop` is an empty list."""
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if len(stops) > MAX_STOPS or "" in stops:
        raise InputError(f"stop can have up to {MAX_STOPS} entries, and no empty string")
    tokens = [each for each in stops if isinstance(each, int)]
    base.limits.check_ids(tokens, "stop")
    if stops or stop is None:
        tokens += base.tokenizer_info.stop
    return frozenset(tokens), [each for each in stops if isinstance(each, str)]


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InputError(f"{name} must be from {low} to {high}, not {value}")


def _float_bytes(values: Sequence[float]) -> bytes:
    return np.array(values, np.float32).tobytes()
