"""Checks of an environment's prompts under a model's chat template: length, tools, later turns and stop tokens."""

import time
from collections.abc import Iterator
from dataclasses import replace

from rollyard.base.prefixes import common_prefix_length
from rollyard.chat.conversation import Conversation
from rollyard.chat.encoding import MARK
from rollyard.chat.template import Template
from rollyard.env.session import LocalTaskSet
from rollyard.errors import Unavailable
from rollyard.records import Finding, PolicyRequest, TaskSet
from rollyard.rl.rollout.episode import first_request, initial_observation_of
from rollyard.rl.rollout.token_policy import TokenPolicy

_MAX_TASKS = 200
_MAX_SECONDS = 10

# The excerpt that shows where two texts differ.
_EXCERPT_CHARS = 90
_EXCERPT_CHARS_BEFORE_MISMATCH = 30


async def check_prompts(policy: TokenPolicy, tasks: TaskSet, system_prompt: str | None) -> list[Finding]:
    """Check that the tasks' prompts render and leave room for a reply, and check the template on the first of them."""
    template = policy.template
    task_order = await _tasks_to_check(tasks)
    deadline = time.monotonic() + _MAX_SECONDS
    findings: list[Finding] = []
    too_long: list[str] = []
    has_checked_template = False
    for task in task_order:
        try:
            observation = await initial_observation_of(tasks, task, system_prompt)
            if observation.done:  # the model is shown nothing
                continue
            request = first_request(observation)
            length = len(Conversation(template).context(request))
            if not has_checked_template:
                has_checked_template = True
                history = request.messages[:-1] if request.continues else request.messages
                without_prefill = replace(request, messages=history, continues=False, tool_choice="auto")
                findings += _check_tools_shown(template, without_prefill)
                findings += _check_second_turn(template, replace(without_prefill, template_args={}))
                findings += _check_stop_tokens(template)
        except Unavailable as error:
            message = f"task {task} of {tasks.name} cannot be shown to the model"
            remedy = "Change the messages, or take a model whose template accepts them"
            return [Finding("prompts", "error", message, str(error), remedy)]

        limit = observation.limits.tokens
        if policy.context_length:
            limit = min(limit, policy.context_length)
        if length >= limit:
            too_long.append(f"task {task} has {length} tokens, and the limit is {limit}")
        if time.monotonic() > deadline:
            break

    if too_long:
        message = f"at least {len(too_long)} prompts leave no room for a reply, so their episodes would be dropped"
        findings.append(Finding("budget", "error", message, too_long[0], "Raise limits.tokens, or shorten them"))
    return findings


async def _tasks_to_check(tasks: TaskSet) -> list[int]:
    """The indices of the tasks to check. If the rows are in this process, the longest prompts come first."""
    task_count = tasks.size or _MAX_TASKS
    if not isinstance(tasks, LocalTaskSet):
        return list(range(min(task_count, _MAX_TASKS)))
    lengths = [len(str(row.get("prompt"))) for row in await tasks.tasks.first(task_count)]
    longest_first = sorted(range(len(lengths)), key=lambda task: lengths[task], reverse=True)
    return longest_first[:_MAX_TASKS]


def _check_tools_shown(template: Template, request: PolicyRequest) -> Iterator[Finding]:
    """Report tools whose names the chat template leaves out of the prompt."""
    last_message_only = replace(request, messages=request.messages[-1:])
    prompt = template.encoder.decode(Conversation(template).context(last_message_only))
    names = [tool["function"]["name"] for tool in request.tools]
    if missing := [name for name in names if name not in prompt]:
        message = f"the model would never be shown these tools: {', '.join(missing)}"
        evidence = f"the prompt is: {prompt:.300}"
        yield Finding("tools_shown", "error", message, evidence, 'Set sampling.tool_format = "written"')


def _check_second_turn(template: Template, request: PolicyRequest) -> Iterator[Finding]:
    """Check that a context built by appending sampled tokens reads as the template would have rendered it."""
    encoder = template.encoder
    conversation = Conversation(template)
    first_context = conversation.context(request)
    sampled = encoder.encode("Hello" + template.end_of_turn)
    if not template.end_of_turn:
        sampled = sampled + list(template.stop)[:1]
    reply = conversation.read(sampled)
    second_request = PolicyRequest([*request.messages, reply, {"role": "user", "content": "Go on."}], request.tools)
    second_context = conversation.context(second_request)

    actual = encoder.decode(second_context)
    rendered = template.render(second_request.messages, request.tools).replace(MARK, "")
    expected = encoder.decode(encoder.encode(rendered))
    if actual != expected:
        start = max(0, common_prefix_length(actual, expected) - _EXCERPT_CHARS_BEFORE_MISMATCH)
        end = start + _EXCERPT_CHARS
        evidence = f"joined: {actual[start:end]!r}; the template: {expected[start:end]!r}"
        remedy = "Correct the template, or train on single turns only"
        yield Finding("joins", "error", "a second turn does not read as the chat template writes it", evidence, remedy)
    elif second_context[: len(first_context)] != first_context:
        message = "the chat template rewrites earlier turns, so each turn's context is computed again"
        evidence = f"after a reply: {expected[-200:]!r}"
        yield Finding("joins", "warning", message, evidence, "Nothing is wrong, but it is slower")


def _check_stop_tokens(template: Template) -> Iterator[Finding]:
    """Report a template that ends replies with no special token, and a stop token that is ordinary text."""
    stop_texts = [template.encoder.decode([token]) for token in sorted(template.stop)]
    evidence = f"the stop tokens are {stop_texts}"
    remedy = "Correct the template, or eos_token_id in generation_config.json"
    if not template.end_of_turn:
        yield Finding("stops", "error", "the chat template ends no reply with a special token", evidence, remedy)
    for text in stop_texts:
        tag, _ = template.encoder.tag_at(text, 0)
        if not tag:
            yield Finding("stops", "error", f"the ordinary text {text!r} would end a reply", evidence, remedy)
            break
