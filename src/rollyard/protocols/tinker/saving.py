"""Saving a training client's weights under a name."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import pyrage

from rollyard.errors import InputError
from rollyard.protocols.tinker.training import TrainingClient
from rollyard.store import files
from rollyard.store.tinker_checkpoints import Kind, TinkerCheckpoint, TinkerCheckpoints, expiry_after, path_of


async def save_checkpoint(
    checkpoints: TinkerCheckpoints,
    client: TrainingClient,
    base_model: str,
    kind: Kind,
    name: str | None,
    *,
    ttl_seconds: int | None,
    metadata: dict[str, str] | None = None,
    overwrite: bool = False,
    recipients: Sequence[str] = (),
) -> str:
    """Save the weights, and return their tinker:// path. `recipients` are age's keys, to encrypt each file to."""
    path = path_of(client.id, kind, name)
    if not overwrite and checkpoints.has(path):
        remedy = "pass overwrite=True" if kind == "weights" else "delete it first"
        raise InputError(f"{path} exists already: choose another name, or {remedy}")
    keys = [_read_recipient(recipient) for recipient in recipients]
    checkpoint = TinkerCheckpoint(
        path=path,
        base_model=base_model,
        shape=client.shape,
        created=files.now(),
        expires=expiry_after(ttl_seconds),
        metadata=metadata,
        run_metadata=client.metadata,
    )
    with checkpoints.staging(checkpoint) as folder:
        await (client.learner.save(folder) if kind == "weights" else client.learner.export(folder))
        if keys:
            await anyio.to_thread.run_sync(partial(_encrypt, folder, keys))
    return path


def _read_recipient(text: str) -> Any:
    kind = pyrage.ssh.Recipient if text.startswith("ssh-") else pyrage.x25519.Recipient
    try:
        return kind.from_str(text)
    except pyrage.RecipientError:
        raise InputError(f"{text!r:.80} is not a public key of age or SSH") from None


def _encrypt(folder: Path, recipients: list[Any]) -> None:
    for file in files.entries(folder):
        pyrage.encrypt_file(str(file), f"{file}.age", recipients)
        file.unlink()
