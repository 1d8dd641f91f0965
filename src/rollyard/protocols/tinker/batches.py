"""The protobuf messages of `forward` and `forward_backward`, to the learner's examples and back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tinker.proto import tinker_public_pb2 as proto

from rollyard.engine.learning.interface import TokenSequence, TrainingExample
from rollyard.errors import InputError
from rollyard.protocols.tinker.limits import MAX_TARGETS_PER_REQUEST, ONLY_TEXT, TokenLimits
from rollyard.protocols.tinker.losses import OUTSIDE_RATIO, Loss, read_loss

_DTYPES = {proto.DTYPE_FLOAT32: np.float32, proto.DTYPE_INT64: np.int64, proto.DTYPE_INT32: np.int32}


@dataclass(frozen=True)
class _Datum:
    """A datum as a sequence. Its targets are in another order: first those that are not trained."""

    sequence: TokenSequence
    order: NDArray[np.intp]
    """For each target of the sequence, its index among the datum's own, read row by row."""
    targets_per_position: int | None
    """None if `target_tokens` has one dimension."""


@dataclass(frozen=True)
class Chunk:
    """One request to `forward` or `forward_backward`. The SDK cuts a large call into several."""

    data: Sequence[_Datum]
    loss: Loss
    is_forward_only: bool

    @property
    def examples(self) -> list[TrainingExample]:
        return [[datum.sequence] for datum in self.data]

    def can_join(self, other: "Chunk") -> bool:
        """Whether the two can be one batch of the learner."""
        return self.loss == other.loss and self.is_forward_only == other.is_forward_only


def read_chunk(request: proto.ForwardBackwardRequest, limits: TokenLimits, stable_reinforce: str | None) -> Chunk:
    """Check a request, and make its examples. Raises `InputError` for anything that could not be computed as asked."""
    if request.head_losses:
        raise InputError("losses on further heads are not supported")
    if not request.data:
        raise InputError("the request has no data")
    options: dict[str, float | str] = dict(request.loss_fn_config)
    for key, value in request.loss_fn_config_v2.items():
        options[key] = value.text if value.HasField("text") else value.number
    loss = read_loss(request.loss_fn, options, stable_reinforce)

    # The sizes are checked first, since a sparse tensor can be far larger than its message.
    sizes = (max(map(_size_of, datum.loss_fn_inputs.values()), default=0) for datum in request.data)
    if sum(sizes) > MAX_TARGETS_PER_REQUEST:
        raise InputError(f"a request can have up to {MAX_TARGETS_PER_REQUEST:,} target tokens: send fewer at a time")
    data = []
    for index, datum in enumerate(request.data):
        try:
            data.append(_read_datum(datum, loss, limits))
        except InputError as error:
            raise InputError(f"datum {index}: {error}") from None
    return Chunk(data, loss, request.forward_only)


def write_output(chunk: Chunk, logprobs: Sequence[list[float]], loss: float) -> proto.ForwardBackwardOutput:
    """The answer to a chunk, from its examples' log-probabilities."""
    output = proto.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": loss})
    for datum, values in zip(chunk.data, logprobs, strict=True):
        in_own_order = np.empty(len(values), np.float32)
        in_own_order[datum.order] = values
        tensor = proto.BatchedTensor(
            data=in_own_order.tobytes(),
            offsets=np.array([0, in_own_order.nbytes], np.int64).tobytes(),
            dtype=proto.DTYPE_FLOAT32,
            trailing_shape=[datum.targets_per_position] if datum.targets_per_position else [],
        )
        output.loss_fn_outputs.add(num_datums=1, fields={"logprobs": tensor})
    return output


