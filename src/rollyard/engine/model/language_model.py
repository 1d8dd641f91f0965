"""The wrapper around a transformers language model that the sampler and the learner share."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollyard.base.concurrency import WorkerThread
from rollyard.engine.cpu.fused_layer import FusedLayer, can_fuse
from rollyard.engine.cpu.linear import JoinedWeightsCache, Projection, can_accelerate
from rollyard.engine.cpu.threads import ThreadLimiter
from rollyard.engine.model.attention import IMPLEMENTATION, AttentionMetadata, KVCache, PassAttention
from rollyard.engine.model.autocast_cache import cast_stored_keys, casting_new_keys
from rollyard.engine.model.cache_check import check_cache
from rollyard.engine.model.lora import LoraShape, add_adapter, load_adapter
from rollyard.engine.model.parts import backbone_and_head, text_model_of
from rollyard.engine.model.stock_cache import CacheSupport
from rollyard.engine.tree import TokenTree
from rollyard.errors import InputError, one_line

log = logging.getLogger(__name__)

_SELF_TEST_SEQUENCES = [[5, 6, 7, 8, 9, 10], [5, 6, 11, 12, 13, 14], [15, 16, 17, 18, 19, 20]]
"""The tokens on which each optimisation is compared with the stock model, before it is used."""
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}

# The relative errors that the self-tests accept.
_FUSION_TOLERANCE = 1e-4
_FLOAT32_TOLERANCE = 1e-3
_BFLOAT16_TOLERANCE = 0.1


class LanguageModel:
    """A language model in two parts: a backbone from tokens to hidden states, and an LM head from those to logits.

    Keeping them separate lets callers compute logits only where they need them, and later than the states.
    """

    def __init__(
        self,
        hf_model: Any,
        *,
        lora: LoraShape | None = None,
        autocast: torch.dtype | None = None,
        worker: WorkerThread | None = None,
        accelerate: bool = True,
        base: "LanguageModel | None" = None,
    ) -> None:
        """Wrap a transformers model, and switch it to tree attention if it supports that.

        Args:
            autocast: The dtype of matrix products. The weights keep their own.
            accelerate: Whether to use the faster CPU layers. They hold on to the weights, which then cannot be sharded.
            base: Another model, whose frozen parameters and `worker` this one shares.
        """
        self.hf_model = hf_model.eval()  # even in training: dropout would make the learner disagree with the sampler
        self.device: torch.device = hf_model.device
        self.worker = worker or WorkerThread()
        """The thread for all of this model's computation."""
        self.version = 0
        """The policy version, which samplers record for the tokens that they sample from these weights."""
        self._autocast = autocast
        # The base model's limiter may have lowered torch's number of threads, which a new one would keep as its limit.
        max_threads = torch.get_num_threads() if self.device.type == "cpu" else 1
        self._threads: ThreadLimiter = base._threads if base else ThreadLimiter(max_threads)
        self._cache_droppers: list[Callable[[], None]] = []
        self.backbone, self._head = backbone_and_head(hf_model, is_float32=self.is_float32)
        self._text_model = text_model_of(hf_model)
        self._stock_attention = self._text_model.config._attn_implementation
        self.bytes_per_node = 0
        """The size of the KV cache per token."""
        with torch.no_grad():
            self._check_head_is_separable()
            self._check_is_autoregressive()
            self.why_padded = self._try_tree_attention()
            """Why the model needs padded batches, or None if it supports tree attention."""
        self.adapter: Any = add_adapter(hf_model, lora) if lora else None
        if lora:  # which may have replaced the output layer
            self.backbone, self._head = backbone_and_head(hf_model, is_float32=self.is_float32)
        self._joined_weights: JoinedWeightsCache = base._joined_weights if base else {}
        self._projections: list[Projection] = []
        self.is_fused = False
        """Whether the decoder layers have been replaced by `FusedLayer`s."""
        if accelerate:
            self._accelerate()
        self.plain_head: Projection | None = self._find_plain_head()
        """The output layer, if it is frozen and the logits are just its matrix product."""

    @property
    def needs_padding(self) -> bool:
        """Whether the model runs on padded batches with its own attention, and not on the token tree."""
        return self.why_padded is not None

    def tree_states(self, tokens: Sequence[int] | Tensor, metadata: PassAttention) -> Tensor:
        """The hidden states (tokens, width) of a tree's new nodes."""
        ids = torch.as_tensor(tokens, device=self.device)[None]
        with self._threads.measuring(), self._autocasting():
            states: Tensor = self.backbone(
                input_ids=ids,
                # Without this mask, transformers would take each jump in position for the start of a new sequence.
                attention_mask=torch.ones_like(ids),
                position_ids=metadata.positions[None],
                use_cache=False,
                attention_metadata=metadata,
            )[0]
        return states[0]

    def padded_states(self, ids: Tensor, *, use_cache: bool = False, **inputs: Any) -> tuple[Tensor, Any]:
        """The hidden states (rows, tokens, width) by the model's stock attention, and the model's own kind of cache."""
        cache_to_cast = inputs.get("cache") if self._autocast else None
        with self._threads.measuring(), self._autocasting(), casting_new_keys(cache_to_cast):
            output = self.backbone(input_ids=ids, use_cache=use_cache, **inputs)
        if self._autocast:
            cast_stored_keys(output.get("cache"))
        return output[0], output.get("cache")

    @cached_property
    def cache_support(self) -> CacheSupport:
        """What the cache of `padded_states` can do. The first use runs a self-test."""
        return check_cache(self.padded_states, self.device, self._tolerance)

    def logits(self, states: Tensor) -> Tensor:
        """The float32 logits (rows, vocabulary) of hidden states (rows, width)."""
        with self._autocasting():
            logits: Tensor = self._head(inputs_embeds=states[None]).logits
        return logits[0].float()

    def on_drop_caches(self, callback: Callable[[], None]) -> None:
        """Register a function that drops a cache of something computed from the weights."""
        self._cache_droppers.append(callback)

    def drop_caches(self) -> None:
        """Drop everything that has been computed from the current weights, such as a sampler's KV cache."""
        for callback in self._cache_droppers:
            callback()

    @property
    def trained_parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.hf_model.parameters() if parameter.requires_grad]

    @contextmanager
    def using_weights(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Temporarily give the trained parameters other values. The sampler's KV cache stays valid."""

        def assign(values: Sequence[Tensor]) -> None:
            for parameter, value in zip(self.trained_parameters, values, strict=True):
                parameter.data = value
            for projection in self._projections:
                projection.drop_caches()

        original = [parameter.data for parameter in self.trained_parameters]
        try:
            assign(weights)
            yield
        finally:
            assign(original)

    @property
    def checkpointable_layers(self) -> list[Any]:
        """The layers that support gradient checkpointing. They are also the units of sharding."""
        return [module for module in self.hf_model.modules() if isinstance(module, GradientCheckpointingLayer)]

    @contextmanager
    def gradient_checkpointing(self) -> Iterator[None]:
        """Save only each layer's input, and recompute the rest in the backward pass.

        Transformers' own switch for this works only in training mode, with dropout on.
        """
        layers = self.checkpointable_layers
        forwards = [layer.forward for layer in layers]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer, forward in zip(layers, forwards, strict=True):
                if isinstance(forward, FusedLayer):
                    layer.forward = forward
                else:
                    del layer.forward

    @contextmanager
    def stock_attention(self) -> Iterator[None]:
        """Temporarily switch from tree attention to the model's own."""
        self._text_model.set_attn_implementation(self._stock_attention)
        try:
            yield
        finally:
            self._text_model.set_attn_implementation(IMPLEMENTATION)

    @property
    def is_float32(self) -> bool:
        """Whether matrix products are computed in float32."""
        return (self._autocast or self.hf_model.dtype) == torch.float32

    def frozen_copy(self) -> "LanguageModel":
        """A copy with weights of its own that are not trained, to be the reference model of a KL penalty."""
        frozen = copy.copy(self)
        frozen.hf_model = copy.deepcopy(self.hf_model).requires_grad_(False)
        frozen.plain_head = None
        frozen.backbone, frozen._head = backbone_and_head(frozen.hf_model, is_float32=self.is_float32)
        frozen._text_model = text_model_of(frozen.hf_model)
        return frozen

    def save(self, folder: Path, full_weights: dict[str, Tensor] | None = None) -> None:
        """Write the adapter, or the whole model if it has none. A sharded model needs its gathered `full_weights`."""
        if self.adapter:
            # By default, peft would query the hub to decide whether to save the embeddings.
            self.adapter.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # a blank model card
        else:
            self.hf_model.save_pretrained(folder, state_dict=full_weights)

    def restore(self, folder: Path, shard_like: Callable[[Tensor, Tensor], Tensor] = lambda _, saved: saved) -> None:
        """Load what `save` wrote. `shard_like(current, saved)` gives this rank's part of a saved weight."""
        if self.adapter:
            load_adapter(self.adapter, folder)
        else:
            saved_model = type(self.hf_model).from_pretrained(folder, dtype=self.hf_model.dtype, use_kernels=False)
            saved = saved_model.state_dict()
            self.hf_model.load_state_dict(
                {name: shard_like(current, saved[name]) for name, current in self.hf_model.state_dict().items()}
            )
        self.drop_caches()

    def _autocasting(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, dtype=self._autocast, enabled=self._autocast is not None)

    @torch.no_grad()
    def _accelerate(self) -> None:
        """Replace decoder layers, and then the remaining linear layers, with the faster CPU code where possible."""
        fused = {} if self.needs_padding else self._fuse_layers()
        self.is_fused = bool(fused)
        projections = [projection for fused_layer in fused.values() for projection in fused_layer.projections]
        replaced = {module for layer in fused for module in layer.modules()}
        for module in self.hf_model.modules():
            if module not in replaced and can_accelerate(module):
                replaced.update(module.modules())
                projections.append(Projection([module], self._joined_weights))
                module.forward = projections[-1]
        for projection in projections:
            projection.drop_caches()
            self.on_drop_caches(projection.drop_caches)
        self._projections = projections

    def _fuse_layers(self) -> dict[Any, FusedLayer]:
        """Fuse the decoder layers, unless that changes the model's output. Returns each one's replacement."""
        layers = filter(can_fuse, self._text_model.modules())
        fused = {layer: FusedLayer(layer, self._joined_weights) for layer in layers}
        if not fused:
            return {}
        expected, _ = self._self_test_tree_states()
        for layer, fused_layer in fused.items():
            layer.forward = fused_layer
        found, _ = self._self_test_tree_states()
        if (found - expected).norm() <= _FUSION_TOLERANCE * expected.norm():
            return fused
        log.warning("This release of transformers has changed this model's layers, so they run unfused")
        for layer in fused:
            del layer.forward
        return {}

    @torch.no_grad()
    def _find_plain_head(self) -> Projection | None:
        layer = self.hf_model.get_output_embeddings()
        if type(layer) is not torch.nn.Linear:
            return None
        head = layer.forward
        if not isinstance(head, Projection) or head.bias is not None:
            return None
        states = 100 * head.weight[:4]  # large enough to reach any cap on the logits
        return head if torch.equal(self.logits(states), head(states)) else None

    def _self_test_tree_states(self) -> tuple[Tensor, KVCache]:
        """The hidden state of each self-test token by tree attention, and the KV cache that this fills."""
        tree = TokenTree()
        cache = KVCache(sum(len(sequence) for sequence in _SELF_TEST_SEQUENCES))
        chains = [tree.insert([], sequence) for sequence in _SELF_TEST_SEQUENCES]
        new_tokens = []
        for sequence, chain in zip(_SELF_TEST_SEQUENCES, chains, strict=True):
            new_tokens += sequence[chain.start :]
        states = self.tree_states(new_tokens, AttentionMetadata(chains, self.device, cache))
        return states[[node for chain in chains for node in chain.path]], cache

    def _check_head_is_separable(self) -> None:
        """Raise unless calling the backbone and then the LM head gives the whole model's logits."""
        try:
            states, _ = self.padded_states(torch.tensor(_SELF_TEST_SEQUENCES, device=self.device))
            problem = None if self._matches_stock_model(self.logits(states.flatten(0, 1))) else "the logits differ"
        except Exception as error:  # model code that was not written for this can fail in any way
            problem = one_line(error)
        if problem:
            raise InputError(
                f"{type(self.hf_model).__name__} is not supported: "
                f"its LM head cannot be called separately from the backbone ({problem})"
            )

    def _check_is_autoregressive(self) -> None:
        """Raise if a token's hidden state depends on the tokens after it, as in BERT."""
        states, _ = self.padded_states(torch.tensor(_SELF_TEST_SEQUENCES[:2], device=self.device))
        first, second = states[:, 0].float()  # the two sequences start alike
        if (first - second).norm() > self._tolerance * first.norm():
            raise InputError(
                f"{type(self.hf_model).__name__} is not supported: its tokens attend to later ones. Choose a chat model"
            )

    def _try_tree_attention(self) -> str | None:
        """Switch to tree attention if it gives the stock model's logits on a small tree. Otherwise return why not."""
        layer_types = getattr(self.hf_model.config.get_text_config(), "layer_types", None) or ()
        other_types = set(layer_types) - _ATTENTION_LAYER_TYPES
        if other_types:
            return f"it has {' and '.join(sorted(other_types))} layers"
        if any(isinstance(module, torch.nn.Conv1d) for module in self._text_model.modules()):
            return "it has recurrent layers"
        try:
            self._text_model.set_attn_implementation(IMPLEMENTATION)
            states, cache = self._self_test_tree_states()
        except Exception as error:
            return f"its code does not take a custom attention ({one_line(error)})"
        finally:
            self._text_model.set_attn_implementation(self._stock_attention)
        if not (cache.tables and self._matches_stock_model(self.logits(states))):
            return "its layers do not all go through transformers' attention interface"
        self._text_model.set_attn_implementation(IMPLEMENTATION)
        self.bytes_per_node = states[0].nbytes + sum(table[0].nbytes for table in cache.tables.values())
        return None

    def _matches_stock_model(self, logits: Tensor) -> bool:
        """Whether these are the stock model's logits for the self-test tokens."""
        ids = torch.tensor(_SELF_TEST_SEQUENCES, device=self.device)
        with self._autocasting():
            expected = self.hf_model(input_ids=ids, use_cache=False).logits.flatten(0, 1)
        return bool((logits - expected).norm() <= self._tolerance * expected.float().norm())

    @property
    def _tolerance(self) -> float:
        return _FLOAT32_TOLERANCE if self.is_float32 else _BFLOAT16_TOLERANCE
