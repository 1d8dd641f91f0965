"""The commands for deployed environments: `deploy`, `envs` and `leases`."""

import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from rollyard.cli.options import Force, Output, client, confirm
from rollyard.cli.terminal import print_fields, print_json, print_table, say

envs = App(name="envs", help="List, show and delete deployed environments.", sort_key=6)
leases = App(name="leases", help="List and release the sessions that are leased.", sort_key=7)

Env = Annotated[str, Parameter(name="ENV", help="project/name, or one version of it: project/name@3.")]


def deploy(
    folder: Annotated[Path, Parameter(name="ENV")] = Path(), /, *, project: str | None = None, output: Output = "table"
) -> None:
    """Store an environment's folder as its next version, once it has started in a sandbox.

    Args:
        folder: The environment's folder.
        project: Default: the one that it was last deployed to, or else "default".
    """
    with client() as rollyard:
        deployed = rollyard.deploy(folder, project=project)
    if output == "json":
        return print_json(deployed)
    say(f"{'Deployed' if deployed.changed else 'Unchanged:'} {deployed} ({deployed.digest[:12]}). To train on it:")
    here = folder.resolve() == Path.cwd().resolve()
    return say(f"  {f'cd {shlex.quote(str(folder))} && ' * (not here)}rollyard train {deployed}")


@envs.command(name="list")
def list_environments(*, project: str | None = None, output: Output = "table") -> None:
    """List the environments, each with its latest version.

    Args:
        project: Only this project's.
    """
    found = client().environments(project=project)
    if output == "json":
        return print_json(found)
    rows = ([f"{each.project}/{each.name}", each.version, each.digest[:12], each.created] for each in found)
    return print_table(
        ["environment", "version", "digest", "deployed"], rows, empty="None yet: `rollyard deploy` makes one."
    )


@envs.command
def show(env: Env, /, *, output: Output = "table") -> None:
    """Show a version, the environment's other versions, and the runs that trained on them."""
    with client() as rollyard:
        version, versions = rollyard.version(env), rollyard.versions(env)
        runs = rollyard.runs(env=f"{version.project}/{version.name}")
    if output == "json":
        return print_json(vars(version) | {"versions": versions, "runs": [run.id for run in runs]})
    manifest = version.manifest | {"name": str(version), "memory": f"{version.manifest['memory'] >> 20} MiB"}
    print_fields(manifest | {"packages": version.packages, "digest": version.digest})
    say("")
    rows = (
        [each.version, each.digest[:12], each.created, " ".join(run.id for run in runs if str(each) in run.envs)]
        for each in versions
    )
    return print_table(["version", "digest", "deployed", "runs"], rows)


@envs.command
def delete(env: Env, /, *, force: Force = False, output: Output = "table") -> None:
    """Delete a version or, with no @number, all of an environment's.

    Args:
        force: Do not ask, and delete it even if it is leased or a past run trained on it.
    """
    with client() as rollyard:
        version = rollyard.version(env)
        confirm(
            f"Delete {version}?" if "@" in env else f"Delete every version of {version.project}/{version.name}?", force
        )
        deleted = rollyard.delete_environment(env, force=force)
    return print_json(deleted) if output == "json" else say(f"Deleted {', '.join(map(str, deleted))}")


@leases.command(name="list")
def list_leases(*, output: Output = "table") -> None:
    """List the leases that are held or waited for."""
    found = client().leases()
    if output == "json":
        return print_json(found)
    rows = ([each.id, each.env, each.state, each.holder, each.created] for each in found)
    return print_table(["id", "version", "state", "holder", "created"], rows, empty="Nothing is leased.")


@leases.command
def release(id: str, /, *, output: Output = "table") -> None:
    """End a lease. If it is a run's, that episode is played again.

    Args:
        id: As `leases list` shows it.
    """
    lease = client().release(id)
    return print_json(lease) if output == "json" else say(f"Released {lease.id}, on {lease.env}")
