"""`pyproject.toml` declares every package that the source imports, and a command imports only those that it uses."""

import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import folders
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from paths import ROOT

VERIFIERS_DRIVER = ROOT / "src/rollyard/env/verifiers/driver.py"
"""It runs only in a sandbox, which has verifiers' packages and not Rollyard's."""


def imported_modules():
    """The top-level names of the modules that the source imports, lazily or not."""
    names = set()
    for file in set((ROOT / "src").rglob("*.py")) - {VERIFIERS_DRIVER}:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names}


@pytest.mark.slow
def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for extra, lines in project["optional-dependencies"].items() if extra != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in [*project["dependencies"], *extras]}
    distributions = packages_distributions()
    undeclared = [
        module
        for module in imported_modules() - sys.stdlib_module_names - {"rollyard"}
        if declared.isdisjoint(map(canonicalize_name, distributions.get(module, [module])))
    ]
    assert undeclared == []


FOR_ONE_FEATURE = {
    *("bm25s", "fastapi", "gymnasium", "httpx2", "mcp", "optuna", "prometheus_client", "psycopg", "pyarrow", "pygal"),
    *("pyrage", "ray", "scipy", "simpleeval", "starlette", "tensorboard", "tinker", "uvicorn", "wandb", "websockets"),
}
PRINT_IMPORTS = """
import builtins, sys

imported = set()

def record(name, variables=None, *arguments, original=builtins.__import__, **keywords):
    if (variables or {}).get("__name__", "").startswith("rollyard"):
        imported.add(name.partition(".")[0])
    return original(name, variables, *arguments, **keywords)

builtins.__import__ = record
from rollyard.cli.app import run
assert run(sys.argv[1:]) == 0
print(*imported)
"""


def imported_by_command(*arguments):
    """The packages that Rollyard's own modules import during a command. transformers imports more, if they are there."""
    output = subprocess.check_output([sys.executable, "-c", PRINT_IMPORTS, *map(str, arguments)], text=True)
    return set(output.splitlines()[-1].split())


def test_help_imports_nothing_that_is_slow_to_import():
    imported = imported_by_command("--help")
    assert "cyclopts" in imported
    assert imported & {*FOR_ONE_FEATURE, "alembic", "numpy", "sqlalchemy", "torch", "transformers"} == set()


@pytest.mark.slow
def test_a_plain_run_imports_no_other_features_packages(tmp_path, tiny_model):
    imported = imported_by_command("train", folders.letters(tmp_path / "letters", tiny_model), "--max-steps", 1)
    assert imported & {*FOR_ONE_FEATURE, "torch"} == {"torch", "scipy"}  # which gives the intervals of its reports
