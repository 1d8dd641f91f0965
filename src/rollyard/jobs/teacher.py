"""Opening a run's teacher: on a vLLM server, as the learner's own base model, or as a second model in this process."""

import os
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from rollyard.config import Settings
from rollyard.engine.sampling.vllm_teacher import VllmTeacher
from rollyard.errors import InputError
from rollyard.jobs import assembly
from rollyard.rl.callbacks import Callback
from rollyard.rl.teacher import Scorer, Teacher

_PROBE = "A teacher's tokens: 1234567, naïve_name(x) == [y];\n\t答案 🙂"


async def open_teacher(
    settings: Settings, callback: Callback, stack: AsyncExitStack, *, start: Path | None, checkpoint: Path | None
) -> Teacher | None:
    """The teacher that the settings name, if any. Raises `InputError` if its tokenizer is not the policy's.

    `start` is the folder of the weights of `start_from`, and `checkpoint` that of a teacher that is another run.
    """
    teacher = settings.teacher
    if not teacher.share:
        return None
    own = await assembly.read_tokenizer_info(settings.model, start)
    score: Scorer | None
    if teacher.url:
        score = await _on_server(settings, teacher.url, own.tokenizer, stack)
    elif teacher.is_starting_weights and settings.lora_rank and not start:
        score = None
    else:
        callback.phase("Loading the teacher")
        source = checkpoint or teacher.model or start or settings.model
        score = await _in_this_process(settings, str(source), own.tokenizer, stack)
    return Teacher(score, assembly.template(own, settings))


async def _on_server(settings: Settings, url: str, tokenizer: Any, stack: AsyncExitStack) -> Scorer:
    key = os.environ.get("VLLM_API_KEY")
    server = VllmTeacher(url, settings.teacher.model, api_key=key, timeout=settings.timeouts.sampler)
    stack.push_async_callback(server.aclose)
    text = _PROBE + "".join(tokenizer.all_special_tokens)
    if await server.encode(text) != tokenizer.encode(text, add_special_tokens=False):
        raise _other_tokenizer(url, settings)
    return server.logprobs


async def _in_this_process(settings: Settings, source: str, tokenizer: Any, stack: AsyncExitStack) -> Scorer:
    vocabulary = (await assembly.read_tokenizer_info(source)).tokenizer.get_vocab()
    if not tokenizer.get_vocab().items() <= vocabulary.items():
        raise _other_tokenizer(settings.teacher.model or source, settings)
    loaded = await assembly.load(settings.model_copy(update={"model": source}), stack, trainable=False)

    from rollyard.engine.learning.learner import LocalLearner  # which imports torch

    return LocalLearner(loaded.model, micro_batch_tokens=settings.micro_batch_tokens).logprobs


def _other_tokenizer(teacher: str, settings: Settings) -> InputError:
    return InputError(
        f"the teacher {teacher} has another tokenizer than {settings.model}, so it cannot score its tokens. "
        "Take a model of the same family, or train on the teacher's episodes as demonstrations"
    )
