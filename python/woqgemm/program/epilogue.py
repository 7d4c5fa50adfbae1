"""Moves the pointwise instructions after a large product into its step, such as an MLP's gate.

They then run on each tile of sums while it is in the cache, and only their result goes to memory.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from woqgemm.program import native
from woqgemm.program.graph import View
from woqgemm.program.steps import Instruction, Operand, Step, dtype_name, number_words

# Fewer rows stream each weight from end to end, and their results stay in the cache anyway.
_LEAST_ROWS = 32
_MOST_BUFFERS = 12  # ProductStep::kMostBuffers


def fuse(items: Sequence[Any], temporary: Collection[int]) -> list[Any]:
    users: dict[int, list[int]] = {}
    for i, item in enumerate(items):
        for view in (*item.reads, *item.writes):
            users.setdefault(view.buffer, []).append(i)
    result, at = [], 0
    while at < len(items):
        step, taken = items[at], list(_chain(items[at], items[at + 1 : at + _MOST_BUFFERS - 1]))
        while taken and not all(
            view.buffer in temporary
            and at <= users[view.buffer][0]
            and users[view.buffer][-1] <= at + len(taken)
            for view in (*step.writes, *[instruction.out for instruction in taken[:-1]])
        ):
            taken.pop()
        result.append(_with_epilogue(step, taken) if taken else step)
        at += 1 + len(taken)
    return result


def _chain(step: Any, following: Sequence[Any]) -> Iterator[Instruction]:
    """The first instructions that read only the step's results and each other's, whole."""
    if not (isinstance(step, Step) and step.kind == "product" and len(step.writes) <= 2):
        return
    rows, cols = step.writes[0].sizes
    if rows < _LEAST_ROWS or any(y[3:] != ((rows, cols), (cols, 1)) for y in step.writes):
        return
    known = {y.shaped((rows * cols,), (1,)) for y in step.writes}
    used = {view.buffer for view in (*step.reads, *step.writes)}
    for item in following:
        if not isinstance(item, Instruction) or item.may_reduce:
            return
        flat = item.merged()
        is_dense = flat.out[3:] == ((rows * cols,), (1,)) and flat.out.dtype in native.FLOATS
        if not (is_dense and flat.reads and {*flat.reads} <= known) or flat.out.buffer in used:
            return
        known.add(flat.out)
        used.add(flat.out.buffer)
        yield flat


def _with_epilogue(step: Step, instructions: Sequence[Instruction]) -> Step:
    rows, cols = step.writes[0].sizes
    out = instructions[-1].out.shaped((rows, cols), (cols, 1))
    held = (*step.writes, *[instruction.out for instruction in instructions[:-1]])
    names: dict[int, str | View] = {
        view.buffer: f"local {number} {dtype_name(view.dtype)} 2 {rows} {cols} {cols} 1"
        for number, view in enumerate(held)
    }
    names[out.buffer] = out

    def name(operand: Operand) -> str | View:
        return names[operand.buffer] if isinstance(operand, View) else number_words(operand)

    words = [name(word) if word in step.writes else word for word in step.words]
    words.append(len(instructions))
    for one in instructions:
        words += (one.operation, -1, len(one.operands), *map(name, (one.out, *one.operands)))
    return Step("product", (*words,), (out,))
