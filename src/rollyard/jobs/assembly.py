"""Building the model, samplers, policy and learner from settings.

Importing this module does not import torch: each function imports what it needs when it is called.
"""

import logging
import math
import os
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from rollyard.base.concurrency import WorkerThread
from rollyard.chat.template import Template
from rollyard.config import Settings
from rollyard.engine.sampling.vllm import VllmSampler
from rollyard.records import Sampler
from rollyard.rl.rollout.token_policy import TokenPolicy

if TYPE_CHECKING:
    from rollyard.engine.learning.learner import LocalLearner
    from rollyard.engine.model.language_model import LanguageModel
    from rollyard.engine.model.loading import LoadedModel, TokenizerInfo
    from rollyard.engine.sampling.sampler import LocalSampler

log = logging.getLogger(__name__)

_INTERRUPT_GRACE_SECONDS = 20
_SHUTDOWN_TIMEOUT_SECONDS = 10


async def load(settings: Settings, stack: AsyncExitStack, **options: Any) -> "LoadedModel":
    """Load the model on a new worker thread, which closes with the stack. `options` go to `loading.load`."""
    worker = WorkerThread(grace=_INTERRUPT_GRACE_SECONDS)
    process_state_stack = stack.enter_context(ExitStack())

    def load_on_worker() -> "LoadedModel":
        from rollyard.engine.model import loading, process_state

        process_state_stack.enter_context(process_state.restored_on_exit())
        return loading.load(settings, worker, **options)

    async def close_worker() -> None:
        # Wait for the thread to be idle: a process aborts if it exits while a thread is inside torch.
        with anyio.move_on_after(_SHUTDOWN_TIMEOUT_SECONDS, shield=True):
            await worker.run(lambda: None)
        worker.close()

    stack.push_async_callback(close_worker)
    return await worker.run(load_on_worker)


def local_sampler(model: "LanguageModel", settings: Settings) -> "LocalSampler":
    """Build a sampler that decodes in this process, with the decoder that suits the model and its device."""
    from rollyard.engine.sampling.gpu_decoder import GpuDecoder
    from rollyard.engine.sampling.padded_decoder import PaddedDecoder
    from rollyard.engine.sampling.sampler import Decoder, LocalSampler
    from rollyard.engine.sampling.tree_decoder import TreeDecoder

    decoder: Decoder
    if model.needs_padding:
        decoder = PaddedDecoder(model)
    elif model.device.type == "cuda":
        decoder = GpuDecoder(model)
    else:
        decoder = TreeDecoder(model)
    return LocalSampler(decoder, model.worker, timeout=settings.timeouts.sampler)


def vllm_api_key() -> str | None:
    return os.environ.get("VLLM_API_KEY")


def vllm_sampler(settings: Settings, stack: AsyncExitStack, *, is_publisher: bool) -> VllmSampler:
    """Build a client of the vLLM server at `sampling.url`.

    `is_publisher` marks the one client that loads adapters on the server, and so unloads them when the stack closes.
    """
    sampler = VllmSampler(settings.sampling.url or "", api_key=vllm_api_key(), timeout=settings.timeouts.sampler)
    stack.push_async_callback(sampler.aclose, unload=is_publisher)
    return sampler


async def limited_to_vllm(tokenizer_info: "TokenizerInfo", vllm: VllmSampler) -> "TokenizerInfo":
    """The tokenizer info with the vLLM server's context length, if that is shorter than the model's."""
    served = await vllm.context_length()
    if served is None or served >= (tokenizer_info.context_length or math.inf):
        return tokenizer_info
    log.warning("No episode can be longer than %d tokens, which is the vLLM server's --max-model-len", served)
    return tokenizer_info._replace(context_length=served)


def token_policy(tokenizer_info: "TokenizerInfo", sampler: Sampler, settings: Settings) -> TokenPolicy:
    """Build the policy that renders messages with the model's chat template and samples its replies from `sampler`."""
    chat_template = template(tokenizer_info, settings)
    log.info("Tool format: %s", chat_template.describe_tool_format())
    return TokenPolicy(chat_template, sampler, settings.sampling, tokenizer_info.context_length)


def template(tokenizer_info: "TokenizerInfo", settings: Settings) -> Template:
    """Build the model's chat template, with the tool format and template variables from the settings."""
    sampling = settings.sampling
    return Template(
        tokenizer_info.tokenizer,
        stop=tokenizer_info.stop,
        tool_format=sampling.tool_format,
        variables=sampling.template,
    )


async def read_tokenizer_info(model: str, start: Path | None = None) -> "TokenizerInfo":
    """A model's tokenizer, stop tokens and context length, read on a thread. Those in the folder `start` come first."""

    def read() -> "TokenizerInfo":
        from rollyard.engine.model import loading, process_state

        with process_state.restored_on_exit():
            return loading.read_tokenizer_info(model, start)

    return await anyio.to_thread.run_sync(read)


def local_learner(loaded: "LoadedModel", settings: Settings, **options: Any) -> "LocalLearner":
    """Build a learner that trains the model in this process. `options` go to `LocalLearner`."""
    from rollyard.engine.learning.learner import LocalLearner

    # Checkpoints name every token that ends a turn in training, so that other programs stop at them too.
    info = loaded.tokenizer_info
    stop = [*info.stop, *sorted(template(info, settings).stop - set(info.stop))]
    return LocalLearner(
        loaded.model,
        micro_batch_tokens=settings.micro_batch_tokens,
        needs_reference=settings.kl_coefficient > 0,
        tokenizer_info=info._replace(stop=stop),
        **options,
    )
