"""The process-wide state that a loaded model needs, which is given back to the program that called Rollyard."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import transformers
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from rollyard.engine.model.hardware import release_freed_memory


class _ProcessState:
    """Saves the state when the first of any overlapping jobs begins, and restores it when the last one ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs = 0
        self._undo = ExitStack()

    @contextmanager
    def restored_on_exit(self) -> Iterator[None]:
        """Turn off progress bars and cuDNN's attention for a job.

        Afterwards, restore those, the allocator, and torch's generator and threads.
        """
        with self._lock:
            if not self._jobs:
                self._undo.enter_context(_without_progress_bars())
                self._undo.enter_context(_without_cudnn_attention())
                self._undo.callback(torch.set_rng_state, torch.get_rng_state())
                self._undo.callback(torch.set_num_threads, torch.get_num_threads())
                self._undo.callback(release_freed_memory)
            self._jobs += 1
        try:
            yield
        finally:
            with self._lock:
                self._jobs -= 1
                if not self._jobs:
                    self._undo.close()


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide the progress bars of transformers and of the hub's client."""
    previous_hook = transformers.utils.logging.set_tqdm_hook(
        lambda make_bar, args, options: make_bar(*args, **options | {"disable": True})
    )
    hub_had_bars = not are_progress_bars_disabled()
    if hub_had_bars:
        disable_progress_bars()
    try:
        yield
    finally:
        transformers.utils.logging.set_tqdm_hook(previous_hook)
        if hub_had_bars:
            enable_progress_bars()


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """Keep torch from choosing cuDNN for attention. It builds a plan for each shape, and tiles rarely repeat one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


restored_on_exit = _ProcessState().restored_on_exit
