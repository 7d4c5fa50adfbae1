"""Groups instructions into loops.

A loop divides its work into *parts*, such as tokens or heads, of which none needs another. A thread
takes a *chunk* of parts through all the instructions, so that what one leaves for the next stays
in its cache. A buffer that only one loop uses is *local*: it holds one chunk.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from woqgemm.program.graph import View
from woqgemm.program.steps import Instruction, Step, conflict

# An instruction on fewer values starts no loop, and a chunk's largest has about this many: with
# three operands of fp32, they fit L1.
_CHUNK_VALUES = 2048
_WHOLE_VECTORS = 64  # values: a multiple of every ISA's lanes, and of a cache line's elements
_ENOUGH_PARTS = 16
_MUCH_SMALLER = 64


@dataclass
class Loop:
    """Unless `parts` is 1, the first dimension of each instruction is the parts."""

    parts: int
    instructions: list[Instruction] = field(default_factory=list)

    @property
    def reads(self) -> list[View]:
        return [view for instruction in self.instructions for view in instruction.reads]

    @property
    def writes(self) -> list[View]:
        return [instruction.out for instruction in self.instructions]


def splits(instruction: Instruction, parts: int) -> Iterator[Instruction]:
    """Each way to give a merged instruction a first dimension of `parts`."""
    out = instruction.out
    for d, size in enumerate(out.sizes[: instruction.free_rank]):
        if size % parts == 0 and out.strides[d]:
            inner = size // parts
            sizes = (parts, *out.sizes[:d], inner)
            yield instruction.with_views(
                v.shaped((*sizes, *v.sizes[d + 1 :]), (inner * v.strides[d], *v.strides))
                for v in (out, *instruction.reads)
            )


def part_bytes(view: View) -> int:
    """The stride s for which the view's part p is just where (address // s) % parts is p, or 0."""
    parts, step = view.sizes[0], view.strides[0]
    if step == 0 or view.offset < 0 or view.offset % view.dtype.itemsize:
        return 0
    last = view.offset // view.dtype.itemsize % (step * parts)
    for size, stride in zip(view.sizes[1:], view.strides[1:], strict=True):
        if stride % (step * parts):
            last += (size - 1) * stride
    return step * view.dtype.itemsize if last < step else 0


class _Attempt:
    """Takes as many instructions into a loop as it can, from the first on."""

    def __init__(self, first: Instruction, parts: int) -> None:
        self.loop = Loop(parts)
        self.before: list[Instruction] = []  # those that do not fit, and can run first
        self._steps: dict[int, list[int]] = {}
        self._written: set[int] = set()
        self._take(first, must=True)

    def _take(self, split: Instruction, *, must: bool = False) -> bool:
        """All uses of a buffer that the loop writes must agree on where its parts lie."""
        steps: dict[int, list[int]] = {}
        for view in (split.out, *split.reads):
            steps.setdefault(view.buffer, [*self._steps.get(view.buffer, ())]).append(
                part_bytes(view)
            )
        for buffer, found in steps.items():
            is_written = buffer in self._written or buffer == split.out.buffer
            if not must and is_written and len(found) > 1 and not min(found) == max(found) > 0:
                return False
        self._steps |= steps
        self._written.add(split.out.buffer)
        self.loop.instructions.append(split)
        return True

    def extend(self, rest: Sequence[Instruction]) -> "_Attempt":
        for instruction in rest:
            if any(self._take(split) for split in splits(instruction, self.loop.parts)):
                continue
            if conflict(self.loop, instruction):
                break
            self.before.append(instruction)
        return self

    def merit(self) -> tuple[int, int, int]:
        first = self.loop.instructions[0].out
        work = sum(instruction.out.numel for instruction in self.loop.instructions)
        return work, min(self.loop.parts, _ENOUGH_PARTS), first.strides[0]


def _grouped(instructions: list[Instruction]) -> list[Loop]:
    loops: list[Loop] = []
    while instructions:
        first, attempts = instructions[0], []
        if first.out.numel >= _CHUNK_VALUES:
            attempts = [
                _Attempt(split, parts).extend(instructions[1:])
                for parts in _candidates(instructions)
                for split in splits(first, parts)
            ]
        if not attempts:
            if not loops or loops[-1].parts > 1:
                loops.append(Loop(1))
            loops[-1].instructions.append(instructions.pop(0))
            continue
        best = max(attempts, key=_Attempt.merit)
        del instructions[: len(best.before) + len(best.loop.instructions)]
        loops += [*_grouped(best.before), best.loop]
    return loops


