"""The data types that all of Rollyard shares, and the protocols between its parts.

In an episode, an environment's `Session` and a policy's `PolicySession` take turns. The policy samples its replies from
a `Sampler`, and the environment acts on them and finally scores them. The result is an `EpisodeRecord`. The episodes of
one task form a `Group`, within which their rewards are compared to give advantages.

The learner's types are in `rollyard.engine.learning.interface`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING, Any, Literal, NotRequired, Protocol, TypeAlias, TypedDict

from rollyard.errors import InputError

if TYPE_CHECKING:
    from rollyard.env.sandbox.sandbox import Sandbox

MAX_CONCURRENT_EPISODES = 512
"""How many episodes one process plays at once."""
GREEDY_TEMPERATURE = 1e-5
"""A client's sampling temperature up to this one is treated as 0."""


# Chat messages and tools, in OpenAI's format


class FunctionCall(TypedDict):
    """The name and arguments of a tool call."""

    name: str
    arguments: str
    """JSON text as the model wrote it, so it may be invalid."""


class ToolCall(TypedDict):
    """A tool call in an assistant message."""

    id: str
    type: Literal["function"]
    function: FunctionCall


if TYPE_CHECKING:

    class Message(TypedDict):
        """A chat message. Any extra keys are passed on to the chat template."""

        role: str
        """`system`, `user`, `assistant` or `tool`."""
        content: str
        reasoning_content: NotRequired[str]
        tool_calls: NotRequired[list[ToolCall]]
        tool_call_id: NotRequired[str]
        """In a tool's result, the id of the call that it answers."""
        weight: NotRequired[Any]
        """In a demonstration, 0 marks an assistant message that is not trained on."""

else:
    Message = dict[str, Any]  # so that pydantic passes a message from another process on unchanged


ToolSchema: TypeAlias = dict[str, Any]
"""A tool's definition: `{"type": "function", "function": {"name", "description", "parameters"}}`."""


# The states of episodes and runs

Outcome: TypeAlias = Literal[
    "completed",
    "turn_limit",
    "token_limit",
    "time_limit",
    "constraint_failure",
    "metric_failure",
    "environment_failure",
]
"""How an episode ended. `metric_failure` means that a reward function failed.

`constraint_failure` is the policy's penalty: for breaking a constraint, or for a tool call that hung the world.
"""

Fate: TypeAlias = Literal["trained", "no_signal", "dropped", "stale", "evaluated"]
"""What a run did with an episode.

- `trained`: it was part of a training batch. With an advantage of 0, it only counts in the loss's divisor.
- `no_signal`: it was left out, because all the rewards in its group were equal, and the run has no teacher.
- `dropped`: it was left out, because it has no reward.
- `stale`: it was left out, because its group was sampled more than `max_staleness` policy versions ago.
- `evaluated`: it was part of an evaluation.
"""

Method: TypeAlias = Literal["rl", "sft"]
"""How a run learns: by reinforcement learning, or by supervised fine-tuning."""

State: TypeAlias = Literal["queued", "running", "completed", "failed", "stopped"]
"""Where a run is in its life cycle."""
LIVE_STATES = ("queued", "running")
"""The states of a run that has not ended."""


# The types that an environment's author works with


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits on one episode. None means no limit."""

    turns: int = 5
    """The maximum number of replies by the model."""
    tokens: int = 4096
    """The maximum context length, including the prompt."""
    sampled_tokens: int | None = None
    """The maximum number of tokens that the model writes, over all its turns."""
    tool_calls: int | None = None
    """The maximum number of tool calls. Further calls get an error message, and the episode goes on."""
    seconds: float | None = None
    """The maximum total time spent in tools and the world."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_optional = name not in ("turns", "tokens")
            if value is None and is_optional:
                continue
            allowed_types = (int, float) if name == "seconds" else (int,)
            if type(value) not in allowed_types or not 0 < value < math.inf:
                expected = "number" if name == "seconds" else "whole number"
                raise InputError(f"Limits: {name} must be a {expected} above 0, not {value!r}")


@dataclass(frozen=True)
class Step:
    """What a world's `step` or a tool returns: a message for the model, a reward, and whether the episode is over."""

    message: Any = ""
    reward: float = 0
    done: bool = False


@dataclass(frozen=True)
class Score:
    """A reward together with its reason, which is stored with the episode."""

    value: float
    why: str = ""


