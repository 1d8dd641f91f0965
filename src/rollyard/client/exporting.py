"""Exporting a checkpoint as a folder that plain peft or transformers can load, with a model card."""

import json
import logging
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import tomli_w

from rollyard.config import ADAPTER_CONFIG
from rollyard.control import results, runs, versions
from rollyard.control.names import as_version, checkpoint_name
from rollyard.control.operation import ControlPlane, threaded
from rollyard.errors import Forbidden, InputError, NotFound, RollyardError
from rollyard.jobs import prompting
from rollyard.records import Message, Run
from rollyard.store.episodes import is_evaluation
from rollyard.store.prompting import write_export
from rollyard.store.runs import RECORD_DAMAGED
from rollyard.store.verification import OPTIMIZER, PROGRESS, TO_LOAD, damage_to, describe, inspect_checkpoint, refusal

log = logging.getLogger(__name__)


async def export(control: ControlPlane, name: str, target: Path, *, merge: bool) -> Path:
    """Write the checkpoint `name` (RUN, RUN@STEP or RUN@best) to `target`, and return the resolved path.

    Files are staged in a hidden folder, and moved into place only once all are ready.
    """
    target = await threaded(_require_empty_folder)(target)
    reference, step = checkpoint_name(name)
    run = await control.call(runs.get_run, reference)
    checkpoint = await control.call(results.get_checkpoint, run.id, step)
    if run.reason == RECORD_DAMAGED:
        log.warning("%s", run.reason)
    settings = await prompting.settings_of_run(control, run.id)
    trained = await prompting.of_run(control, run.id, settings)
    digests = {env: await _describe_digest(control, env) for env in run.envs}
    preamble = await read_preamble(control, run, checkpoint.step)
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target, prefix=".partial-") as scratch:
        folder = Path(scratch, "checkpoint")
        await download(control, run.id, checkpoint, folder)
        is_adapter = ADAPTER_CONFIG in checkpoint.files
        if merge and is_adapter:
            merged = Path(scratch, "merged")
            await threaded(_merge)(folder, merged)
            folder = merged
        await threaded(write_export)(folder, trained, preamble)
        card = _model_card(run, checkpoint.step, settings, digests, preamble, is_adapter=is_adapter and not merge)
        (folder / "README.md").write_text(card, encoding="utf-8")
        for file in folder.iterdir():
            file.rename(target / file.name)
    return target


async def download(control: ControlPlane, run: str, checkpoint: results.Checkpoint, folder: Path) -> None:
    """Copy a checkpoint's weights and tokenizer into `folder`, and verify the copy against its checksums."""
    if checkpoint.damaged:
        log.warning("The checkpoint of step %d cannot be resumed: %s", checkpoint.step, describe(checkpoint.damaged))
    folder.mkdir(parents=True, exist_ok=True)
    for name, size in checkpoint.files.items():
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise RollyardError(f"the server named a file outside the checkpoint: {name}")
        if name == OPTIMIZER or name in checkpoint.damaged:
            continue
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            while file.tell() < size:
                chunk = await control.call(results.read_checkpoint_file, run, str(checkpoint.step), name, file.tell())
                if not chunk:
                    raise RollyardError(f"the checkpoint's {name} is shorter than its listed size")
                file.write(chunk)

    inspection = await threaded(inspect_checkpoint)(folder, thorough=True)
    if damage := damage_to(TO_LOAD, inspection.damage):
        listed = await control.call(results.list_checkpoints, run)
        whole_steps = [other.step for other in listed if not damage_to(TO_LOAD, other.damaged)]
        raise refusal(run, checkpoint.step, damage, whole_steps)
    (folder / PROGRESS).unlink(missing_ok=True)


async def read_preamble(control: ControlPlane, run: Run, step: int) -> list[Message]:
    """Return the system prompt and examples that came before every task of a run.

    The result is empty if they differed between tasks, if an RL run had several environments, or if they are lost.
    """
    try:
        return await _find_preamble(control, run, step)
    except RollyardError as error:
        log.warning("The run's system prompt and examples are not known: %s", error)
        return []