def _candidates(instructions: Sequence[Instruction]) -> list[int]:
    """The sizes of its own dimensions, and of those that later instructions could not merge."""
    sizes = {size for instruction in instructions[:24] for size in instruction.out.sizes}
    return sorted(
        size for size in sizes if any(own % size == 0 for own in instructions[0].out.sizes)
    )


def _small_first(run: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The small items that can run before all the large ones, and the rest.

    Among the large ones they would end a loop: a call of torch always does, and a gate for each
    head or a norm's weight has no part for each token.
    """
    sizes = [max((view.numel for view in item.writes), default=0) for item in run]
    most = max(sizes, default=0) // _MUCH_SMALLER
    small, rest = [], []
    read: set[int] = set()
    written: set[int] = set()
    for item, size in zip(run, sizes, strict=True):
        reads, writes = ({view.buffer for view in views} for views in (item.reads, item.writes))
        must_wait = (
            getattr(item, "is_deferred", False) or writes & read or written & (reads | writes)
        )
        is_fill = isinstance(item, Instruction) and not reads  # its buffer may be the loop's own
        if size <= most and not (must_wait or is_fill):
            small.append(item)
        else:
            rest.append(item)
            read |= reads
            written |= writes
    return small, rest


def group(items: Sequence[Any]) -> list[Any]:
    """Each run of instructions becomes loops."""
    result: list[Any] = []
    for is_step, run in _runs(items, Step):
        for part in [run] if is_step else _small_first(run):
            for is_loop, own in _runs(part, Instruction):
                result += _grouped([item.merged() for item in own]) if is_loop else own
    return result


def _runs(items: Sequence[Any], kind: type) -> list[tuple[bool, list[Any]]]:
    return [(key, list(run)) for key, run in groupby(items, lambda item: isinstance(item, kind))]


def arranged(instruction: Instruction, *, has_parts: bool) -> tuple[Instruction, int]:
    """With the two dimensions last that the kernel should take. Also returns the parts' one."""
    if instruction.takes_matrices:
        return instruction, 0 if has_parts else -1
    views, reduced = (instruction.out, *instruction.reads), instruction.reduced
    sizes = instruction.out.sizes
    dims = [d for d, size in enumerate(sizes) if size > 1]

    def suits_vectors(d: int) -> tuple[bool, int, int]:
        dense = sum(view.strides[d] == 1 for view in views)
        scattered = sum(view.strides[d] > 1 for view in views)
        return sizes[d] >= 8, (dense - 4 * scattered) * (sizes[d] >= 8), sizes[d]

    last = sorted(dims, key=suits_vectors)[-1:]
    if reduced is not None and reduced not in last:
        last.insert(0, reduced)
    # The parts' dimension is only a chunk long when it runs.
    # An operand that is dense only along the rows can be transposed in squares.
    others = sorted(
        (d for d in dims if d not in last),
        key=lambda d: (
            (d or not has_parts) and (any(v.strides[d] == 1 for v in views) * 1024 + 1) * sizes[d]
        ),
    )
    order = others + last
    result = [view.permuted(order) for view in views]
    missing = max(2 - len(order), 0)
    for _ in range(missing):
        result = [view.unsqueezed(0) for view in result]
    return instruction.with_views(result), order.index(0) + missing if has_parts else -1


def chunk_of(loop: Loop) -> int:
    largest = max(instruction.out.numel for instruction in loop.instructions) // loop.parts
    chunk = max(_CHUNK_VALUES // largest, 1)
    if largest < _WHOLE_VECTORS:  # the parts are what the vectors run along
        chunk = math.ceil(chunk / _WHOLE_VECTORS) * _WHOLE_VECTORS
    return min(chunk, loop.parts)


def local_steps(loop: Loop, sizes: dict[int, int]) -> dict[int, int]:
    """`part_bytes` of each buffer in `sizes` that the loop could hold a chunk of."""
    steps: dict[int, set[int]] = {}
    for view in (*loop.reads, *loop.writes):
        if view.buffer in sizes:
            steps.setdefault(view.buffer, set()).add(part_bytes(view))
    alike = {buffer: min(found) for buffer, found in steps.items() if len(found) == 1}
    return {b: step for b, step in alike.items() if step and sizes[b] % (step * loop.parts) == 0}


def in_chunk(view: View, chunk: int) -> View:
    """The same view of a local buffer."""
    parts = view.sizes[0]
    whole = view.strides[0] * parts
    outer, inner = divmod(view.offset, whole * view.dtype.itemsize)
    strides = [stride if stride % whole else stride // parts * chunk for stride in view.strides]
    offset = outer * view.strides[0] * chunk * view.dtype.itemsize + inner
    return view._replace(offset=offset, strides=tuple(strides))
