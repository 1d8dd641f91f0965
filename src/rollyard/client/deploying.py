"""Deploying an environment's folder as a new version."""

import io
import logging
import os
import re
import string
import zipfile
from pathlib import Path

import tomli_w

from rollyard.base.textfiles import read_toml
from rollyard.control import deploy_record, versions
from rollyard.control.instances.isolation import FOLDER
from rollyard.control.names import DEFAULT_PROJECT, checked_project
from rollyard.control.operation import ControlPlane, threaded
from rollyard.env.folder import MANIFEST, read_manifest
from rollyard.errors import InputError
from rollyard.store import bundles

log = logging.getLogger(__name__)


async def deploy(control: ControlPlane, folder: Path, project: str | None = None) -> versions.Deployed:
    """Pack a folder, send it to the control plane, and record the resulting version in the folder."""
    folder = await threaded(folder.expanduser().resolve)()
    project = checked_project(project or deploy_record.last_project(folder, control.url) or DEFAULT_PROJECT)
    bundle = await threaded(_pack)(folder)
    try:
        deployed = await control.call(versions.deploy, project, bundle)
    except InputError as error:
        name = await threaded(_omitted_file)(folder, bundle, str(error))
        if not name:
            raise
        raise InputError(
            f"{error}\n{name} is in the folder, but was left out of the version. "
            f"If an ignore file is why, write !{name} in .rollyardignore"
        ) from None
    record = deploy_record.DeployRecord(project, str(deployed), deployed.digest)
    try:
        deploy_record.write_record(folder, control.url, record)
    except OSError as error:
        log.warning("%s is deployed, but that could not be recorded in its folder: %s", deployed, error.strerror)
    return deployed


def _omitted_file(folder: Path, bundle: bytes, message: str) -> str | None:
    """Find a file that an error message mentions, and that is in the folder but not in the bundle."""
    bundled = zipfile.ZipFile(io.BytesIO(bundle)).namelist()
    for word in re.findall(r"[\w./-]{1,60}", message):
        name: str = word.removeprefix(f"{FOLDER}/")
        if not name.startswith(("/", ".")) and name not in bundled and (folder / name).is_file():
            return name
    return None


def _pack(folder: Path) -> bytes:
    """Zip the folder, with any environment variables in the manifest's `image` substituted.

    They are substituted on the client, so that the digest covers their values and a server never looks one up.
    """
    manifest = read_manifest(folder)
    if not (manifest.image and "$" in manifest.image):
        return bundles.pack(folder, {})
    variables = {name: value for name, value in os.environ.items() if value}
    try:
        image = string.Template(manifest.image).substitute(variables)
    except KeyError as error:
        raise InputError(f"{folder / MANIFEST}: image needs the variable {error.args[0]}, which is not set") from None
    except ValueError:
        raise InputError(f"{folder / MANIFEST}: in image, a variable is written ${{NAME}}") from None
    manifest_text = tomli_w.dumps(read_toml(folder / MANIFEST) | {"image": image})
    return bundles.pack(folder, {MANIFEST: manifest_text})
