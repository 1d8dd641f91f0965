"""A run's settings: the keys of `train.toml`, each of which is also a flag.

A flag overrides the file, which overrides the default. Settings are validated and frozen before anything starts.

An attribute's docstring is its flag's help, its entry on the reference page, and its comment in a new `train.toml`.
It must therefore stay on one line, however long.
"""

# ruff: noqa: E501

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field, ValidationInfo, field_validator, model_validator

from rollyard.base.validation import Count, Seconds, StrictModel, StringList, not_blank
from rollyard.errors import InputError
from rollyard.records import Method

LimitRule = float | Literal["score", "drop"]
"""The reward of an episode that reaches a limit: a fixed number, its reward functions' score, or none."""
FailureRule = float | Literal["drop"]
"""The reward of an episode that fails: a fixed number, or none."""
ToolFormat = Literal[
    "auto",
    "auto_v1",
    "hermes",
    "qwen3_xml",
    "llama3_json",
    "glm",
    "gemma4",
    "mistral",
    "deepseek_v3",
    "deepseek_v3_1",
    "deepseek_v4",
    "lfm2",
    "olmo3",
    "harmony",
    "muse",
    "inkling",
    "written",
]

LOSSES = ("importance_sampling", "ppo", "cispo", "gspo")
EPISODE_LEVEL_LOSSES = ("gspo",)
"""The losses that have one term for each episode, where the others have one for each token."""
ADVANTAGES = ("centered", "normalized", "leave_one_out")
BUILT_IN_FUNCTIONS = {"loss": LOSSES, "advantage": ADVANTAGES}
"""The built-in choices for each key that can also name a user's function, as file.py:function."""
FROM_PYTHON = "<python>"
"""The placeholder for the file in file.py:function, when the function was given as a Python object."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_FULL_FINE_TUNING_LEARNING_RATE = 1e-6
"""The default when every weight is trained. A rate that suits a LoRA adapter would wreck the whole model."""

# Each pair is how far the importance ratio may go below and above 1. GSPO's is from Zheng et al. (2025).
# CISPO's allows ratios from 0 to 5: no lower bound (MiniMax, 2025), and the cap that ScaleRL uses.
_DEFAULT_CLIP_RANGES = {"gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}

IN_MEMORY = "environment"
"""The id of an environment that was given as a Python object."""


class EnvRef(StrictModel):
    """One [[env]] table: an environment to train on."""

    id: str
    """A folder, a deployed version (project/name or project/name@3), or an OpenEnv server's URL."""
    weight: Annotated[float, Field(gt=0)] = 1
    """This environment's share of the training groups, relative to the other environments' weights."""
    args: dict[str, Any] = {}
    """Keyword arguments, if the environment's entry is a function. Names ending in _file or _dir are paths (for a deployed version, inside it)."""

    _not_blank = field_validator("id", mode="before")(not_blank)


class Sampling(StrictModel):
    """The [sampling] table: how replies are sampled."""

    temperature: Annotated[float, Field(ge=0)] = 1.0
    """The sampling temperature. Training needs it above 0. In evaluation, 0 is greedy decoding."""
    max_tokens: Count | None = None
    """The maximum number of tokens in one reply. A reply that is cut off there ends its episode, as a token_limit. Default: as many as the episode's limits leave."""
    template: dict[str, Any] = {}
    """Variables for the chat template, such as enable_thinking = false."""
    tool_format: ToolFormat = "auto"
    """The format of tool calls. "auto" detects it from the chat template, and "auto_v1" does so as version 0.1 did. "written" has Rollyard write the tools into the prompt, in place of the template."""
    url: Annotated[str, Field(pattern=r"^https?://[^@?\s]+$")] | None = None
    """The URL of a vLLM server that samples the rollouts for training. Its API key, if any, comes from VLLM_API_KEY."""

    @model_validator(mode="before")
    @classmethod
    def _reject_truncated_sampling(cls, values: Any) -> Any:
        for key in ("top_p", "top_k", "min_p"):
            if isinstance(values, dict) and key in values:
                raise ValueError(
                    f"{key} is refused: cutting the distribution's tail biases the gradient; lower temperature instead"
                )
        return values


