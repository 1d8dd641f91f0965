"""Choosing the device and dtype for this machine, and measuring its memory."""

import ctypes
import resource
import sys
from pathlib import Path

import torch

from rollyard.base.memory import main_memory
from rollyard.errors import InputError

# The numbers of mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

_MMAP_THRESHOLD_BYTES = 32 << 20


def pick_device(name: str) -> torch.device:
    """The device that a setting names. "auto" is the first of CUDA, MPS and the CPU that is available."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    best = next(kind for kind, is_available in available.items() if is_available)
    device = torch.device(best if name == "auto" else name)
    if not available[device.type] or (device.index or 0) >= max(1, torch.cuda.device_count()):
        raise InputError(f'device = "{name}": torch finds no such device on this machine')
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """The dtype that a setting names. "auto" is bfloat16 on a GPU that supports it, and float32 elsewhere.

    On a CPU without bfloat16 instructions, that dtype is many times slower than float32.
    """
    if name == "auto":
        has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def is_intel() -> bool:
    return sys.platform == "linux" and "GenuineIntel" in Path("/proc/cpuinfo").read_text()


def free_memory(device: torch.device) -> int:
    """The bytes that can still be allocated on a device."""
    if device.type == "cuda":
        cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_by_torch
    return main_memory().available


def memory_use(device: torch.device) -> tuple[int, int]:
    """This process's peak memory on a device, and the device's total memory, in bytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device), torch.cuda.mem_get_info(device)[1]
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return peak, main_memory().total


def keep_freed_memory() -> None:
    """Make glibc's allocator keep freed memory for reuse.

    By default it returns large blocks to the system, and each pass then pays to have their pages mapped again.
    """
    _configure_malloc(trim_threshold=(1 << 31) - 1, top_pad=64 << 20)


def release_freed_memory() -> None:
    """Undo `keep_freed_memory`. The values are those that glibc itself comes to, once large blocks have been freed."""
    _configure_malloc(trim_threshold=2 * _MMAP_THRESHOLD_BYTES, top_pad=128 << 10)


def _configure_malloc(*, trim_threshold: int, top_pad: int) -> None:
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, trim_threshold)
        libc.mallopt(_M_TOP_PAD, top_pad)
        libc.malloc_trim(0)  # memory that has been freed in other threads' arenas is of no use to a pass
