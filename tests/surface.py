"""All that a user's program can depend on, and the reference page. Run this file to write both anew."""

import inspect
import json
from pathlib import Path

import gymnasium

import rollyard
from rollyard.base.validation import nested_model
from rollyard.cli.app import app
from rollyard.config import Settings
from rollyard.env.folder import Manifest
from rollyard.env.tools import registry
from rollyard.server.app import build_api
from rollyard.server.monitoring import ServerMetrics
from rollyard.tuning import agents, gym
from rollyard.tuning.plan import TuneFile

PINNED = Path(__file__).parent / "data/surface.txt"
REFERENCE = Path(__file__).parents[1] / "docs/reference.md"


def commands(group=app, prefix=""):
    """Each command's full name, its object and its arguments."""
    for name in group:
        if name.startswith("-"):
            continue
        command = group[name]
        subcommands = list(commands(command, f"{prefix}{name} "))
        if subcommands:
            yield from subcommands
        else:
            arguments = command.assemble_argument_collection(
                default_parameter=app.default_parameter, parse_docstring=True
            )
            yield prefix + name, command, [argument for argument in arguments if argument.show]


def keys(table, prefix=""):
    for key, field in table.model_fields.items():
        inner = nested_model(table, key)
        yield from keys(inner, f"{prefix}{key}.") if inner else [(prefix + key, field)]


def surface():
    """A line for each name, with its arguments or its fields."""

    def signature(function):
        bare = [
            parameter.replace(annotation=parameter.empty, default=parameter.empty)
            for parameter in inspect.signature(function).parameters.values()
        ]
        return str(inspect.Signature(bare))

    for name in rollyard.__all__:
        value = getattr(rollyard, name)
        yield f"python {name}" + (
            "" if inspect.isclass(value) and (issubclass(value, Exception) or name == "Episode") else signature(value)
        )
        for member, inner in vars(value).items() if inspect.isclass(value) else ():
            if not member.startswith("_") and (inspect.isfunction(inner) or isinstance(inner, property)):
                yield f"python {name}.{member}" + (signature(inner) if inspect.isfunction(inner) else "")
    for name, _, arguments in commands():
        yield f"command {name}: " + " ".join(word for each in arguments for word in each.names)
    for kind, table in {"train.toml": Settings, "environment.toml": Manifest, "tune.toml": TuneFile}.items():
        yield from (f"{kind} {key}" for key, _ in keys(table))
    schema = build_api(ServerMetrics()).openapi()
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            yield f"route {method.upper()} {path} " + " ".join(
                each["name"] for each in route.get("parameters", ()) if each["in"] == "query"
            )
    for name, body in schema["components"]["schemas"].items():
        if not name.startswith("Page"):
            yield f"json {name}: " + " ".join(body.get("properties", ()))
    for group in (registry.ENTRY_POINT_GROUP, agents.ENTRY_POINT_GROUP):
        yield f"entry points {group}"
    for id, spec in gymnasium.registry.items():
        if str(spec.entry_point).startswith("rollyard."):
            yield f"gymnasium {gym.__name__}:{id}"


def reference():
    def cell(text):
        return " ".join(str(text or "").split()).replace("|", "\\|")

    lines = [
        "# Reference",
        "",
        "`.venv/bin/python tests/surface.py` writes this page from the code. `--help` has each flag's meaning.",
        "",
    ]
    lines += ["## Commands", "", "| `rollyard` | Does | Flags |", "|---|---|---|"]
    for name, command, arguments in commands():
        is_setting = [
            any(group.name == "Settings" for group in each.parameter.group or () if not isinstance(group, str))
            for each in arguments
        ]
        own = [each for each, setting in zip(arguments, is_setting, strict=True) if not setting]
        flags = [f"`{each.name}`" for each in own if each.name.startswith("-")]
        if any(is_setting):
            flags.append("and settings")
        usage = " ".join([name, *(each.name for each in own if not each.name.startswith("-"))])
        lines.append(
            f"| `{usage}` | {cell(inspect.getdoc(command.default_command).partition(chr(10))[0])} | {', '.join(flags)} |"
        )
    lines += [
        "",
        "Exit status: 0 done, 1 failed or found a fault, 2 bad usage or input, 130 interrupted. With `-o json`, stdout holds one",
    ]
    lines += ["JSON value and nothing else. `rollyard --install-completion` sets up your shell.", "", "## Settings", ""]
    lines += [
        "The keys of `train.toml`. Each is also a flag: `eval.every` is `--eval.every`.",
        "",
        "| Key | Default | Meaning |",
        "|---|---|---|",
    ]
    for key, field in keys(Settings):
        default = "" if field.is_required() or field.default in (None, [], {}) else f"`{json.dumps(field.default)}`"
        lines.append(f"| `{key}` | {default} | {cell(field.description)} |")
    return "\n".join(lines) + "\n\n" + VARIABLES


VARIABLES = """\
## Variables

| Variable | Holds |
|---|---|
| `ROLLYARD_HOME` | Where [state](storage.md) lives |
| `ROLLYARD_URL`, `ROLLYARD_TOKEN` | A [server](server.md) to work on, and its token |
| `ROLLYARD_DATABASE_URL` | [PostgreSQL](server.md#the-database), in place of SQLite |
| `ROLLYARD_SECRET_PROJECT__NAME` | A version's [secret](server.md#secrets) |
| `ROLLYARD_API_KEY` | The key that [`serve`](agents.md#serving-a-policy) and [`tinker`](tinker.md) ask for |
| `ROLLYARD_SANDBOX`, `ROLLYARD_SANDBOX_IMAGE`, `ROLLYARD_SANDBOX_TOKEN` | Where [sandboxes](sandboxes.md) are made |
| `ROLLYARD_SANDBOX_ALLOW_ROOT` | At 1, lets a broker or a version make [a Harbor task's container](importing.md#a-tasks-isolation) |
| `HF_TOKEN`, `OPENAI_API_KEY`, `VLLM_API_KEY`, `WANDB_API_KEY` | Keys for gated models, `eval --base-url`, vLLM servers and W&B |
"""

if __name__ == "__main__":
    PINNED.write_text("".join(f"{line.rstrip()}\n" for line in surface()))
    REFERENCE.write_text(reference())