class LimitOverrides(StrictModel):
    """The [limits] table: overrides of the environment's `Limits`."""

    turns: Count | None = None
    """The maximum number of replies per episode."""
    tokens: Count | None = None
    """The maximum context length in tokens, including the prompt."""
    sampled_tokens: Count | None = None
    """The maximum number of tokens that the model writes per episode, over all its turns."""
    tool_calls: Count | None = None
    """The maximum number of tool calls per episode."""
    seconds: Seconds | None = None
    """The maximum seconds per episode spent in tools and the world."""


class RewardRules(StrictModel):
    """The [rewards] table: the reward for each outcome other than `completed`."""

    turn_limit: LimitRule = "score"
    """The reward at the turn limit: a number, "score" (use the reward functions) or "drop" (leave the episode out)."""
    token_limit: LimitRule = "score"
    """The reward at a token limit: a number, "score" or "drop"."""
    time_limit: LimitRule = "score"
    """The reward at the time limit: a number, "score" or "drop"."""
    constraint_failure: FailureRule = -1.0
    """The reward when a reply breaks a constraint, or the model's own call hangs the world so that it cannot be scored: a number or "drop"."""
    metric_failure: FailureRule = "drop"
    """The reward when a reward function fails: a number or "drop"."""
    environment_failure: FailureRule = "drop"
    """The reward when the environment fails, and every retry fails too: a number or "drop"."""


class Evaluation(StrictModel):
    """The [eval] table: when to evaluate, and on what."""

    env: StringList = []
    """Evaluate on these environments, in place of the training environments' eval_tasks."""
    every: Count | None = None
    """Steps between evaluations. Default: evaluate only before and after training."""
    num_tasks: Count | None = None
    """Evaluate on only the first N tasks. Default: all, or 64 if the tasks are generated without end."""
    group_size: Count = 1
    """Episodes per evaluation task. This is the largest k of pass@k."""
    base_model: bool = True
    """Whether to evaluate before the first step, as a baseline. With start_from, that evaluates its weights."""

    _not_blank = field_validator("env", mode="before")(not_blank)


class Checkpointing(StrictModel):
    """The [checkpoints] table: how often to save checkpoints, and which weights to start from."""

    every: Count = 10
    """Steps between checkpoints. There is also one at each evaluation, and one when the run ends."""
    keep: Count = 2
    """How many of the latest checkpoints to keep. The one with the best held-out reward (or, with no evaluation, training reward) is kept as well."""
    start_from: str | None = None
    """Warm-start from another run's weights (RUN, RUN@STEP or RUN@best), or from a peft LoRA adapter in a folder."""


class Optimizer(StrictModel):
    """The [optimizer] table: AdamW, and the learning rate schedule."""

    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate schedule after the warm-up: "constant", or "linear" or "cosine" decay towards 0 at max_steps."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """Steps over which the learning rate rises to its full value."""
    weight_decay: Annotated[float, Field(ge=0)] = 0
    """AdamW's weight decay, which applies to every trained weight."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.95)
    """The decay rates of Adam's two moments."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1
    """Gradient clipping: a larger gradient is scaled down to this norm. 0 turns clipping off."""


class Sft(StrictModel):
    """The [sft] table: the data and batches of supervised fine-tuning."""

    data: Path | None = None
    """The file of demonstrations, in OpenAI's messages format, TRL's prompt-completion format or ShareGPT's format."""
    epochs: Count = 1
    """Passes over the data. If only max_steps is set, the run makes as many passes as that takes."""
    batch_size: Count = 16
    """Rows per step."""
    held_out_rows: Annotated[int, Field(ge=0)] | None = None
    """Rows held out to measure the validation loss. Default: 5%, up to 200, or none if the run has an environment."""

    _not_blank = field_validator("data", mode="before")(not_blank)


class CurriculumSettings(StrictModel):
    """The [curriculum] table: choosing tasks by whether they have had signal."""

    enabled: bool = False
    """Play the tasks whose groups have lately had signal more often than the rest."""
    explore: Annotated[float, Field(gt=0, le=1)] = 0.25
    """The least share of groups that take the next task in the usual order, whether or not that task has had signal."""


