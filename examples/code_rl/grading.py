"""Grading in which the submitted code never meets the tests.

Code that shares a process with its tests can exit early, print their success marker, read the expected answers, or
return an object that equals everything. So it takes three sandboxes:

1. The tests run on the reference solution, which shows what arguments they call it with.
2. The submitted function is called with those arguments. All that it can hand back is plain data.
3. The tests run again, on a stand-in that replays those answers. Only this sandbox's verdict counts.
"""

import json
from pathlib import Path

from rollyard import Sandbox, Score

HARNESS = Path(__file__).with_name("harness.py").read_text(encoding="utf-8")


class Grader:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.arguments: dict[tuple[str, str], str] = {}

    async def grade(self, task: dict, scripts: list[str]) -> Score:
        known = {key: task[key] for key in ("name", "reference", "tests")}
        key = task["reference"], task["tests"]
        if key not in self.arguments:
            recorded = await self.stage("record", known)
            if not recorded.ok:  # the task's fault, so raise: the episode is dropped, not scored 0
                raise ValueError(f"{task['name']} cannot be graded: {last_line(recorded.stderr)}")
            self.arguments[key] = recorded.stdout

        answered = await self.stage("answer", {"name": task["name"], "scripts": scripts, "calls": self.arguments[key]})
        if not answered.ok:
            return Score(0, last_line(answered.stderr) or f"exit status {answered.exit_code}")
        checked = await self.stage("check", known | {"calls": self.arguments[key], "answers": answered.stdout})
        return Score(checked.ok, last_line(checked.stderr))

    async def stage(self, name: str, given: dict):
        async with Sandbox() as box:
            return await box.python(HARNESS, stdin=json.dumps({"stage": name, **given}), timeout=self.timeout)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]