@dataclass(frozen=True)
class Call:
    """The record of one tool call. Either `result` or `error` holds the text that the model was shown."""

    name: str
    arguments: dict[str, Any]
    result: str | None = None
    error: str | None = None
    seconds: float = 0


class Episode(Protocol):
    """One attempt at a task, as rewards, constraints, tools and worlds see it."""

    @property
    def task(self) -> Mapping[str, Any]:
        """The task: one row of the environment's dataset."""

    @property
    def messages(self) -> Sequence[Message]:
        """The conversation so far, without the environment's `examples`."""

    @property
    def reply(self) -> str:
        """The text of the last reply, without reasoning or tool calls."""

    @property
    def calls(self) -> Sequence[Call]:
        """Every tool call so far, in the order in which the model wrote them."""

    @property
    def sampled_tokens(self) -> int:
        """The number of tokens that the model has written so far, with its reasoning and tool calls."""

    @property
    def sampled_tokens_by_turn(self) -> Sequence[int]:
        """That number for each reply, including a last one that ran out of tokens."""

    @property
    def rng(self) -> Random:
        """A random number generator that has the same seed in every episode of a group."""

    @property
    def world(self) -> Any:
        """This episode's instance of the environment's `world` class, which holds its state. None without one."""

    @property
    def sandbox(self) -> "Sandbox":
        """This episode's sandbox, in which the `python` tool runs. It starts on first use."""


# The interface between the episode loop and an environment


@dataclass(frozen=True)
class PolicyRequest:
    """A request for one reply from the policy, like a chat completion request.

    Most requests have only `messages` and `tools`. The other fields come from an agent (a program that calls the
    policy through an API), or from a client of a served model.
    """

    messages: list[Message]
    tools: list[ToolSchema] = field(default_factory=list)
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    """Strings that end the reply."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool: str | None = None
    """The name of the tool that the reply must call, if the request requires a particular one."""
    continues: bool = False
    """Whether the last message is the start of the reply (a prefill). The reply that is returned includes it."""
    template_args: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, which override the run's own."""


@dataclass(frozen=True)
class Usage:
    """The token counts of one reply."""

    prompt_tokens: int = 0
    sampled_tokens: int = 0
    is_capped: bool = False
    """Whether the reply stopped at the `max_tokens` that an agent asked for. The episode goes on after such a reply."""


@dataclass(frozen=True)
class InitialObservation:
    """The start of an episode: its first messages, its tools and its limits."""

    messages: list[Message]
    tools: list[ToolSchema] = field(default_factory=list)
    limits: Limits = Limits()
    preamble_length: int = 0
    """The number of leading messages that are the system prompt and the few-shot examples."""
    agent_request: PolicyRequest | None = None
    """An agent's first request. Without one, the policy replies to `messages`."""
    done: bool = False
    """Whether the world ended the episode in its reset, so that the policy gets no turn."""
    simulated_user_from: int | None = None
    """The index in the conversation from which a simulated user writes the user's messages. None if there is none."""
    task_fields: dict[str, Any] | None = None
    """The task's fields as JSON values, for the episode's record. The policy is not shown them."""
    hidden_examples: Sequence[Message] = ()
    """The examples that `show_examples = false` has taken out of `messages`. The rollout runner sets it."""


@dataclass(frozen=True)
class Observation:
    """The environment's response to one reply."""

    messages: list[Message]
    """The new messages, such as tool results."""
    outcome: Outcome | None = None
    """How the episode ended, or None if it goes on."""
    agent_request: PolicyRequest | None = None
    """An agent's next request. Without one, the policy replies to all the messages so far."""


@dataclass(frozen=True)
class Missing:
    """The value of a reward function that failed. It is not a number, so it cannot be confused with a real reward."""

    why: str


@dataclass(frozen=True)
class RewardValue:
    """The result of one reward function for one episode."""

    value: float | Missing
    weight: float = 1
    """The factor on `value` in the episode's total reward."""
    why: str = ""
    """The function's explanation, if it returned a `Score`."""
    max: float | None = None
    """The function's best possible value, if it declares one."""


@dataclass(frozen=True)
class EpisodeSnapshot:
    """What group rewards see of an episode, as plain data that outlives its session. The fields are `Episode`'s."""

    messages: list[Message]
    reply: str
    calls: list[Call]
    sampled_tokens_by_turn: list[int]
    rewards: dict[str, float]
    """The value of each reward function, by name."""