class TeacherSettings(StrictModel):
    """The [teacher] table: on-policy distillation."""

    model: str | None = None
    """The teacher: a Hugging Face id, a folder, or RUN, RUN@STEP or RUN@best. With url, its name there. Default: the run's starting weights."""
    url: Annotated[str, Field(pattern=r"^https?://[^@?\s]+$")] | None = None
    """The URL of a vLLM server that has the teacher. Its API key, if any, comes from VLLM_API_KEY."""
    weight: Annotated[float, Field(gt=0, le=1)] | None = None
    """The teacher's share of each token's advantage. The rest comes from rewards. Default: 1. Setting any teacher key turns distillation on."""

    _not_blank = field_validator("model", mode="before")(not_blank)

    @property
    def effective_weight(self) -> float:
        """The teacher's share of each token's advantage. If `weight` is unset: 1 with a `model` or `url`, else 0."""
        return self.weight or float(bool(self.model or self.url))

    @property
    def is_starting_weights(self) -> bool:
        """Whether there is a teacher, and it is the policy as it was when the run began."""
        return bool(self.weight) and not (self.model or self.url)

    @property
    def is_only_starting_weights(self) -> bool:
        """Whether the starting weights are all that the run learns from: they are the teacher, and rewards count for 0."""
        return self.is_starting_weights and self.effective_weight == 1

    @property
    def is_checkpoint(self) -> bool:
        """Whether the teacher is RUN@STEP, which is how a run's stored settings name another run."""
        return not self.url and bool(re.fullmatch(r"[\w-]+@\d+", self.model or ""))


class Wandb(StrictModel):
    """The [wandb] table: tracking with Weights & Biases."""

    entity: str | None = None
    """The Weights & Biases team."""
    project: str | None = None
    """The W&B project. Setting any wandb key turns tracking on. The API key comes from WANDB_API_KEY."""
    name: str | None = None
    """The run's name in W&B. Default: its name in Rollyard, or its id."""


class TensorBoard(StrictModel):
    """The [tensorboard] table: tracking with TensorBoard."""

    enabled: bool = False
    """Write the metrics for TensorBoard, in the run's own folder."""
    log_dir: Path | None = None
    """Write them under this folder instead, in one for each run. Setting it turns tracking on."""

    _not_blank = field_validator("log_dir", mode="before")(not_blank)


class Cluster(StrictModel):
    """The [cluster] table: distributed training with Ray."""

    address: str | None = None
    """A Ray cluster to train on: "local" starts a private one, and "auto" or host:port joins one."""
    rollout_workers: Count = 1
    """The number of processes that play episodes."""
    samplers: Count = 1
    """The number of model replicas that sample. Each takes a GPU, if the cluster has any."""
    trainers: Count = 1
    """The number of data-parallel training processes. Each takes a GPU, if the cluster has any."""
    shard: bool = False
    """Shard the model across the trainers with FSDP2, for a model that does not fit on one device."""


class Timeouts(StrictModel):
    """The [timeouts] table: how long to wait for something that hangs."""

    environment: Seconds = 300
    """Seconds that one call to a world, a constraint or a reward may take, and that an OpenEnv server may be down."""
    sampler: Seconds = 600
    """Seconds that the sampler may go without progress."""
    cluster: Seconds = 900
    """Seconds that a cluster may take to start one of a run's processes, or to replace it."""


class RolloutSettings(StrictModel):
    """The settings that training and evaluation have in common."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face model id, or a folder. To evaluate a checkpoint: RUN, RUN@STEP or RUN@best."""
    seed: int = 42
    """The random seed for the task order, the environments, sampling and the LoRA adapter's initial weights."""
    system_prompt_file: Path | None = None
    """A file whose text is the system prompt. It replaces the environment's own, if there is one."""
    show_examples: bool = True
    """Show the model the environment's examples. A teacher is always shown them."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """The device to run the model on: auto, cpu, mps, cuda or cuda:N."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The model's precision. "auto" is bfloat16 on a CUDA device that supports it, and otherwise float32."""
    env: list[EnvRef] = []
    """The environments to train on, unless the command names them."""
    sampling: Sampling = Sampling.model_construct()
    """How replies are sampled."""
    limits: LimitOverrides = LimitOverrides.model_construct()
    """Overrides the environment's limits."""
    tools: dict[str, dict[str, Any]] = {}
    """Options for the environment's tools, by name. Naming a registered tool that the environment does not have adds it."""
    rewards: RewardRules = RewardRules.model_construct()
    """The rewards of episodes that reach a limit or fail."""
    timeouts: Timeouts = Timeouts.model_construct()
    """Timeouts for environments, samplers and clusters that hang."""

    _not_blank = field_validator("model", "system_prompt_file", mode="before")(not_blank)


