"""Running a Harbor task's two scripts: its tests, which write the reward, and its reference solution."""

import json
import math
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rollyard.env.harbor.containers import verifier_sandbox
from rollyard.env.harbor.task_toml import Artifact
from rollyard.env.harbor.tasks import HarborTask, reading_task_files, with_defaults
from rollyard.env.sandbox import folders
from rollyard.env.sandbox.client import ExecutionResult, GuestClient
from rollyard.env.sandbox.sandbox import Sandbox
from rollyard.errors import RollyardError
from rollyard.records import Score

_VERIFIER_LOGS = "/logs/verifier"
_TEST_OUTPUT = f"{_VERIFIER_LOGS}/test-stdout.txt"
_MAX_ARTIFACT_BYTES = 256 << 20
_SHOWN_CHARACTERS = 600
_DEFAULT_SOLUTION_SECONDS = 900


async def verify(task: HarborTask, sandbox: Sandbox, *, allow_network: bool) -> Score:
    """Run the task's tests on what the agent has done in `sandbox`, and return the reward that they write.

    Where Harbor would report an error, this gives 0, since the model can cause any of them to escape a low score.
    """
    separate = verifier_sandbox(task, allow_network=allow_network) if task.toml.verifier.is_separate else None
    try:
        if not separate:
            return await sandbox.guest.call(_run_tests, task, sandbox.guest)
        async with separate:
            for path in _artifact_paths(task):
                with suppress(FileNotFoundError):  # the tests will say what is missing
                    parts = await sandbox.guest.call(sandbox.guest.pack, path, _MAX_ARTIFACT_BYTES)
                    await separate.guest.call(separate.guest.unpack, parts, path)
            return await separate.guest.call(_run_tests, task, separate.guest)
    except OSError as error:
        return Score(0, f"the tests could not be set up: {error}")


def solve(task: HarborTask, guest: GuestClient) -> None:
    """Run the task's reference solution, on the sandbox's thread."""
    if not (task.folder / "solution/solve.sh").is_file():
        raise NotImplementedError
    _replace_folder(guest, task.folder / "solution", "/solution")
    variables = {"DEBIAN_FRONTEND": "noninteractive", **task.toml.solution.env}
    timeout = task.toml.agent.timeout_sec or _DEFAULT_SOLUTION_SECONDS
    if _run_script(guest, "/solution/solve.sh", variables, "/logs/agent/oracle.txt", timeout).timed_out:
        raise RollyardError(f"solve.sh took more than {timeout:g} s")


def _artifact_paths(task: HarborTask) -> list[str]:
    declared = [item.source if isinstance(item, Artifact) else item for item in task.toml.artifacts]
    return ["/logs/artifacts", *(path.rstrip("/") for path in declared)]


def _run_tests(task: HarborTask, guest: GuestClient) -> Score:
    _replace_folder(guest, None, _VERIFIER_LOGS)
    if not task.tests_are_in_image:
        _replace_folder(guest, task.folder / "tests", "/tests")
    verifier = task.toml.verifier
    result = _run_script(guest, "/tests/test.sh", verifier.env, _TEST_OUTPUT, verifier.timeout_sec)
    output = result.output
    with suppress(OSError):
        output = guest.read(_TEST_OUTPUT).decode(errors="replace") + output
    ending = output.strip()[-_SHOWN_CHARACTERS:]
    if result.timed_out:
        return Score(0, ending)
    try:
        return Score(_read_reward(guest), ending)
    except ValueError as error:
        return Score(0, f"{error}\n{ending}".strip())


def _replace_folder(guest: GuestClient, source: Path | None, path: str) -> None:
    """Empty a folder of whatever the model has put there, and copy `source` into it."""
    guest.unpack([{"entries": [], "payload": b""}], path)  # makes the folder, if it has been removed
    guest.remove(path)
    if not source:
        return
    with reading_task_files():
        parts = folders.pack(source, guest.spec.disk, follow_outer_links=True)
    guest.unpack(parts, path)


def _run_script(
    guest: GuestClient, script: str, variables: Mapping[str, str], log: str, timeout: float
) -> ExecutionResult:
    assignments = [f"{name}={value}" for name, value in with_defaults(variables).items()]
    return guest.run(f"chmod +x {script}; {shlex.join(['env', *assignments, script])} > {log} 2>&1", timeout)


def _read_reward(guest: GuestClient) -> float:
    """The number in reward.json, or else in reward.txt. Raises `ValueError`, which says why, if there is none."""
    names = guest.names_in(_VERIFIER_LOGS)
    name = next((name for name in ("reward.json", "reward.txt") if name in names), None)
    if not name:
        raise ValueError(f"test.sh wrote no reward in {_VERIFIER_LOGS}")
    text = guest.read(f"{_VERIFIER_LOGS}/{name}").decode(errors="replace")
    with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        value = json.loads(text) if name == "reward.json" else text
        if isinstance(value, dict):
            value = next(iter(value.values())) if len(value) == 1 else value["reward"]
        if math.isfinite(float(value)):
            return float(value)
    raise ValueError(f'{name} must hold one finite number, or one under the key "reward", but holds {text[:100]!r}')
