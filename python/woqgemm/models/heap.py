"""Memory for packed weights, and a resident size near that of the model being converted."""

import ctypes
from collections.abc import Iterable

from torch import Tensor

from woqgemm import ops
from woqgemm.weights import PackedWeight

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)
ops.define("_join_packed(Tensor[] weights) -> (Tensor, Tensor)")


def joined(weights: Iterable[PackedWeight]) -> tuple[Tensor, Tensor]:
    """One buffer with a copy of each, and a row with the start and size of each.

    As after `pack`, the bytes are on huge pages and on the NUMA nodes that will read them.
    """
    data, extents = ops.typed.join_packed([weight.data for weight in weights])
    return data, extents


def release_free_memory() -> None:
    """glibc keeps, and seldom reuses, the gaps that freed weights leave between packed ones."""
    if _MALLOC_TRIM is not None:
        _MALLOC_TRIM(0)
