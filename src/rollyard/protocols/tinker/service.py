"""The operations of Tinker's API that concern sessions, training and sampling."""

import logging
import os
import secrets
import shutil
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import tinker
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from rollyard.config import ADAPTER_WEIGHTS
from rollyard.engine.learning.learner import LocalLearner
from rollyard.errors import InputError, NotFound, TooMany
from rollyard.protocols.tinker.batches import read_chunk
from rollyard.protocols.tinker.futures import Futures, Result
from rollyard.protocols.tinker.limits import MAX_TRAINING_CLIENTS, MAX_WAITING_REQUESTS, SESSION_TIMEOUT_SECONDS
from rollyard.protocols.tinker.samplers import SamplerPool, Snapshot
from rollyard.protocols.tinker.sampling import SamplingJob, read_sampling_job
from rollyard.protocols.tinker.saving import save_checkpoint
from rollyard.protocols.tinker.served_model import ServedModel
from rollyard.protocols.tinker.sessions import ClientSession, SamplingClient
from rollyard.protocols.tinker.training import TrainingClient, Work, read_adam_parameters
from rollyard.store.tinker_checkpoints import AdapterShape, Kind, TinkerCheckpoint, TinkerCheckpoints
from rollyard.store.verification import OPTIMIZER

log = logging.getLogger(__name__)

_ENDED = "its session has ended, or the server was restarted. Go on from a checkpoint, with a new ServiceClient"


