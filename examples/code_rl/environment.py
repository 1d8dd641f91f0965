"""Write a function, try it with the python tool, and be graded by hidden tests."""

import gzip
import json
import re
import textwrap
from pathlib import Path

from grading import Grader

from rollyard import Environment, Episode, Limits, Score, Tool

HERE = Path(__file__).parent
ASK = "Complete this function. Reply with the whole function in a code block.\n\n```python\n{}\n```"


def read_tasks(path: Path) -> list[dict]:
    """Rows in HumanEval's or MBPP's format, as JSON Lines or as one JSON list."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        text = file.read().strip()
    rows = json.loads(text) if text.startswith("[") else [json.loads(line) for line in text.split("\n") if line.strip()]
    return [from_mbpp(row) if "test_list" in row else from_humaneval(row) for row in rows]


def from_humaneval(row: dict) -> dict:
    return {
        "prompt": ASK.format(row["prompt"].strip()),
        "name": row["entry_point"],
        "stub": row["prompt"],
        "reference": row["prompt"] + row["canonical_solution"],
        "tests": f"{row['test']}\ncheck(candidate)",
    }


def from_mbpp(row: dict) -> dict:
    """The prompt shows the first test, as nothing else there gives the function's name."""
    first = row["test_list"][0]
    defined = re.findall(r"(?m)^(?:def +|(?=\w+ *=))(\w+)", row["code"])
    # If none is called, grading will say so and drop the task.
    name = next((name for name in reversed(defined) if re.search(rf"\b{name}\s*\(", first)), "unknown")
    setup = [*row.get("test_imports", []), row.get("test_setup_code", "")]
    return {
        "prompt": f"{row.get('text') or row['prompt']} Reply with the function in a code block. For example:\n{first}",
        "name": name,
        "stub": "",
        "reference": row["code"],
        "tests": "\n".join([*setup, f"{name} = candidate", *row["test_list"]]),
    }


def submitted(episode: Episode) -> list[str]:
    """The scripts to run: the stub, with its imports, and the last code block that defines the function."""
    stub, defines = episode.task["stub"], re.compile(rf"\bdef {episode.task['name']}\(").search
    blocks = re.findall(r"```[^\n`]*\n(.*?)```", episode.reply, flags=re.DOTALL) or [episode.reply]
    code = next(filter(defines, reversed(blocks)), blocks[-1])
    is_body = not defines(code) and code.lstrip("\n").startswith((" ", "\t"))
    return [f"{stub}\n{code}"] if is_body else [stub, textwrap.dedent(code)]


def example() -> list[dict]:
    stub = 'def double(n):\n    """Return twice n."""'
    code = "def double(n):\n    return 2 * n"
    return [
        {"role": "user", "content": ASK.format(stub)},
        {"role": "assistant", "tool_calls": [{"name": "python", "arguments": {"code": f"{code}\nprint(double(4))"}}]},
        {"role": "tool", "content": "8\n"},
        {"role": "assistant", "content": f"```python\n{code}\n```"},
    ]


def env(tasks_file: str | None = None, eval_tasks_file: str | None = None, timeout: float = 10) -> Environment:
    grader = Grader(timeout)

    async def passed(episode: Episode) -> Score:
        return await grader.grade(episode.task, submitted(episode))

    if not tasks_file:
        tasks_file, eval_tasks_file = HERE / "tasks.jsonl", eval_tasks_file or HERE / "eval_tasks.jsonl"
    return Environment(
        tasks=read_tasks(Path(tasks_file)),
        eval_tasks=read_tasks(Path(eval_tasks_file)) if eval_tasks_file else None,
        examples=example(),
        tools=[Tool("python", timeout=timeout, max_output=2000)],
        rewards=[passed],
        limits=Limits(turns=3),
    )