@dataclass(frozen=True)
class EpisodeResult:
    """The environment's account of a finished episode: its outcome, reward values and tool calls."""

    outcome: Outcome
    """The outcome passed to `finish`, or `constraint_failure` in two cases:

    - A truncated last reply broke a constraint.
    - A tool call that uses the world timed out, and a reward function then failed. Dropping that episode would let the
      policy avoid a low reward by making a tool hang.
    """
    reward_values: dict[str, RewardValue] = field(default_factory=dict)
    """The result of each reward function, by name."""
    calls: list[Call] = field(default_factory=list)
    snapshot: EpisodeSnapshot | None = None
    """Present if group rewards are to be added: the environment has some, and the outcome is one that is scored."""
    reply: str | None = None
    """The `Episode.reply` that was graded."""
    constraint: str | None = None
    """The name of the constraint that a reply broke, if one did."""
    changed_fields: dict[str, Any] = field(default_factory=dict)
    """The fields of the task that the environment's code set during the episode, as JSON values."""
    turn_rewards: list[float] = field(default_factory=list)
    """For each reply that was acted on, the sum of the rewards of the `Step`s that it got."""


class Session(Protocol):
    """The environment's side of one episode: `reset`, a `step` per reply, `finish`, and `close`.

    A failure that is not the policy's fault raises `Unavailable`.
    """

    async def reset(self, task: int, seed: int, system_prompt: str | None = None) -> InitialObservation:
        """Start the task with this index.

        The same seed gives the same initial state. `system_prompt` replaces the environment's own.
        """

    def record_usage(self, reply: Message, usage: Usage | None) -> None:
        """Count a reply's tokens. This is called for each reply, before it is passed to `step` or to `finish`."""

    async def step(self, reply: Message, usage: Usage | None = None) -> Observation:
        """Act on one assistant message, which includes running all its tool calls.

        `record_usage` has counted `usage` already. It is repeated here for the sessions that pass it on with the reply:
        to a remote environment, or to an agent.
        """

    async def waiting_requests(self) -> list[PolicyRequest]:
        """The requests that an agent has made besides the one being answered.

        The episode loop may start on their replies early. Each later arrives as an observation's `agent_request`.
        """

    async def finish(self, outcome: Outcome, truncated_reply: Message | None = None) -> EpisodeResult:
        """Run the reward functions. A last reply that ran out of tokens is scored, but never acted on."""

    async def close(self) -> None:
        """Release the session's resources. This is always the last call, however the episode ended."""


class TaskSetInfo(Protocol):
    """The name and size of a `TaskSet`, which may be in another process. That is enough to choose a task by index."""

    @property
    def name(self) -> str:
        """The environment's name."""

    @property
    def size(self) -> int | None:
        """The number of tasks, or None if they are generated without end."""


class TaskSet(TaskSetInfo, Protocol):
    """An environment's training or held-out tasks, which can be played from this process."""

    def session(self) -> Session:
        """A new session, not yet reset."""

    async def score_group(
        self, task: int, seed: int, episodes: Sequence[EpisodeSnapshot]
    ) -> list[dict[str, RewardValue]]:
        """Run the group rewards on episodes of one task and seed. Returns each episode's values, by name.

        A failure that a retry may fix raises `Unavailable`.
        """


# The interface between the episode loop and a policy, and the sampler behind the policy


@dataclass(frozen=True)
class SampleRequest:
    """A request to continue a prompt of token ids."""

    prompt: Sequence[int]
    max_tokens: int
    stop: frozenset[int] = frozenset()
    """The ids of the stop tokens."""
    temperature: float = 1
    seed: int = 0
    top_p: float = 1
    """Sample only among the likeliest tokens that hold this share of the probability. Training always uses 1."""
    top_logprobs: int = 0
    """How many of the likeliest tokens to report at each position."""
    top_k: int = 0
    """Sample only among this many of the likeliest tokens, before `top_p` applies. 0 is no limit."""


