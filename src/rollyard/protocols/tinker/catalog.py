"""The routes of Tinker's `RestClient`: listing, downloading and deleting checkpoints.

A training run is known here by its checkpoints, so one that has saved nothing is not listed.
"""

import hmac
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Body, Query, Request
from starlette.responses import FileResponse
from tinker import types

from rollyard.errors import Forbidden, NotFound
from rollyard.store.tinker_checkpoints import TinkerCheckpoint, TinkerCheckpoints, expiry_after

_LINK_LIFETIME = timedelta(hours=1)
_Count = Annotated[int, Query(ge=0)]


def catalog_routes(checkpoints: TinkerCheckpoints) -> tuple[APIRouter, APIRouter]:
    """The routes that need the server's key, and the one for downloads, whose links are signed in its place."""
    api = APIRouter()
    downloads = APIRouter()
    signing_key = secrets.token_bytes(32)

    def sign(path: str, name: str, expires: int) -> str:
        return hmac.new(signing_key, repr((path, name, expires)).encode(), "sha256").hexdigest()

    def describe(checkpoint: TinkerCheckpoint) -> types.Checkpoint:
        parsed = types.ParsedCheckpointTinkerPath.from_tinker_path(checkpoint.path)
        return types.Checkpoint(
            checkpoint_id=parsed.checkpoint_id,
            checkpoint_type=parsed.checkpoint_type,
            time=datetime.fromisoformat(checkpoint.created),
            tinker_path=checkpoint.path,
            size_bytes=sum(file.stat().st_size for file in checkpoints.files_of(checkpoint.path)),
            user_metadata=checkpoint.metadata,
            expires_at=datetime.fromisoformat(checkpoint.expires) if checkpoint.expires else None,
            base_model=checkpoint.base_model,
        )

    def describe_run(saved: Sequence[TinkerCheckpoint]) -> types.TrainingRun:
        """A run, from its checkpoints, newest first."""
        newest = {checkpoint.kind: checkpoint for checkpoint in reversed(saved)}
        return types.TrainingRun(
            training_run_id=saved[0].run,
            base_model=saved[0].base_model,
            model_owner="local",
            is_lora=True,
            lora_rank=saved[0].shape.rank,
            last_request_time=datetime.fromisoformat(saved[0].created),
            last_checkpoint=describe(newest["weights"]) if "weights" in newest else None,
            last_sampler_checkpoint=describe(newest["sampler_weights"]) if "sampler_weights" in newest else None,
            user_metadata=saved[0].run_metadata,
        )

    def by_run() -> dict[str, list[TinkerCheckpoint]]:
        runs: dict[str, list[TinkerCheckpoint]] = {}
        for checkpoint in checkpoints.all():
            runs.setdefault(checkpoint.run, []).append(checkpoint)
        return runs

    @api.get("/checkpoints")
    async def list_checkpoints(limit: _Count = 100, offset: _Count = 0) -> Any:
        saved = checkpoints.all()
        cursor = types.Cursor(offset=offset, limit=limit, total_count=len(saved))
        return types.CheckpointsListResponse(checkpoints=list(map(describe, saved[offset:][:limit])), cursor=cursor)

    @api.get("/training_runs")
    async def list_runs(limit: _Count = 20, offset: _Count = 0) -> Any:
        runs = list(by_run().values())
        cursor = types.Cursor(offset=offset, limit=limit, total_count=len(runs))
        return types.TrainingRunsResponse(training_runs=list(map(describe_run, runs[offset:][:limit])), cursor=cursor)

    @api.get("/training_runs/{run}")
    async def get_run(run: str) -> Any:
        if not (saved := by_run().get(run)):
            raise NotFound(f"the training run {run!r:.200} has no checkpoint on this server")
        return describe_run(saved)

    @api.get("/training_runs/{run}/checkpoints")
    async def list_checkpoints_of_run(run: str) -> Any:
        return types.CheckpointsListResponse(checkpoints=list(map(describe, by_run().get(run, ()))))

    @api.post("/weights_info")
    async def weights_info(tinker_path: Annotated[str, Body(embed=True)]) -> Any:
        checkpoint = checkpoints.get(tinker_path)
        shape = checkpoint.shape
        return types.WeightsInfoResponse(
            base_model=checkpoint.base_model,
            is_lora=True,
            lora_rank=shape.rank,
            train_attn=shape.train_attn,
            train_mlp=shape.train_mlp,
            train_unembed=shape.train_unembed,
        )

    @api.delete("/training_runs/{run}/checkpoints/{kind}/{name}")
    async def delete_checkpoint(run: str, kind: str, name: str) -> None:
        checkpoints.delete(checkpoints.get(f"tinker://{run}/{kind}/{name}").path)

    @api.put("/training_runs/{run}/checkpoints/{kind}/{name}/ttl")
    async def set_ttl(
        run: str, kind: str, name: str, ttl_seconds: Annotated[int | None, Body(embed=True)] = None
    ) -> None:
        checkpoints.set_expiry(f"tinker://{run}/{kind}/{name}", expiry_after(ttl_seconds))

    @api.get("/training_runs/{run}/checkpoints/external_weights/{name}/external_weights_urls")
    async def download_links(run: str, name: str, request: Request) -> Any:
        path = checkpoints.get(f"tinker://{run}/external_weights/{name}").path
        expires = datetime.now(UTC) + _LINK_LIFETIME
        urls = {}
        for file in checkpoints.files_of(path):
            query: dict[str, Any] = {"path": path, "name": file.name, "expires": int(expires.timestamp())}
            urls[file.name] = f"{request.url_for('download')}?{urlencode(query | {'signature': sign(**query)})}"
        return types.ExternalWeightsUrlsResponse(urls=urls, expires=expires)

    @downloads.get("/download")
    async def download(path: str, name: str, expires: int, signature: str) -> FileResponse:
        is_signed = secrets.compare_digest(signature.encode(), sign(path, name, expires).encode())
        if not is_signed or expires < datetime.now(UTC).timestamp():
            raise Forbidden("this link is wrong, or has expired: ask for a new one")
        return FileResponse(checkpoints.folder(checkpoints.get(path).path) / name)

    return api, downloads
