"""What a recording holds: operations on strided views of numbered buffers.

A view of a tensor is no operation here, only other strides on the same buffer.
"""

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from woqgemm.program import native

APPEND = "append"  # the `op` that copies its first argument to the last positions of its second


class View(NamedTuple):
    buffer: int
    offset: int  # in bytes, from the buffer's address
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; 0 for a dimension of size 1

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        last = sum(
            (size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)
        )
        return (last + 1) * self.dtype.itemsize if self.numel else 0

    def shaped(self, sizes: Iterable[int], strides: Iterable[int]) -> "View":
        sizes = tuple(sizes)
        return View(self.buffer, self.offset, self.dtype, sizes, plain_strides(sizes, strides))

    def permuted(self, order: Sequence[int]) -> "View":
        return self.shaped((self.sizes[d] for d in order), (self.strides[d] for d in order))

    def narrowed(self, dim: int, start: int, size: int) -> "View":
        moved = self._replace(offset=self.offset + start * self.strides[dim] * self.dtype.itemsize)
        return moved.shaped((*self.sizes[:dim], size, *self.sizes[dim + 1 :]), self.strides)

    def unsqueezed(self, dim: int) -> "View":
        sizes, strides = self.sizes, self.strides
        return self.shaped((*sizes[:dim], 1, *sizes[dim:]), (*strides[:dim], 0, *strides[dim:]))

    def expanded(self, sizes: tuple[int, ...]) -> "View":
        return self.shaped(sizes, (0,) * (len(sizes) - len(self.sizes)) + self.strides)

    def as_rows(self, trailing: int = 1) -> "View | None":
        """As a matrix whose columns are the last dimensions, if one stride serves each way."""
        cut = len(self.sizes) - trailing
        parts = [_joined(self.sizes[s], self.strides[s]) for s in (slice(cut), slice(cut, None))]
        return None if None in parts else self.shaped(*zip(*parts, strict=True))

    def tensor(self, address: int) -> Tensor:
        """On the memory of a buffer that starts at `address`, which the caller keeps alive."""
        if self.numel == 0:
            return torch.empty(self.sizes, dtype=self.dtype)
        memory = (ctypes.c_char * self.span).from_address(address + self.offset)
        return torch.frombuffer(memory, dtype=self.dtype).as_strided(self.sizes, self.full_strides)

    @property
    def full_strides(self) -> list[int]:
        """With a dense tensor's strides for its dimensions of size 1, as kernels expect them."""
        strides, inner = [], 1
        for size, stride in zip(self.sizes[::-1], self.strides[::-1], strict=True):
            strides.append(inner if size == 1 else stride)
            inner = max(size * strides[-1], 1)
        return strides[::-1]


def plain_strides(sizes: Iterable[int], strides: Iterable[int]) -> tuple[int, ...]:
    return tuple([0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True)])


def dense_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    return plain_strides(sizes, [math.prod(sizes[d + 1 :]) for d in range(len(sizes))])


def _joined(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, int] | None:
    size, stride = 1, 0
    for next_size, next_stride in zip(sizes[::-1], strides[::-1], strict=True):
        if size == 1:
            stride = next_stride
        elif next_size != 1 and next_stride != size * stride:
            return None
        size *= next_size
    return size, stride


class Node(NamedTuple):
    """One call of an operator, with a view in place of each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    reads: tuple[View, ...]
    made: tuple[View, ...] = ()  # its results, each the whole of a new buffer
    changed: tuple[View, ...] = ()  # arguments that it writes to
    # Attention that the model spelled out. It computes again what earlier nodes have.
    recognized: bool = False

    @property
    def writes(self) -> tuple[View, ...]:
        return self.made + self.changed

    @property
    def is_deferred(self) -> bool:
        """See deferred.py. Such a node may make tensors that no buffer holds."""
        return isinstance(self.op, tuple)


def substitute(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to each instance of `kind`, in tuples and lists too."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple | list):
        return tuple([substitute(item, kind, change) for item in value])
    return value


def needed_nodes(nodes: Sequence[Node], results: Iterable[int]) -> list[Node]:
    """Those that the buffers in `results` depend on."""
    needed, kept = set(results), []
    for node in reversed(nodes):
        if node.is_deferred or any(view.buffer in needed for view in node.writes):
            kept.append(node)
            if node.op is native.attend:
                needed.discard(node.changed[0].buffer)
            needed.update(view.buffer for view in node.reads)
    return kept[::-1]
