"""Deploying a folder."""

import logging
import os
import string
from pathlib import Path

import tomli_w

from rollyard.control import memo, versions
from rollyard.control.names import DEFAULT_PROJECT, checked_project
from rollyard.control.operation import Backend, threaded
from rollyard.environment.folder import MANIFEST, read_manifest
from rollyard.errors import InputError
from rollyard.store import bundles
from rollyard.textfiles import read_toml

log = logging.getLogger(__name__)


async def deploy(backend: Backend, folder: Path, project: str | None = None) -> versions.Deployed:
    folder = await threaded(folder.expanduser().resolve)()
    project = checked_project(project or memo.last_project(folder, backend.url) or DEFAULT_PROJECT)
    deployed = await backend.call(versions.deploy, project, await threaded(_pack)(folder))
    try:
        memo.write_memo(folder, backend.url, memo.Memo(project, str(deployed), deployed.digest))
    except OSError as error:
        log.warning("%s is deployed, but its folder cannot remember that: %s", deployed, error.strerror)
    return deployed


def _pack(folder: Path) -> bytes:
    """The image's variables are filled in here, so that the digest covers them and a server never looks one up."""
    manifest = read_manifest(folder)
    if not (manifest.image and "$" in manifest.image):
        return bundles.pack(folder, {})
    try:
        image = string.Template(manifest.image).substitute({name: value for name, value in os.environ.items() if value})
    except KeyError as error:
        raise InputError(f"{folder / MANIFEST}: image needs the variable {error.args[0]}, which is not set") from None
    except ValueError:
        raise InputError(f"{folder / MANIFEST}: in image, a variable is written ${{NAME}}") from None
    return bundles.pack(folder, {MANIFEST: tomli_w.dumps(read_toml(folder / MANIFEST) | {"image": image})})