@dataclass(frozen=True)
class Sample:
    """Sampled token ids, with their log-probabilities at the sampling temperature."""

    tokens: Sequence[int]
    logprobs: Sequence[float]
    versions: Sequence[int] = ()
    """The policy version (the number of steps that had changed the weights) of each token. Training requires it."""
    top_logprobs: Sequence[Mapping[int, float]] = ()
    """At each position, the log-probabilities of the likeliest tokens, by id. Empty unless the request asked."""


class Sampler(Protocol):
    """Samples tokens from a language model."""

    async def sample(self, request: SampleRequest) -> Sample:
        """Continue the prompt up to and including a stop token, or for `max_tokens`."""


@dataclass(frozen=True)
class TurnTokens:
    """The exact token ids of one turn: its context, and the reply that was sampled. Only the reply is trained on."""

    context: Sequence[int]
    sampled: Sequence[int]
    logprobs: Sequence[float]
    """The sampler's log-probability of each sampled token."""
    versions: Sequence[int] = ()
    """The policy version that sampled each token."""


@dataclass(frozen=True)
class Turn:
    """One reply by the policy."""

    message: Message
    usage: Usage = Usage()
    is_truncated: bool = False
    """Whether a token limit of the run or the model truncated the reply, which ends the episode."""
    tokens: TurnTokens | None = None
    """The turn's exact tokens, which training needs. Only a policy with a `Sampler` has them."""
    position: int | None = None
    """The reply's index in its episode's messages. The episode loop sets it."""
    reward: float = 0
    """The sum of the rewards of the `Step`s that the reply got. It is part of the episode's reward."""
    advantage: float | None = None
    """The turn's own advantage. If it is None, the turn has its episode's."""
    teacher_logprobs: Sequence[float] | None = None
    """A teacher's log-probability of each sampled token, if the run has a teacher."""


@dataclass(frozen=True)
class ContextOverflow:
    """Returned in place of a `Turn` when the context leaves no room for a reply."""

    why: str


class PolicySession(Protocol):
    """The policy's side of one episode."""

    async def reply(
        self, request: PolicyRequest, *, max_context: int, tokens_left: int | None
    ) -> Turn | ContextOverflow:
        """Answer a request. An agent's episode may have several such calls under way at once.

        Args:
            max_context: The limit on the tokens of the prompt and the reply together.
            tokens_left: The tokens that the episode may still sample, if it has such a limit.
        """


class Policy(Protocol):
    """Whatever writes the assistant's replies: a local model, a model behind an API, a script or a person."""

    def session(self, seed: int) -> PolicySession:
        """Start the policy's side of a new episode. `seed` seeds its sampling."""


# The results of episodes, evaluations, checks and runs


@dataclass(frozen=True, kw_only=True)
class EpisodeRecord:
    """A finished episode, also known as a trajectory or a rollout."""

    env: str
    task: int
    """The task's index in its environment."""
    seed: int
    """The environment's seed, which is the same for the whole group."""
    outcome: Outcome
    reward: float | None
    """The total reward, or None if the episode was dropped."""
    error: str | None = None
    retries: int = 0
    """How many times the episode was restarted because the environment failed."""
    seconds: float = field(default=0, compare=False)
    """The time spent in the environment, which excludes sampling."""
    reward_values: dict[str, RewardValue] = field(default_factory=dict)
    """The result of each reward function, by name."""
    calls: list[Call] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    preamble_length: int = 0
    """The number of leading messages that are the system prompt and the few-shot examples."""
    turns: list[Turn] = field(default_factory=list)
    advantage: float | None = None
    """How much better the episode was than the rest of its group. Training sets it."""
    fate: Fate | None = None
    task_fields: dict[str, Any] | None = None
    """The task's row of the dataset. An episode stored in format 1 lacks this field and the next four."""
    tools: list[ToolSchema] | None = None
    """The tools that the policy was offered."""
    reply: str | None = None
    """The reply that was graded. An agent's is what it returned, which may be in no message."""
    constraint: str | None = None
    """The name of the constraint that a reply broke."""
    session_outcome: Outcome | None = None
    """The outcome before scoring. `outcome` is the same, unless a reward function then failed."""
    changed_fields: dict[str, Any] | None = None
    """The fields of the task that the environment's code set during the episode, if any."""
    by_agent: bool = False
    rewrote_history: bool = False
    """Whether an agent rewrote or forked its history, so that `messages` holds several conversations in a row."""
    hidden_examples: Sequence[Message] = ()
    """The environment's examples, if the policy was not shown them. They are not stored."""
    simulated_user_from: int | None = None
    """The index in `messages` from which a simulated user wrote the user's messages. It is not stored."""
    snapshot: EpisodeSnapshot | None = None
    """Present only while the episode waits for its group rewards, which `reward` does not yet include."""

    @property
    def awaits_group_rewards(self) -> bool:
        return self.snapshot is not None

    @property
    def has_signal(self) -> bool:
        """Whether any of its tokens has an advantage to learn from."""
        if any(turn.teacher_logprobs for turn in self.turns):
            return True
        by_turn = [turn.advantage for turn in self.turns if turn.advantage is not None]
        return any(by_turn) if by_turn else bool(self.advantage)


