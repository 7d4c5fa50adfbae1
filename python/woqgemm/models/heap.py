"""Memory for packed weights, and a resident size near that of the model being converted."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def allocate(size: int) -> Tensor:
    """Zeros on huge pages, as `pack` asks for: small ones slow the streaming of weights."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def release_free_memory() -> None:
    """glibc keeps, and seldom reuses, the gaps that freed weights leave between packed ones."""
    if _MALLOC_TRIM is not None:
        _MALLOC_TRIM(0)
