"""Runs recorded nodes by torch's own kernels: for what the executor lacks, and to check it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from woqgemm.program import native
from woqgemm.program.graph import APPEND, Node, View, substitute

# A program rounds where torch does, so what differs is the order of sums and the last bit of
# functions such as exp. These bound what that grows to in one layer, relative to a row's norm.
_FP32_TOLERANCE = 2e-3
_ROUNDED_TOLERANCE = 3e-2  # with 16-bit floats or 8-bit x
_ATTENTION_TOLERANCE = 0.1  # attention that is spelled out in 16 bits rounds its scores


class Mismatch(Exception):
    """A program, or a step of it, gave another result than torch."""


def call(node: Node, address_of: Callable[[int], int], attend: Any = native.attend) -> None:
    def tensor(view: View) -> Tensor:
        return view.tensor(address_of(view.buffer))

    args = substitute(node.args, View, tensor)
    if node.op is APPEND:
        args[1][:, :, -args[0].shape[2] :].copy_(args[0])
        return
    op = attend if node.op is native.attend else node.op
    result = op(*args, **dict(substitute(node.kwargs, View, tensor)))
    if node.made:
        for view, value in zip(node.made, tensors_in(result), strict=True):
            tensor(view).copy_(value)


def tensors_in(result: object) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)  # type: ignore[call-overload]


def run(nodes: Sequence[Node], addresses: Mapping[int, int], attend: Any = native.attend) -> None:
    """A buffer that has no address gets memory for as long as it is in use."""
    last_use = {view.buffer: i for i, n in enumerate(nodes) for view in n.reads + n.writes}
    scratch: dict[int, Tensor] = {}
    written: set[int] = set()

    def address_of(buffer: int) -> int:
        return addresses[buffer] if buffer in addresses else scratch[buffer].data_ptr()

    for i, node in enumerate(nodes):
        for view in node.writes:
            if view.buffer not in addresses and view.buffer not in scratch:
                scratch[view.buffer] = torch.empty(view.offset + view.span, dtype=torch.uint8)
        if node.recognized and node.changed[0].buffer in written:
            out = node.changed[0].tensor(address_of(node.changed[0].buffer))
            spelled_out = out.clone()
            call(node, address_of, attend)
            rounded = out.dtype != torch.float32
            _compare(out, spelled_out, _ATTENTION_TOLERANCE if rounded else _FP32_TOLERANCE)
        else:
            call(node, address_of, attend)
        written.update(view.buffer for view in node.writes)
        for view in node.reads + node.writes:
            if last_use[view.buffer] == i:
                scratch.pop(view.buffer, None)


def run_as_recorded(nodes: Sequence[Node], addresses: Mapping[int, int]) -> None:
    """With the bits that the module's own code gives."""
    run([node for node in nodes if not node.recognized], addresses)


def check(
    nodes: Sequence[Node], addresses: Mapping[int, int], program: Callable[[], None], attend: Any
) -> None:
    """Runs `nodes`, and then `program` from the same state, and compares all that they wrote.

    It leaves the program's results; or after a Mismatch, the state from which it began.
    """
    views = {view: None for n in nodes for view in _written(n) if view.buffer in addresses}
    written = [view.tensor(addresses[view.buffer]) for view in views]
    before = [tensor.clone() for tensor in written]

    def restore() -> None:
        for tensor, values in zip(written, before, strict=True):
            tensor.copy_(values)

    rounds = any(
        "int8" in node.args or any(view.dtype in native.FLOATS[1:] for view in node.writes)
        for node in nodes
    )
    try:
        run(nodes, addresses, attend)
        expected = [tensor.clone() for tensor in written]
        restore()
        program()
        for actual, values in zip(written, expected, strict=True):
            _compare(actual, values, _ROUNDED_TOLERANCE if rounds else _FP32_TOLERANCE)
    except Mismatch:
        restore()
        raise


def _written(node: Node) -> tuple[View, ...]:
    if node.op is not APPEND:
        return node.writes
    added, whole = node.args
    return (whole.narrowed(2, whole.sizes[2] - added.sizes[2], added.sizes[2]),)


def _compare(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """One row in twenty may differ, as when a router's near tie falls the other way."""
    if actual.numel() == 0:
        return
    width = actual.shape[-1] if actual.dim() else 1
    kind = torch.float32 if actual.dtype in native.FLOATS else torch.float64
    ours, theirs = (t.to(kind).reshape(-1, width) for t in (actual, expected))
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    error = (ours - theirs).masked_fill(same, 0).norm(dim=1)
    size = theirs.nan_to_num(0, 0, 0).norm(dim=1)
    allowed = tolerance * (size + size.mean()) if actual.is_floating_point() else 0
    if (wrong := int((~(error <= allowed)).sum())) > len(error) // 20:
        raise Mismatch(f"{wrong} of {len(error)} rows of a result differed from torch's")
