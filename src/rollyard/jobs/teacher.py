"""Opening a run's teacher: on a vLLM server, as the learner's own base model, or as a second model in this process."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from rollyard.config import Settings
from rollyard.engine.sampling.vllm_teacher import VllmTeacher
from rollyard.errors import InputError
from rollyard.jobs import assembly
from rollyard.rl.callbacks import Callback
from rollyard.rl.rollout.episode import RolloutRunner
from rollyard.rl.teacher import Scorer, Teacher

_PROBE = "A teacher's tokens: 1234567, naïve_name(x) == [y];\n\t答案 🙂"


async def open_teacher(
    settings: Settings, callback: Callback, stack: AsyncExitStack, *, start: Path | None, checkpoint: Path | None
) -> Teacher | None:
    """The teacher that the settings name, if any. Raises `InputError` if its tokenizer is not the policy's.

    `start` is the folder of the weights of `start_from`, and `checkpoint` that of a teacher that is another run.
    """
    teacher = settings.teacher
    if not teacher.effective_weight:
        return None
    own = await assembly.read_tokenizer_info(settings.model, start)
    is_starting_adapter = teacher.is_starting_weights and settings.lora_rank > 0
    context_length = own.context_length
    score: Scorer | None
    if teacher.url:
        context_length = None
        score = await _on_server(settings, teacher.url, own.tokenizer, stack)
    elif not is_starting_adapter:
        callback.phase("Loading the teacher")
        model = str(checkpoint or teacher.model or start or settings.model)
        other = await assembly.read_tokenizer_info(model)
        if not own.tokenizer.get_vocab().items() <= other.tokenizer.get_vocab().items():
            raise _other_tokenizer(teacher.model or model, settings)
        context_length = other.context_length
        score = await _in_this_process(settings, model, stack)
    elif start:  # loaded on `settings.model`, since the adapter may know its base model by another path
        callback.phase("Loading the teacher")
        score = await _in_this_process(settings, settings.model, stack, adapter=start)
    else:
        score = None  # the learner's own base model
    return Teacher(score, assembly.template(own, settings), context_length)


async def check_teacher_differs(settings: Settings, runner: RolloutRunner[Any], training: Sequence[Any]) -> None:
    """Raise `InputError` if the only thing to learn is the hidden examples, and no environment has any.

    The gradient would be rounding noise, which Adam scales up to whole steps.
    """
    if not settings.teacher.is_only_starting_weights:
        return
    for tasks in training:
        if (await runner.initial_observation(tasks, 0)).hidden_examples:
            return
    raise InputError(
        "the teacher would be the student itself: the environment has no examples to hide from the student, "
        "or it has an agent, which builds its own prompts. Set teacher.model or teacher.url"
    )


async def _on_server(settings: Settings, url: str, tokenizer: Any, stack: AsyncExitStack) -> Scorer:
    server = VllmTeacher(
        url, settings.teacher.model, api_key=assembly.vllm_api_key(), timeout=settings.timeouts.sampler
    )
    stack.push_async_callback(server.aclose)
    text = _PROBE + "".join(tokenizer.all_special_tokens)
    if await server.encode(text) != tokenizer.encode(text, add_special_tokens=False):
        raise _other_tokenizer(url, settings)
    return server.logprobs


async def _in_this_process(
    settings: Settings, model: str, stack: AsyncExitStack, adapter: Path | None = None
) -> Scorer:
    loaded = await assembly.load(settings.model_copy(update={"model": model}), stack, trainable=False, adapter=adapter)

    from rollyard.engine.learning.learner import LocalLearner  # which imports torch

    return LocalLearner(loaded.model, micro_batch_tokens=settings.micro_batch_tokens).logprobs


def _other_tokenizer(teacher: str, settings: Settings) -> InputError:
    return InputError(
        f"the teacher {teacher} has another tokenizer than {settings.model}, so it cannot score its tokens. "
        "Take a model of the same family, or train on the teacher's episodes as demonstrations"
    )
