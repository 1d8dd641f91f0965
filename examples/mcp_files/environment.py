"""Chores in a folder, done through an MCP server and judged by what the folder holds at the end."""

import random
import sys

from rollyard import MCP, Environment, Episode, Limits

WORDS = [
    "apple",
    "budget",
    "cloud",
    "draft",
    "garden",
    "letter",
    "menu",
    "photos",
    "report",
    "travel",
    "violin",
    "winter",
]


def chore(seed: str) -> dict:
    rng = random.Random(seed)
    old, new, other, text = rng.sample(WORDS, 4)
    before = {f"{old}.txt": "Keep this.", f"{other}.txt": "And this."}
    if rng.random() < 0.5:
        prompt, after = f"Rename {old}.txt to {new}.txt.", {f"{new}.txt": "Keep this.", f"{other}.txt": "And this."}
    else:
        prompt, after = f"Write {text} in {new}.txt.", before | {f"{new}.txt": text}
    return {"prompt": prompt, "before": before, "after": after}


def example(request: str, name: str, arguments: dict, result: str) -> list[dict]:
    return [
        {"role": "user", "content": request},
        {"role": "assistant", "tool_calls": [{"name": name, "arguments": arguments}]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": "Done."},
    ]


def env(command: list[str] | None = None) -> Environment:
    files = MCP(
        command=command or [sys.executable, "server.py", "{dir}"], tools=["write_file", "move_file"], per_episode=True
    )

    class Folder:
        def reset(self, episode: Episode) -> None:
            for name, text in episode.task["before"].items():
                (files.folder(episode) / name).write_text(text, encoding="utf-8")

    def done(episode: Episode) -> bool:
        """What the model says it did counts for nothing, and neither may anything else have changed."""
        folder = files.folder(episode)
        found = (file for file in folder.rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_text("utf-8").strip() for file in found} == episode.task[
            "after"
        ]

    return Environment(
        tasks=lambda index: chore(f"train {index}"),
        eval_tasks=[chore(f"eval {index}") for index in range(16)],
        examples=[
            *example(
                "Write hello in note.txt.", "write_file", {"path": "note.txt", "content": "hello"}, "Wrote note.txt"
            ),
            *example(
                "Rename a.txt to b.txt.",
                "move_file",
                {"source": "a.txt", "destination": "b.txt"},
                "Moved a.txt to b.txt",
            ),
        ],
        tools=[files],
        world=Folder,
        rewards=[done],
        limits=Limits(turns=3),
    )