def _read_datum(datum: proto.Datum, loss: Loss, limits: TokenLimits) -> _Datum:
    if not all(chunk.HasField("encoded_text") for chunk in datum.model_input):
        raise InputError(ONLY_TEXT)
    token_bytes = b"".join(chunk.encoded_text.tokens for chunk in datum.model_input)
    tokens = _read_tensor(proto.Tensor(dense=token_bytes, dtype=proto.DTYPE_INT32), "model_input").tolist()
    limits.check_input(tokens, "model_input")
    inputs = _read_inputs(datum.loss_fn_inputs, loss, len(tokens))
    targets = inputs["target_tokens"]
    limits.check_ids(targets.ravel().tolist(), "target_tokens")

    weights = inputs[loss.input_names[0]].ravel()
    sampled_logprobs = inputs.get("logprobs", np.empty(0)).ravel()
    is_trained = (weights != 0) | (loss.name == "dro")  # whose penalty is on every token
    if loss.name == "gspo":
        is_in_ratio = inputs["sequence_ratio_mask"].ravel() != 0
        sampled_logprobs = np.where(is_in_ratio, sampled_logprobs, OUTSIDE_RATIO)
        is_trained |= is_in_ratio
    if not is_trained.any():
        is_trained[-1] = True  # the learner needs one, and with a weight of 0 it changes nothing

    order = np.argsort(is_trained, kind="stable")
    sequence = TokenSequence(
        context=tokens,
        targets=targets.ravel()[order].tolist(),
        token_weights=weights[is_trained].tolist(),
        sampled_logprobs=sampled_logprobs[is_trained].tolist() if len(sampled_logprobs) else (),
        positions=(order // (targets.size // len(tokens))).tolist(),
        num_untrained=int((~is_trained).sum()),
    )
    return _Datum(sequence, order, targets.shape[1] if targets.ndim == 2 else None)


def _read_inputs(tensors: Mapping[str, proto.Tensor], loss: Loss, length: int) -> dict[str, NDArray[Any]]:
    """A datum's `loss_fn_inputs`, for a `model_input` of this length."""
    names = ["target_tokens", *loss.input_names]
    if set(tensors) != set(names):
        raise InputError(f"the loss {loss.name} takes the loss_fn_inputs {names}, not {sorted(tensors)!r:.200}")
    inputs = {name: _read_tensor(tensors[name], name) for name in names}
    shape = inputs["target_tokens"].shape
    max_dimensions = 2 if loss.name == "cross_entropy" else 1
    if shape[0] != length or len(shape) > max_dimensions or 0 in shape:
        raise InputError(f"target_tokens has the shape {list(shape)}, but model_input has {length} tokens")
    if inputs["target_tokens"].dtype == np.float32:
        raise InputError("target_tokens must be whole numbers")
    for name, values in inputs.items():
        if values.shape != shape:
            raise InputError(f"{name} has the shape {list(values.shape)}, but target_tokens has {list(shape)}")
        if not np.isfinite(values).all():
            raise InputError(f"{name} has a value that is not finite")
    return inputs


def _size_of(tensor: proto.Tensor) -> int:
    return abs(math.prod(tensor.shape)) if tensor.shape else len(tensor.dense) // 4


def _read_tensor(tensor: proto.Tensor, name: str) -> NDArray[Any]:
    if tensor.dtype not in _DTYPES:
        raise InputError(f"{name} must be of float32 or int64")
    dtype = _DTYPES[tensor.dtype]
    try:
        if not tensor.HasField("sparse_csr"):
            return np.frombuffer(tensor.dense, dtype).reshape(list(tensor.shape) or -1)
        dense = np.zeros(tensor.shape, dtype)
        row_sizes: NDArray[Any] = np.diff(np.frombuffer(tensor.sparse_csr.crow_indices, np.int64))
        values = np.frombuffer(tensor.sparse_csr.values, dtype)
        if row_sizes.sum() != len(values):
            raise ValueError
        rows = np.arange(len(dense)).repeat(row_sizes)
        dense[rows, np.frombuffer(tensor.sparse_csr.col_indices, np.int64)] = values
    except (ValueError, IndexError, TypeError):
        raise InputError(f"the data of {name} does not fit its shape, {list(tensor.shape)}") from None
    return dense