@dataclass
class Service:
    """One server's state. The routes call its public methods, with the SDK's own types."""

    base: ServedModel
    checkpoints: TinkerCheckpoints
    scratch: Path
    """A folder for snapshots, which is deleted when the server stops."""
    stable_reinforce: str | None = None
    """The loss to compute when a client asks for that one."""
    futures: Futures = field(default_factory=Futures)
    sessions: dict[str, ClientSession] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._samplers = SamplerPool(self.base)

    # Sessions

    def create_session(self, request: types.CreateSessionRequest) -> types.CreateSessionResponse:
        session_id = secrets.token_hex(16)
        self.sessions[session_id] = ClientSession(session_id, self.scratch / session_id)
        warnings = []
        if request.sdk_version != tinker.__version__:
            warnings.append(f"This server has version {tinker.__version__} of the SDK, and the client another.")
        if self.stable_reinforce:
            warnings.append(f"This server computes {self.stable_reinforce} in place of stable_reinforce.")
        return types.CreateSessionResponse(session_id=session_id, warning_message=" ".join(warnings) or None)

    def heartbeat(self, request: types.SessionHeartbeatRequest) -> types.SessionHeartbeatResponse:
        self._session_of(request.session_id)
        return types.SessionHeartbeatResponse()

    def finish_session(self, session_id: str) -> None:
        if session := self.sessions.pop(session_id, None):
            for request_id in session.sample_requests:
                self.futures.cancel(request_id)
            session.close()

    def finish_silent_sessions(self) -> None:
        for session in list(self.sessions.values()):
            if time.monotonic() - session.last_heard > SESSION_TIMEOUT_SECONDS:
                self.finish_session(session.id)

    def _session_of(self, any_id: str) -> ClientSession:
        """The session with this id, or the one that has the client with this id. It counts as heard from."""
        session = self.sessions.get(any_id.partition(":")[0])
        if not session:
            raise NotFound(f"this server does not know {any_id!r:.200}: {_ENDED}")
        session.last_heard = time.monotonic()
        return session

    # Training

    def create_model(self, request: types.CreateModelRequest) -> types.UntypedAPIFuture:
        async def create(model_id: str) -> Result:
            lora = request.lora_config
            if not lora:
                raise InputError("this server trains only LoRA adapters")
            shape = AdapterShape(lora.rank, lora.train_attn, lora.train_mlp, lora.train_unembed)
            seed = secrets.randbits(63) if lora.seed is None else lora.seed
            self._register(await self._new_training_client(model_id, request, shape, seed))
            return types.CreateModelResponse(model_id=model_id)

        return self._start_creating(request, create)

    def load_weights(self, request: types.LoadWeightsRequest) -> types.UntypedAPIFuture:
        async def create(model_id: str) -> Result:
            checkpoint, folder = self._loadable(request.path)
            if request.optimizer and not (folder / OPTIMIZER).exists():
                raise InputError(f"{request.path} has no optimiser state: only save_state stores that")
            client = await self._new_training_client(model_id, request, checkpoint.shape)
            await client.learner.restore(folder, version=0, with_optimizer=request.optimizer)
            self._register(client)
            return types.LoadWeightsResponse(path=request.path, model_id=model_id)

        return self._start_creating(request, create)

    def get_info(self, request: types.GetInfoRequest) -> types.GetInfoResponse:
        client = self._training_client(request.model_id)
        name = self.base.name
        return types.GetInfoResponse(
            model_data=types.ModelData(
                arch=self.base.model.hf_model.config.model_type, model_name=name, tokenizer_id=name
            ),
            model_id=client.id,
            is_lora=True,
            lora_rank=client.shape.rank,
            model_name=name,
        )

    def forward_backward(self, request: proto.ForwardBackwardRequest) -> types.UntypedAPIFuture:
        return self._submit(request, lambda _: read_chunk(request, self.base.limits, self.stable_reinforce))

    def optim_step(self, request: types.OptimStepRequest) -> types.UntypedAPIFuture:
        return self._submit(
            request, lambda client: partial(client.optim_step, read_adam_parameters(request.optim_params))
        )

    def _start_creating(
        self, request: types.CreateModelRequest | types.LoadWeightsRequest, create: Callable[[str], Awaitable[Result]]
    ) -> types.UntypedAPIFuture:
        session = self._session_of(request.session_id)
        model_id = f"{session.id}:train:{request.model_seq_id}"  # the SDK works this out for itself too
        if model_id not in session.training_clients:
            self.futures.start_once(model_id, partial(create, model_id))
        return types.UntypedAPIFuture(request_id=model_id, model_id=model_id)

    async def _new_training_client(
        self,
        model_id: str,
        request: types.CreateModelRequest | types.LoadWeightsRequest,
        shape: AdapterShape,
        seed: int = 0,
    ) -> TrainingClient:
        self.base.check_name(request.base_model)
        if request.optimizer_config and request.optimizer_config.type != "adamw":
            raise InputError("this server has only AdamW")
        learner = LocalLearner(await self.base.with_adapter(shape, seed))
        return TrainingClient(model_id, shape, learner, _as_text(request.user_metadata))

    def _register(self, client: TrainingClient) -> None:
        if sum(len(session.training_clients) for session in self.sessions.values()) >= MAX_TRAINING_CLIENTS:
            raise InputError(f"this server has {MAX_TRAINING_CLIENTS} training clients: close some ServiceClient")
        self._session_of(client.id).training_clients[client.id] = client
        log.info("Training client %s, of rank %d", client.id, client.shape.rank)

    def _training_client(self, model_id: str) -> TrainingClient:
        client = self._session_of(model_id).training_clients.get(model_id)
        if not client:
            raise NotFound(f"there is no training client {model_id!r:.200}")
        return client

    def _submit(self, request: Any, prepare: Callable[[TrainingClient], Work]) -> types.UntypedAPIFuture:
        """Queue a request that has a `model_id` and a `seq_id`, unless it is a repeat."""
        client = self._training_client(request.model_id)
        request_id = f"{client.id}:{request.seq_id}"
        if request_id not in self.futures:
            operation: Work | InputError
            try:
                operation = prepare(client)
            except InputError as error:
                operation = error
            self.futures.add(request_id, client.submit(request.seq_id, operation))
        return types.UntypedAPIFuture(request_id=request_id, model_id=client.id)

    # Saving

    def save_weights(self, request: types.SaveWeightsRequest) -> types.UntypedAPIFuture:
        async def save(client: TrainingClient) -> Result:
            path = await self._save(
                client, "weights", request, metadata=request.user_metadata, overwrite=request.overwrite
            )
            return types.SaveWeightsResponse(path=path)

        return self._submit(request, lambda client: partial(save, client))

    def save_weights_external(self, request: types.SaveWeightsExternalRequest) -> types.UntypedAPIFuture:
        async def save(client: TrainingClient) -> Result:
            recipients = request.age_encryption_recipients or ()
            path = await self._save(client, "external_weights", request, recipients=recipients)
            return types.SaveWeightsExternalResponseInternal(path=path)

        return self._submit(request, lambda client: partial(save, client))

    def save_weights_for_sampler(self, request: types.SaveWeightsForSamplerRequest) -> types.UntypedAPIFuture:
        async def save(client: TrainingClient) -> Result:
            if request.path is not None:
                path = await self._save(client, "sampler_weights", request, metadata=request.user_metadata)
                return types.SaveWeightsForSamplerResponseInternal(path=path)
            session = self._session_of(client.id)
            snapshot = Snapshot(session.new_folder(), client.shape)
            await client.learner.export(snapshot.folder)
            session.keep(snapshot)
            sampling_client = SamplingClient(snapshot)
            if request.kind == "inflight":
                sampling_client = session.inflight_clients.setdefault(client.id, sampling_client)
                sampling_client.snapshot = snapshot
            sampler_id = f"{session.id}:sample:{request.sampling_session_seq_id}"
            session.sampling_clients[sampler_id] = sampling_client
            return types.SaveWeightsForSamplerResponseInternal(sampling_session_id=sampler_id)

        return self._submit(request, lambda client: partial(save, client))

    async def _save(self, client: TrainingClient, kind: Kind, request: Any, **options: Any) -> str:
        return await save_checkpoint(
            self.checkpoints, client, self.base.name, kind, request.path, ttl_seconds=request.ttl_seconds, **options
        )

    def _loadable(self, path: str) -> tuple[TinkerCheckpoint, Path]:
        """A checkpoint and its folder. Raises unless this server's model can take it."""
        checkpoint = self.checkpoints.get(path)
        if checkpoint.base_model != self.base.name:
            raise InputError(
                f'{path} is of the model "{checkpoint.base_model}", and this server has "{self.base.name}"'
            )
        folder = self.checkpoints.folder(path)
        if not (folder / ADAPTER_WEIGHTS).exists():
            raise InputError(f"{path} has no {ADAPTER_WEIGHTS}: it is encrypted, or damaged")
        return checkpoint, folder

    # Sampling

    def create_sampling_session(
        self, request: types.CreateSamplingSessionRequest
    ) -> types.CreateSamplingSessionResponse:
        session = self._session_of(request.session_id)
        self.base.check_name(request.base_model)
        snapshot = None
        if request.model_path is not None:
            # Hard links, so that the client's weights stay the same if the checkpoint is replaced or deleted.
            checkpoint, folder = self._loadable(request.model_path)
            snapshot = Snapshot(session.new_folder(), checkpoint.shape)
            shutil.copytree(folder, snapshot.folder, ignore=shutil.ignore_patterns(OPTIMIZER), copy_function=os.link)
        sampler_id = f"{session.id}:sample:{request.sampling_session_seq_id}"
        session.sampling_clients[sampler_id] = SamplingClient(snapshot, request.model_path)
        return types.CreateSamplingSessionResponse(sampling_session_id=sampler_id)

    def get_sampler(self, sampler_id: str) -> types.GetSamplerResponse:
        client = self._sampling_client(sampler_id)
        return types.GetSamplerResponse(sampler_id=sampler_id, base_model=self.base.name, model_path=client.path)

    def sample(self, request: types.SampleRequest) -> types.UntypedAPIFuture:
        if request.sampling_session_id is None or request.seq_id is None:
            raise InputError("a request to sample needs a sampling_session_id and a seq_id")
        snapshot = self._sampling_client(request.sampling_session_id).snapshot
        session = self._session_of(request.sampling_session_id)
        job = read_sampling_job(request, self.base)
        request_id = f"{request.sampling_session_id}:{request.seq_id}"
        if request_id not in self.futures:
            if sum(len(each.sample_requests) for each in self.sessions.values()) >= MAX_WAITING_REQUESTS:
                raise TooMany(f"{MAX_WAITING_REQUESTS} requests to sample are waiting")  # the SDK waits and retries
            session.note_use(snapshot)
            session.sample_requests.add(request_id)
            future = self.futures.start_once(request_id, partial(self._sample, job, snapshot))
            future.add_done_callback(lambda _: session.sample_requests.discard(request_id))
        sequence_ids = [f"{request_id}:{index}" for index in range(request.num_samples)]
        return types.UntypedAPIFuture(request_id=request_id, sample_sequence_ids=sequence_ids)

    def cancel_sample(self, request_id: str) -> None:
        if request_id in self._session_of(request_id).sample_requests:
            self.futures.cancel(request_id)

    async def _sample(self, job: SamplingJob, snapshot: Snapshot | None) -> Result:
        async with self._samplers.lend(snapshot) as loaded:
            return await job.run(loaded)

    def _sampling_client(self, sampler_id: str) -> SamplingClient:
        client = self._session_of(sampler_id).sampling_clients.get(sampler_id)
        if not client:
            raise NotFound(f"there is no sampling client {sampler_id!r:.200}")
        return client


def _as_text(metadata: Mapping[str, Any] | None) -> dict[str, str] | None:
    return {key: str(value) for key, value in metadata.items()} if metadata else None