class Settings(RolloutSettings):
    """All the settings of a training run."""

    name: str | None = None
    """A name to find the run by."""
    method: Method = "rl"
    """"rl" is reinforcement learning from rewards (GRPO-style). "sft" is supervised fine-tuning on the demonstrations in sft.data."""
    max_steps: Count = 100
    """The number of training steps, each on one batch. For "sft" the default is as many as sft.epochs needs."""
    group_size: Count = 8
    """Episodes (rollouts) per task. Their rewards are compared with each other to give advantages, as in GRPO."""
    groups_per_batch: Count = 4
    """Groups per step. A batch has groups_per_batch times group_size episodes."""
    num_tasks: Count | None = None
    """Train on only the first N tasks, or the first N rows of sft.data. Default: all."""
    learning_rate: Annotated[float, Field(gt=0)] = 1e-4
    """AdamW's peak learning rate. With lora_rank = 0 the default is 1e-6."""
    lora_rank: Annotated[int, Field(ge=0)] = 32
    """The rank of the LoRA adapter. 0 is full fine-tuning, which trains every weight."""
    lora_alpha: Annotated[int | float, Field(gt=0)] = 32
    """LoRA's alpha. The adapter's output is scaled by lora_alpha / lora_rank."""
    lora_targets: StringList = []
    """LoRA's target modules, by the ends of their names, such as q_proj. Default: the text model's linear layers and experts, but no router and not the LM head."""
    loss: str = "importance_sampling"
    """The policy-gradient loss: importance_sampling, ppo (the clipped loss of PPO and GRPO), cispo, gspo, or your own, as file.py:function. GRPO's clipping and advantage are ppo, with clip = [0.2, 0.2] and advantage = "normalized"."""
    advantage: str = "centered"
    """The advantage estimator: centered (Dr. GRPO), normalized (GRPO), leave_one_out (RLOO), or your own, as file.py:function."""
    credit: Literal["episode", "turn"] = "episode"
    """Credit assignment: "episode" gives all of an episode's turns one advantage, and "turn" gives each turn its own, from its discounted reward-to-go."""
    discount: Annotated[float, Field(ge=0, le=1)] = 1
    """The discount factor (gamma) of credit = "turn": a reward that comes N turns after a turn counts for it times discount to the power of N."""
    updates_per_batch: Count = 1
    """Split each batch of episodes into this many minibatches, and update the weights after each."""
    clip: tuple[Annotated[float, Field(ge=0, le=1)], Annotated[float, Field(ge=0)]] = (0.2, 0.28)
    """The clip range (epsilon low, high) of ppo, cispo and gspo: how far below and above 1 an importance ratio may go. The default loss does not clip. Default for cispo: 1, 4 (ratios from 0 to 5); for gspo: 3e-4, 4e-4."""
    kl_coefficient: Annotated[float, Field(ge=0)] = 0
    """The weight (beta) of the KL penalty, which keeps the policy near kl_reference."""
    kl_reference: Literal["base", "start"] = "base"
    """The reference policy of the KL penalty: "base" is the base model, and "start" is the weights that the run began with."""
    remove_constant_reward_groups: bool = True
    """Leave groups whose rewards are all equal out of the loss and its denominator."""
    refill: Annotated[int, Field(ge=0)] = 0
    """Dynamic sampling, as in DAPO: play up to this many extra groups per step, in place of groups without signal (all advantages 0)."""
    max_staleness: Annotated[int, Field(ge=0)] = 0
    """Asynchronous RL: how many steps sampling may run ahead of training, and so how many policy versions old a trained token may be. Above 0, a step does not wait for its slowest episode."""
    patience: Annotated[int, Field(ge=0)] = 32
    """Early stopping: end the run after this many groups in a row without signal (all advantages 0). 0 turns this off."""
    micro_batch_tokens: Count | None = None
    """Distinct tokens per forward and backward pass. A micro-batch that exceeds this number runs with gradient checkpointing. Default: 4096, or on a CPU 1024 (704 without fused layers)."""
    optimizer: Optimizer = Optimizer.model_construct()
    """AdamW, and the learning rate's schedule."""
    sft: Sft = Sft.model_construct()
    """Supervised fine-tuning (SFT): the demonstrations that method = "sft" learns from."""
    curriculum: CurriculumSettings = CurriculumSettings.model_construct()
    """Choosing tasks by whether they have had signal."""
    teacher: TeacherSettings = TeacherSettings.model_construct()
    """On-policy distillation from a teacher, which scores the policy's own tokens."""
    eval: Evaluation = Evaluation.model_construct()
    """Evaluation on held-out tasks."""
    checkpoints: Checkpointing = Checkpointing.model_construct()
    """Saving checkpoints, and starting from another run's weights."""
    wandb: Wandb = Wandb.model_construct()
    """Tracking with Weights & Biases."""
    tensorboard: TensorBoard = TensorBoard.model_construct()
    """Tracking with TensorBoard."""
    cluster: Cluster = Cluster.model_construct()
    """Distributed training with Ray, on several GPUs or machines."""

    _targets_not_blank = field_validator("lora_targets")(not_blank)

    @field_validator("name")
    @classmethod
    def _check_run_name(cls, name: str | None) -> str | None:
        if name is not None and not (re.fullmatch(r"\w[^/@]{0,99}", name) and name.isprintable()):
            raise ValueError("must start with a letter or a digit, and have up to 100 characters, none of them / or @")
        return name

    @field_validator(*BUILT_IN_FUNCTIONS)
    @classmethod
    def _check_function_name(cls, name: str, info: ValidationInfo) -> str:
        built_in = BUILT_IN_FUNCTIONS[info.field_name or ""]
        if name not in built_in and not re.fullmatch(rf"(.+\.py|{FROM_PYTHON}):\w+", name):
            problem = f'"{name}" is not one of {", ".join(built_in)}, or a file.py:function'
            if name.lower() == "grpo":
                problem += '. For GRPO, set loss = "ppo", clip = [0.2, 0.2] and advantage = "normalized"'
            raise ValueError(problem)
        return name

    @property
    def own_functions(self) -> dict[str, str]:
        """The keys among `loss` and `advantage` that name a user's own function, each with its file.py:function."""
        chosen = {key: getattr(self, key) for key in BUILT_IN_FUNCTIONS}
        return {key: name for key, name in chosen.items() if name not in BUILT_IN_FUNCTIONS[key]}

    @property
    def start_is_kl_reference(self) -> bool:
        """Whether a KL penalty compares the policy with the weights that the run began with."""
        return self.kl_reference == "start" and self.kl_coefficient > 0

    @property
    def env_ids(self) -> list[str]:
        """The ids of the training environments, and then of the evaluation environments."""
        training_ids = [ref.id for ref in self.env]
        return [*training_ids, *self.eval.env]

    def with_envs(self, ids: Mapping[str, str]) -> Self:
        """A copy in which each environment id that is a key of `ids` is replaced by its value."""
        training_envs = [ref.model_copy(update={"id": ids.get(ref.id, ref.id)}) for ref in self.env]
        changes: dict[str, Any] = {"env": training_envs}
        if self.eval.env:
            eval_ids = [ids.get(env_id, env_id) for env_id in self.eval.env]
            changes["eval"] = self.eval.model_copy(update={"env": eval_ids})
        return self.model_copy(update=changes)

    def check_trainable(self) -> None:
        """Raise an `InputError` if the settings, though each is valid, cannot be used together for training."""
        if self.method == "sft" and not self.sft.data:
            raise InputError('method = "sft" needs sft.data, a file of demonstrations')
        if self.method == "rl" and self.sampling.temperature == 0:
            raise InputError(
                "sampling.temperature must be above 0 for training: at 0 a group's episodes are all the same"
            )
        if self.method == "rl" and self.group_size == 1:
            raise InputError(
                "group_size must be at least 2 for training: an episode is judged against the rest of its group"
            )
        self._check_rl_methods()
        if self.sampling.url and not self.lora_rank:
            raise InputError("sampling.url needs a lora_rank above 0: vLLM is sent adapters, not whole models")
        if self.lora_targets and not self.lora_rank:
            raise InputError("lora_targets needs a lora_rank above 0: at 0 every weight is trained")
        if not self.cluster.address and self.cluster.model_dump() != Cluster().model_dump():
            raise InputError('[cluster] needs an address: "local" starts a Ray on this machine')
        if (self.cluster.address or "").startswith("ray://"):
            raise InputError('cluster.address: Ray Client is not supported; train on one of its nodes, with "auto"')

    def _check_rl_methods(self) -> None:
        """Raise if credit for each turn, a curriculum or a teacher cannot work with the other settings."""
        by_token = {'credit = "turn"': self.credit == "turn", "[teacher]": bool(self.teacher.effective_weight)}
        for name, is_used in (by_token | {"[curriculum]": self.curriculum.enabled}).items():
            if is_used and self.method == "sft":
                raise InputError(f'{name} is for reinforcement learning, and does nothing with method = "sft"')
            if by_token.get(name) and self.loss in EPISODE_LEVEL_LOSSES:
                raise InputError(f"{name} gives an episode several advantages, and {self.loss} takes only one")
        if self.credit == "turn" and self.advantage not in ("centered", "leave_one_out"):
            raise InputError('credit = "turn" has its own baselines: advantage must be "centered" or "leave_one_out"')
        if self.credit != "turn" and self.discount != 1:
            raise InputError('discount needs credit = "turn": without it, every turn has the whole episode\'s reward')
        if self.teacher.url and self.teacher.url.rstrip("/") == (self.sampling.url or "").rstrip("/"):
            raise InputError(
                "teacher.url must be another server than sampling.url: vLLM can crash if it is asked to score a prompt "
                "while it serves adapters"
            )
        if self.teacher.is_only_starting_weights and self.show_examples:
            raise InputError(
                "the teacher would be the student itself: set teacher.model or teacher.url, or show_examples = false"
            )

    def warnings(self) -> list[str]:
        """What is valid in these settings, but probably a mistake."""
        warnings = []
        if self.learning_rate > 1:
            warnings.append(
                f"learning_rate = {self.learning_rate:g} is above 1, and will probably wreck the model. "
                "Usual values are from 1e-6 to 1e-3"
            )
        # An empty value is the only way for a flag to undo a file's, but it is also what an unset shell variable gives.
        if self.checkpoints.start_from == "":
            warnings.append("checkpoints.start_from is empty, so the run starts from the model's own weights")
        if self.method == "rl" and self.sft.data:
            warnings.append('sft.data is not used: for that, set method = "sft"')
        if self.method == "rl" and self.loss == "importance_sampling" and self.clip != Settings().clip:
            warnings.append('clip does nothing with loss = "importance_sampling": for clipping, set loss = "ppo"')
        if not self.curriculum.enabled and self.curriculum.explore != CurriculumSettings().explore:
            warnings.append("curriculum.explore does nothing without curriculum.enabled = true")
        wandb = self.wandb.model_dump().values()
        if "" in wandb and not any(wandb):
            warnings.append("The keys of [wandb] are empty, so the run is not tracked")
        return warnings

    def as_values(self) -> dict[str, Any]:
        """The settings as JSON values, defaults included.

        [eval] has only the keys that were set explicitly, because setting any of them asks for an evaluation.
        """
        explicit_eval = self.eval.model_dump(mode="json", exclude_none=True, exclude_unset=True)
        return self.model_dump(mode="json", exclude_none=True) | {"eval": explicit_eval}

    def as_toml(self) -> str:
        try:
            return tomli_w.dumps(self.as_values())
        except (TypeError, ValueError) as error:
            raise InputError(f"settings can hold only what TOML can: {error}") from None

    def with_dependent_defaults(self) -> Self:
        """The settings with the defaults that depend on other keys filled in."""
        defaults: dict[str, Any] = {}
        if self.lora_rank == 0:
            defaults["learning_rate"] = _FULL_FINE_TUNING_LEARNING_RATE
        if self.loss in _DEFAULT_CLIP_RANGES:
            defaults["clip"] = _DEFAULT_CLIP_RANGES[self.loss]
        unset = {key: value for key, value in defaults.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)