class Group(tuple[EpisodeRecord, ...]):
    """The episodes of one task, which are compared with each other to give their advantages."""

    __slots__ = ()

    @property
    def rewards(self) -> list[float]:
        """The rewards of the episodes that were not dropped."""
        return [episode.reward for episode in self if episode.reward is not None]

    @property
    def has_equal_rewards(self) -> bool:
        """Whether the rewards differ by no more than rounding: 0.1 + 0.2 - 0.3 must not count as better than 0."""
        rewards = self.rewards
        return not rewards or math.isclose(min(rewards), max(rewards), rel_tol=1e-12, abs_tol=1e-12)

    @property
    def has_signal(self) -> bool:
        """Whether any episode has an advantage to learn from. It is false until advantages have been computed."""
        return any(episode.has_signal for episode in self)

    def staleness(self, version: int) -> int:
        """How many policy versions before `version` the group's oldest token was sampled."""
        turns = (turn for episode in self for turn in episode.turns)
        # Versions only rise, so the first token of a turn is its oldest.
        first_versions = (turn.tokens.versions[0] for turn in turns if turn.tokens and turn.tokens.versions)
        return version - min(first_versions, default=version)


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    """Totals for one tool over a set of episodes."""

    calls: int
    failures: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Subset:
    """The part of a report for the tasks that have one value in some field."""

    tasks: int
    reward: float | None
    interval: tuple[float, float] | None
    rewards: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Report:
    """A summary of episodes, such as those of an evaluation. Dropped episodes are counted, but are in no mean."""

    episodes: int
    dropped: int
    reward: float | None
    """The mean total reward, or None if no episode has one."""
    rewards: dict[str, float]
    """The mean value of each reward function, by name."""
    outcomes: dict[str, int]
    """The number of episodes with each outcome."""
    tools: dict[str, ToolUse]
    errors: dict[str, int]
    """The commonest causes of failure, with the number of episodes that each affected."""
    env: str | None = None
    step: int | None = None
    """In a run's evaluation, the number of training steps before it."""
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `reward`."""
    pass_at: dict[str, dict[str, float]] = field(default_factory=dict)
    """pass@k, the chance that k episodes of a task include a 1: for each reward that is only ever 0 or 1, by k."""
    loss: float | None = None
    """The mean cross-entropy per trained token. Only a report on held-out demonstrations has it, and no episodes."""
    pass_all: dict[str, dict[str, float]] = field(default_factory=dict)
    """pass^k, the chance that k episodes of a task are all 1, in the shape of `pass_at`."""
    by: dict[str, dict[str, Subset]] = field(default_factory=dict)
    """For each field of the tasks that was asked for, the means by that field's value."""
    id: str | None = None
    """The id under which an evaluation was stored, unless it is part of a training run."""


@dataclass(frozen=True)
class Finding:
    """A problem that a check has found, with its evidence and its remedy."""

    check: str
    """The name of the check."""
    level: Literal["error", "warning"]
    message: str
    evidence: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class Run:
    """The status and results of one training run, or of one evaluation that stands alone."""

    id: str
    name: str | None
    state: State
    project: str
    model: str
    created: str
    folder: str
    method: Method | Literal["eval"] = "rl"
    envs: list[str] = field(default_factory=list)
    step: int = 0
    """The number of finished steps. For an evaluation, this and `max_steps` count tasks."""
    max_steps: int = 0
    evals: list[Report] = field(default_factory=list)
    weights: str | None = None
    """The folder of the latest checkpoint, which holds the adapter or the model."""
    reason: str | None = None
    """Why the run failed, stopped, ended early or learned nothing."""
