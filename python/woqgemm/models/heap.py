"""Keeps the resident size of a process near the size of the model that it is converting."""

import ctypes

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def release_free_memory() -> None:
    """glibc keeps, and seldom reuses, the gaps that freed weights leave between packed ones."""
    if _MALLOC_TRIM is not None:
        _MALLOC_TRIM(0)
