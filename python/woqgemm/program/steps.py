"""What the executor can do, on views: instructions of a loop, and steps that are more than that."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from woqgemm.program.graph import View

Operand = View | float | int


class Instruction(NamedTuple):
    """One of csrc/program/stages.h's operations. All its views have the same sizes.

    In a reduction, `out` has a stride of 0 along the one dimension that is reduced. In an operation
    on matrices, each view has its own last two sizes.
    """

    operation: str
    out: View
    operands: tuple[Operand, ...]

    @property
    def reads(self) -> tuple[View, ...]:
        return tuple([operand for operand in self.operands if isinstance(operand, View)])

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    @property
    def takes_matrices(self) -> bool:
        return self.operation in ("matrix_product", "solve_lower")

    @property
    def may_reduce(self) -> bool:
        return self.operation in ("sum", "largest")

    @property
    def free_rank(self) -> int:
        """How many of the first dimensions may be merged, divided and reordered."""
        return len(self.out.sizes) - 2 * self.takes_matrices

    @property
    def reduced(self) -> int | None:
        """The dimension. One of size 1 is not there to be found, and needs no reducing."""
        found = (d for d, size in enumerate(self.out.sizes) if size > 1 and not self.out.strides[d])
        return next(found, None)

    def with_views(self, views: Iterable[View]) -> "Instruction":
        """`out` comes first."""
        each = iter(views)
        out = next(each)
        return Instruction(
            self.operation,
            out,
            tuple([next(each) if isinstance(o, View) else o for o in self.operands]),
        )

    def merged(self) -> "Instruction":
        """With as few dimensions as the strides allow, in the order of `out`'s memory."""
        views, free = (self.out, *self.reads), self.free_rank
        dims = [d for d, size in enumerate(self.out.sizes[:free]) if size > 1]
        dims.sort(key=lambda d: -self.out.strides[d] or -math.inf)
        sizes: list[int] = []
        strides: list[list[int]] = []
        for d in dims:
            size, own = self.out.sizes[d], [view.strides[d] for view in views]
            if sizes and strides[-1] == [size * stride for stride in own]:
                sizes[-1], strides[-1] = sizes[-1] * size, own
            else:
                sizes.append(size)
                strides.append(own)
        return self.with_views(
            v.shaped((*sizes, *v.sizes[free:]), (*[s[i] for s in strides], *v.strides[free:]))
            for i, v in enumerate(views)
        )


class Step(NamedTuple):
    """`words` are what csrc/program/parse.cpp reads after `kind`, with None for no operand."""

    kind: str
    words: tuple[Any, ...]
    writes: tuple[View, ...]
    # Where in `words` the matrices are whose rows are independent tokens.
    by_row: tuple[int, ...] = ()

    @property
    def reads(self) -> tuple[View, ...]:
        return tuple([w for w in self.words if isinstance(w, View) and w not in self.writes])


def conflict(first: Any, second: Any) -> bool:
    """Whether the order of two instructions, steps or nodes matters."""
    return any(
        written.buffer == view.buffer
        for a, b in ((first, second), (second, first))
        for written in a.writes
        for view in (*b.reads, *b.writes)
    )


def number_words(value: float) -> str:
    return f"{'integer' if type(value) is int else 'float'} {value!r}"


def dtype_name(dtype: torch.dtype) -> str:
    return "uint8" if dtype == torch.bool else str(dtype).removeprefix("torch.")