async def _find_preamble(control: ControlPlane, run: Run, step: int) -> list[Message]:
    if run.method == "sft":
        progress = await control.call(results.read_checkpoint_file, run.id, str(step), PROGRESS)
        return list(json.loads(progress).get("preamble", []))
    if len(run.envs) != 1:
        return []
    page = await control.call(results.list_episodes, run.id, step=step)
    for damage in page.damaged:
        log.warning("%s", damage)
    training_episodes = [episode for episode in page.items if not is_evaluation(episode["id"]) and episode["turns"]]
    preambles: list[list[Message]] = [episode["messages"][: episode["preamble"]] for episode in training_episodes]
    if preambles and all(preamble == preambles[0] for preamble in preambles):
        return preambles[0]
    return []


def _require_empty_folder(target: Path) -> Path:
    target = target.expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is not an empty folder: name a new one")
    return target


def _merge(adapter: Path, target: Path) -> None:
    from rollyard.engine.model.loading import merge

    merge(adapter, target)


async def _describe_digest(control: ControlPlane, env: str) -> str:
    """The digest of an environment's content, or the reason that there is none, for the model card."""
    name = as_version(env)
    if not name:
        return "not a deployed version, so its content is not on record"
    try:
        version = await control.call(versions.get_version, *name)
    except (NotFound, Forbidden):
        return "no longer to be found"
    return f"SHA-256 {version.digest}"


def _model_card(
    run: Run,
    step: int,
    settings: Mapping[str, Any],
    digests: Mapping[str, str],
    preamble: list[Message],
    *,
    is_adapter: bool,
) -> str:
    """The text of the export's README.md."""
    kind = "A LoRA adapter" if is_adapter else "A model"
    method = "supervised fine-tuning" if run.method == "sft" else "reinforcement learning"
    sections = [
        _front_matter(run.model, is_adapter=is_adapter),
        f"# Run {run.id}, step {step}",
        f"{kind} trained by {method} with Rollyard.",
    ]
    if digests:
        digest_lines = [f"{env}: {digest}" for env, digest in digests.items()]
        sections += ["## Environments", _code_block("\n".join(digest_lines))]
    if score_lines := _held_out_scores(run, step):
        sections += ["## Held-out tasks", _code_block("\n".join(score_lines))]
    if preamble:
        sections += [
            "## Prompt",
            "In training, these messages came before every task. Without them the model may do far worse.",
            _code_block(json.dumps(preamble, indent=2, ensure_ascii=False), "json"),
        ]
    if settings:
        sections += ["## Settings", _code_block(tomli_w.dumps(settings).strip(), "toml")]
    return "\n\n".join(sections) + "\n"


def _front_matter(base_model: str, *, is_adapter: bool) -> str:
    """The YAML header that the Hugging Face Hub reads."""
    lines = ["---"]
    if not Path(base_model).is_absolute():  # the Hub rejects a card whose base_model is not one of its ids
        lines.append(f"base_model: {json.dumps(base_model)}")
    library = "peft" if is_adapter else "transformers"
    lines += [f"library_name: {library}", "tags: [rollyard]", "---"]
    return "\n".join(lines)


def _held_out_scores(run: Run, step: int) -> list[str]:
    """A line for each held-out reward and loss, before training and at `step`."""
    reports = [report for report in run.evals if report.step in (0, step)]
    rewards = [
        f"step {report.step}, {report.env}: reward {report.reward:.3f} over {report.episodes} episodes"
        for report in reports
        if report.reward is not None
    ]
    losses = [
        f"step {report.step}, {report.env}: loss {report.loss:.4f}" for report in reports if report.loss is not None
    ]
    return rewards + losses


def _code_block(text: str, language: str = "") -> str:
    """Wrap text in a Markdown fence that is longer than any run of backticks inside it."""
    longest_run = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text}\n{fence}"
