"""The commands for deployed environments: `deploy`, `envs` and `leases`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from rollyard.cli.options import Force, Output, client, confirm
from rollyard.cli.terminal import print_fields, print_json, print_table, say

envs_app = App(name="envs", help="List, show and delete deployed environments.", sort_key=6)
leases_app = App(name="leases", help="List and release the sessions that are leased.", sort_key=7)

Env = Annotated[str, Parameter(name="ENV", help="project/name, or one version of it: project/name@3.")]

_SHORT_DIGEST_LENGTH = 12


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
        print_json(deployed)
        return
    status = "Deployed" if deployed.changed else "Unchanged:"
    say(f"{status} {deployed} ({deployed.digest[:_SHORT_DIGEST_LENGTH]}). To train on it:")
    command = f"rollyard train {deployed}"
    if folder.resolve() != Path.cwd().resolve():
        command = f"cd {shlex.quote(str(folder))} && {command}"
    say(f"  {command}")


@envs_app.command(name="list")
def list_environments(*, project: str | None = None, output: Output = "table") -> None:
    """List the environments, each with its latest version.

    Args:
        project: Only environments in this project.
    """
    versions = client().environments(project=project)
    if output == "json":
        print_json(versions)
        return
    rows = (
        [f"{version.project}/{version.name}", version.version, version.digest[:_SHORT_DIGEST_LENGTH], version.created]
        for version in versions
    )
    print_table(["environment", "version", "digest", "deployed"], rows, empty="None yet: `rollyard deploy` makes one.")


@envs_app.command
def show(env: Env, /, *, output: Output = "table") -> None:
    """Show a version, the environment's other versions, and the runs that trained on them."""
    with client() as rollyard:
        version = rollyard.version(env)
        versions = rollyard.versions(env)
        runs = rollyard.runs(env=f"{version.project}/{version.name}")
    if output == "json":
        print_json(vars(version) | {"versions": versions, "runs": [run.id for run in runs]})
        return
    manifest = version.manifest | {"name": str(version), "memory": f"{version.manifest['memory'] >> 20} MiB"}
    print_fields(manifest | {"packages": version.packages, "digest": version.digest})
    say("")
    rows = []
    for listed in versions:
        run_ids = [run.id for run in runs if str(listed) in run.envs]
        rows.append([listed.version, listed.digest[:_SHORT_DIGEST_LENGTH], listed.created, " ".join(run_ids)])
    print_table(["version", "digest", "deployed", "runs"], rows)


@envs_app.command
def delete(env: Env, /, *, force: Force = False, output: Output = "table") -> None:
    """Delete a version or, with no @number, all of an environment's.

    Args:
        force: Do not ask, and delete it even if it is leased or a past run trained on it.
    """
    with client() as rollyard:
        version = rollyard.version(env)
        if "@" in env:
            confirm(f"Delete {version}?", force)
        else:
            confirm(f"Delete every version of {version.project}/{version.name}?", force)
        deleted = rollyard.delete_environment(env, force=force)
    if output == "json":
        print_json(deleted)
    else:
        say(f"Deleted {', '.join(map(str, deleted))}")


@envs_app.command
def prune(*, output: Output = "table") -> None:
    """Delete the cached venvs that no version needs and no instance is using."""
    from rollyard.client.control_plane import choose_control_plane, run_and_close
    from rollyard.control.venvs import prune_venvs

    control = choose_control_plane()
    pruned = run_and_close(control, partial(control.call, prune_venvs))
    if output == "json":
        print_json(pruned)
    else:
        say(f"Deleted {pruned.venvs} unused venv(s)")


@leases_app.command(name="list")
def list_leases(*, output: Output = "table") -> None:
    """List the leases that are held or waited for."""
    leases = client().leases()
    if output == "json":
        print_json(leases)
        return
    rows = ([lease.id, lease.env, lease.state, lease.holder, lease.created] for lease in leases)
    print_table(["id", "version", "state", "holder", "created"], rows, empty="Nothing is leased.")


@leases_app.command
def release(id: str, /, *, output: Output = "table") -> None:
    """End a lease. If it is a run's, that episode is played again.

    Args:
        id: The lease's id, as `leases list` shows it.
    """
    lease = client().release(id)
    if output == "json":
        print_json(lease)
    else:
        say(f"Released {lease.id}, on {lease.env}")
