"""Keeps a long prompt's mask from taking memory for each pair of positions.

A model builds its mask by comparing a column of positions with a row of them. Here that gives a
tensor whose memory is left untouched, with the expression beside it. Attention takes a range of
keys for each query from the expression. Anything else that reads the tensor has it written first.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from woqgemm.program.graph import substitute

LEAST_PAIRS = 1 << 22  # a smaller mask is simply computed
_SLAB_PAIRS = 1 << 21  # that are computed at a time
_COMPARISONS = ("le", "lt", "ge", "gt", "eq", "ne")
OPERATIONS = frozenset(
    {*_COMPARISONS, *[f"__{n}__" for n in (*_COMPARISONS, "and", "or")], "where"}
)


@dataclass
class _Expression:
    function: Any
    operands: list[Any]  # expressions, numbers, and tensors with one row or one column
    shape: torch.Size

    def rows(self, part: slice) -> Tensor:
        def of(operand: Any) -> Any:
            if isinstance(operand, _Expression):
                return operand.rows(part)
            is_column = isinstance(operand, Tensor) and operand.dim() > 1 and operand.shape[-2] > 1
            return operand[..., part, :] if is_column else operand

        return self.function(*map(of, self.operands))  # type: ignore[no-any-return]

    def slabs(self) -> list[slice]:
        step = max(_SLAB_PAIRS // (self.shape[0] * self.shape[3]), 1)
        return [slice(first, first + step) for first in range(0, self.shape[2], step)]

    @functools.cached_property
    def compact(self) -> tuple[Tensor, Tensor] | None:
        """A mask of the keys that any query sees, and each query's range, if they say all."""
        batch, _, queries, count = self.shape
        seen = self.operands[0] if self.function is torch.where else self
        keys = torch.zeros((batch, 1, 1, count), dtype=torch.bool)
        ranges = torch.empty((batch, 1, queries, 2), dtype=torch.int32)
        totals = torch.empty((batch, 1, queries), dtype=torch.int64)
        for part in self.slabs():
            slab = seen.rows(part).view(torch.uint8)
            keys |= slab.amax(2, keepdim=True).bool()
            totals[:, :, part] = slab.count_nonzero(3)
            ranges[:, :, part, 0] = slab.argmax(3)
            ranges[:, :, part, 1] = count - slab.flip(3).argmax(3)
        ranges[totals == 0] = 0
        before = torch.nn.functional.pad(keys[:, :, 0].cumsum(2), (1, 0))
        begin, end = (before.gather(2, ranges[..., i].long()) for i in (0, 1))
        if not (end - begin).equal(totals):
            return None
        return (keys if seen is self else self.function(keys, *self.operands[1:])), ranges


class Masks:
    """The unwritten masks of one call of a model. Call its methods outside the model's modes."""

    def __init__(self) -> None:
        self.unwritten: weakref.WeakKeyDictionary[Any, _Expression] = weakref.WeakKeyDictionary()

    def _expression_of(self, tensor: Any) -> _Expression | None:
        """If `tensor` has all the rows of an unwritten mask, as they were made."""
        if type(tensor) is not Tensor or tensor.dim() != 4 or not tensor.is_cpu:
            return None
        for storage, expression in self.unwritten.items():
            batch, _, queries, keys = expression.shape
            if storage.data_ptr() == tensor.data_ptr() and tensor.shape[1:] == (1, queries, keys):
                same_batch = tensor.shape[0] == batch or (batch == 1 and tensor.stride(0) == 0)
                return expression if same_batch and tensor.stride()[2:] == (keys, 1) else None
        return None

    def postpone(self, function: Any, args: Any) -> Tensor | None:
        """The unwritten result of one of OPERATIONS, or None if it is to be computed now."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if len(tensors) < 2 or not all(type(t) is Tensor and t.is_cpu for t in tensors):
            return None
        queries, keys = (max(t.shape[d] if t.dim() > 1 else 1 for t in tensors) for d in (-2, -1))
        if queries * keys < LEAST_PAIRS or max(t.dim() for t in tensors) != 4:
            return None
        operands: list[Any] = []
        for arg in args:
            expression = self._expression_of(arg)
            if expression and expression.function is not torch.where:
                operands.append(expression)
            elif not isinstance(arg, Tensor):
                operands.append(arg)
            elif arg.untyped_storage() not in self.unwritten and (
                arg.dim() < 2 or 1 in arg.shape[-2:]
            ):
                operands.append(arg.clone())
            else:
                return None
        shape = torch.broadcast_shapes(*[getattr(operand, "shape", ()) for operand in operands])
        expression = _Expression(function, operands, shape)
        dtype = expression.rows(slice(1)).dtype
        if shape[1] != 1 or not (
            _adds_least(expression, dtype) if function is torch.where else dtype == torch.bool
        ):
            return None
        result = torch.empty(shape, dtype=dtype)
        self.unwritten[result.untyped_storage()] = expression
        return result.expand(torch.broadcast_shapes(*[tensor.shape for tensor in tensors]))

    def compact(self, mask: Any) -> tuple[Any, Tensor | None]:
        """A mask and ranges for `native.attend`."""
        if self.unwritten and mask is not None:
            expression = self._expression_of(mask)
            if expression and expression.compact:
                return expression.compact
            self.write(mask)
        return mask, None

    def write(self, values: Any) -> None:
        """Writes those of the masks that a tensor among `values` is a view of."""
        tensors: list[Tensor] = []
        substitute(values, Tensor, tensors.append)
        addresses = [
            t.data_ptr() for t in tensors if type(t) is Tensor and t.layout == torch.strided
        ]
        for storage in list(self.unwritten):
            if any(0 <= address - storage.data_ptr() < storage.nbytes() for address in addresses):
                self._write(storage)

    def write_all(self) -> None:
        for storage in list(self.unwritten):
            self._write(storage)

    def _write(self, storage: torch.UntypedStorage) -> None:
        expression = self.unwritten.pop(storage)
        for part in expression.slabs():
            slab = expression.rows(part)
            torch.empty(0, dtype=slab.dtype).set_(storage).view(expression.shape)[:, :, part] = slab


def _adds_least(expression: _Expression, dtype: torch.dtype) -> bool:
    """Whether it is transformers' mask of floats: 0 for a key that is seen, or the least float."""
    seen, *values = expression.operands
    return (
        isinstance(seen, _Expression)
        and dtype.is_floating_point
        and all(not getattr(value, "shape", ()) for value in values)
        and [float(value) for value in values] == [0, torch.finfo(dtype).min]
    )
