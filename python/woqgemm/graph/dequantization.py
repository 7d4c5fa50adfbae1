"""Reads a matmul's weight as `(codes - zeros) * scales + offsets`, through any views.

The walk goes from the matmul towards the graph's inputs. It carries an index map, which says for
the tensor in hand which n and k of W[n, k] each element belongs to. At the end of each branch the
map tells a scale a row from a scale a group, and an N x K weight from a K x N one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from woqgemm.graph.nodes import (
    CONVERT,
    RESHAPES,
    Declined,
    add,
    aten,
    is_tensor,
    known_equal,
    source,
    value,
)

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_WIDE_INTEGERS = (torch.int16, torch.int32, torch.int64)
_MAX_DEPTH = 16  # the longest dequantization that is known, torchao's, has 9 nodes


class _Digit(NamedTuple):
    """Part of an index: it counts to `size`, and each count moves `axis` (n or k) by `step`."""

    axis: str
    size: int
    step: int


# The digits of each dimension, the most significant first. A broadcast dimension has none.
_IndexMap = tuple[tuple[_Digit, ...], ...]


def _merged(index_map: _IndexMap) -> list[_Digit]:
    digits: list[_Digit] = []
    for digit in (digit for dimension in index_map for digit in dimension if digit.size > 1):
        if digits and digits[-1].axis == digit.axis and digits[-1].step == digit.size * digit.step:
            digit = digit._replace(size=digit.size * digits.pop().size)
        digits.append(digit)
    return digits


def _reshaped(index_map: _IndexMap, shape: Sequence[int]) -> _IndexMap | None:
    digits = _merged(index_map)
    dimensions = []
    for size in reversed(shape):
        taken: list[_Digit] = []
        while size > 1:
            digit = digits.pop()
            if size % digit.size:
                if digit.size % size:
                    return None
                digits.append(_Digit(digit.axis, digit.size // size, digit.step * size))
                digit = digit._replace(size=size)
            taken.insert(0, digit)
            size //= digit.size
        dimensions.append(tuple(taken))
    return tuple(reversed(dimensions))


def _before_broadcast(index_map: _IndexMap, shape: Sequence[int]) -> _IndexMap:
    trailing = index_map[len(index_map) - len(shape) :]
    return tuple(digits if size > 1 else () for digits, size in zip(trailing, shape, strict=True))


def _shape(node: Node) -> list[int]:
    """Guards on sizes that are symbolic: a kernel serves one N and K."""
    return [int(size) for size in value(node).shape]


@dataclass(frozen=True)
class Operand:
    """A tensor of the graph, or a number, and how W[n, k] indexes it."""

    node: Node | float
    digits: tuple[_Digit, ...] = ()
    component: int | None = None  # an index into a last dimension that the digits leave out

    @staticmethod
    def interleaved(node: Node, group_size: int, component: int) -> "Operand":
        """`node` is [groups, N, components]."""
        groups, n, _ = _shape(node)
        return Operand(node, (_Digit("k", groups, group_size), _Digit("n", n, 1)), component)

    @staticmethod
    def along_n(node: Node, n: int, x_dtype: torch.dtype) -> "Operand":
        """`node` has n elements, all in its last dimension."""
        rank = value(node).dim()
        index_map = tuple((_Digit("n", n, 1),) if d == rank - 1 else () for d in range(rank))
        operand = _Reader(x_dtype).operand(node, index_map)
        assert isinstance(operand.node, Node)
        if value(operand.node).dtype in _FLOATS and operand.extent("n") == n:
            return operand
        return Operand(node, tuple(_merged(index_map)))

    def extent(self, axis: str) -> int:
        return math.prod(digit.size for digit in self.digits if digit.axis == axis)

    def is_transposed(self) -> bool:
        """Whether neighbours in memory differ in n, as in a K x N weight."""
        if not isinstance(self.node, Node) or not self.digits:
            return False
        tensor = value(self.node)
        return (self.digits[-1].axis == "n") == known_equal(tensor.stride(-1), 1)

    def run_length(self, axis: str, size: int) -> int | None:
        """How many consecutive n or k share an element; None if the sharers are scattered."""
        step = min((digit.step for digit in self.digits if digit.axis == axis), default=size)
        return step if step * self.extent(axis) == size else None

    def as_matrix(self, like: Node, n: int) -> Node:
        """Adds the views that make it [N, K], [N, groups], [N, 1] or [1, 1]."""
        if not isinstance(self.node, Node):
            device = torch.device("cpu")
            return add(
                like, aten.full.default, [1, 1], self.node, dtype=torch.float32, device=device
            )
        node, digits = self.node, self.digits
        if self.component is not None:
            node = add(like, aten.select.int, node, -1, self.component)
        order = sorted(range(len(digits)), key=lambda i: (digits[i].axis == "k", -digits[i].step))
        if order != sorted(order):
            node = _reshape(like, node, [digit.size for digit in digits])
            node = add(like, aten.permute.default, node, order)
        rows, columns = self.extent("n"), self.extent("k")
        node = _reshape(like, node, [rows, columns])
        if rows < n and columns > 1:
            node = add(like, aten.expand.default, node, [n, columns])
        return node

    def as_vector(self, like: Node, n: int) -> Node:
        if isinstance(self.node, Node) and _shape(self.node) == [n]:
            return self.node
        return _reshape(like, self.as_matrix(like, n), [n])


def _reshape(like: Node, node: Node, shape: list[int]) -> Node:
    return node if _shape(node) == shape else add(like, aten.reshape.default, node, shape)


def _keeps_precision(dtype: torch.dtype, x_dtype: torch.dtype) -> bool:
    """Whether rounding to `dtype` loses no more than the matmul's own type does."""
    return dtype in _FLOATS and torch.finfo(dtype).eps <= torch.finfo(x_dtype).eps


def _can_skip_conversion(node: Node, x_dtype: torch.dtype) -> bool:
    before, after = value(source(node)).dtype, value(node).dtype
    if before in (torch.int8, torch.uint8):
        return after is before or after in _FLOATS or after in _WIDE_INTEGERS
    if before in _WIDE_INTEGERS and after in _WIDE_INTEGERS:
        return after.itemsize >= before.itemsize
    if before in _FLOATS or before in _WIDE_INTEGERS:
        return after is before or _keeps_precision(after, x_dtype)
    return False


class _Reader:
    def __init__(self, x_dtype: torch.dtype) -> None:
        self.x_dtype = x_dtype
        self.parameters: dict[str, Operand] = {}

    def skip_views(self, node: Node, index_map: _IndexMap) -> tuple[Node, _IndexMap]:
        while True:
            before: _IndexMap | None = None
            if node.target is CONVERT and _can_skip_conversion(node, self.x_dtype):
                before = index_map
            elif node.target in RESHAPES:
                before = _reshaped(index_map, _shape(source(node)))
            elif node.target is aten.expand.default:
                before = _before_broadcast(index_map, _shape(source(node)))
            elif node.target is aten.permute.default:
                assert isinstance(node.args[1], Sequence)
                places = [int(str(dim)) % len(index_map) for dim in node.args[1]]
                before = tuple(index_map[places.index(dim)] for dim in range(len(places)))
            if before is None:
                return node, index_map
            node, index_map = source(node), before

    def operand(self, argument: object, index_map: _IndexMap) -> Operand:
        if isinstance(argument, int | float):
            return Operand(float(argument))
        if not isinstance(argument, Node) or not is_tensor(argument):
            raise Declined("the weight depends on a symbolic number")
        node, index_map = self.skip_views(argument, _before_broadcast(index_map, _shape(argument)))
        return Operand(node, tuple(_merged(index_map)))

    def read(self, node: Node, index_map: _IndexMap, steps: Sequence[str]) -> Operand:
        """Returns the codes under `node`. `steps` are the parameters that may still be met."""
        node, index_map = self.skip_views(node, _before_broadcast(index_map, _shape(node)))
        dtype = value(node).dtype
        if dtype is torch.int8:
            return Operand(node, tuple(_merged(index_map)))
        if not dtype.is_floating_point and node.target not in _STEPS:
            raise Declined(f"the codes are {dtype}; only int8 ones are read in place")
        step = _STEPS.get(node.target, "")
        if step not in steps or node.kwargs.get("alpha", 1) != 1:
            raise Declined("the weight is not (codes - zeros) * scales + offsets")
        if not _keeps_precision(dtype, self.x_dtype) and not (
            step == "zeros" and dtype in _WIDE_INTEGERS
        ):
            raise Declined(f"the weight is rounded to {dtype}, which is coarser than x")
        codes, parameter = node.args
        if step != "zeros" and _codes_size(parameter) > _codes_size(codes):
            codes, parameter = parameter, codes
        if not isinstance(codes, Node):
            raise Declined("the weight is not (codes - zeros) * scales + offsets")
        self.parameters[step] = self.operand(parameter, index_map)
        return self.read(codes, index_map, steps[steps.index(step) + 1 :])


_STEPS: dict[object, str] = {
    aten.add.Tensor: "offsets",
    aten.mul.Tensor: "scales",
    aten.sub.Tensor: "zeros",
}


_TRANSPARENT = {*RESHAPES, CONVERT, aten.expand.default, aten.permute.default, aten.slice.Tensor}


def _byte_tensors(argument: object) -> Iterator[Tensor]:
    """The 8-bit tensors from which a few elementwise steps and views make `argument`."""
    level = {argument} if isinstance(argument, Node) else set()
    for _ in range(_MAX_DEPTH):
        below: set[Node] = set()
        for node in filter(is_tensor, level):
            tags = getattr(node.target, "tags", ())
            if value(node).dtype.itemsize == 1 and value(node).dtype is not torch.bool:
                yield value(node)
            elif node.target in _TRANSPARENT or torch.Tag.pointwise in tags:
                below.update(node.all_input_nodes)
        level = below


def _codes_size(argument: object) -> int:
    return max((int(tensor.numel()) for tensor in _byte_tensors(argument)), default=0)


def is_quantized(weight: Node) -> bool:
    return any(True for _ in _byte_tensors(weight))


def _check_sizes_can_be_fixed(matrix: Node) -> None:
    """Dynamo makes a weight's sizes symbolic unless it is a module's; a guard can undo that."""
    for size in value(matrix).shape[-2:]:
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
            wanted = _symbols_that_must_vary(size.node.shape_env)
            if not size.node.has_hint() or size.node.expr.free_symbols & wanted:
                raise Declined("N or K is dynamic")


def _symbols_that_must_vary(shape_env: Any) -> set[Any]:
    if not shape_env.tracked_fakes:  # an exported program, which cannot compile again
        return set(shape_env.var_to_range)
    symbols = set()
    for tracked in shape_env.tracked_fakes:
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for dim, constraint in enumerate(constraints):
            size = tracked.fake.shape[dim]
            if constraint and not constraint.warn_only and isinstance(size, torch.SymInt):
                symbols |= size.node.expr.free_symbols
    return symbols


@dataclass(frozen=True)
class Weight:
    n: int
    k: int
    group_size: int  # 0 is one group a row
    operands: dict[str, Operand]  # codes, and whichever of scales, zeros and offsets it has


def read_weight(matrix: Node, x_dtype: torch.dtype) -> Weight:
    """Describes the right-hand side of a matmul, [1, ..., K, N], or raises Declined."""
    _check_sizes_can_be_fixed(matrix)
    *ones, k, n = _shape(matrix)
    if n == 0 or k == 0:
        raise Declined("the weight is empty")
    index_map = (*(() for _ in ones), (_Digit("k", k, 1),), (_Digit("n", n, 1),))
    reader = _Reader(x_dtype)
    codes = reader.read(matrix, index_map, ("offsets", "scales", "zeros"))
    if (codes.extent("n"), codes.extent("k")) != (n, k):
        raise Declined("the codes are broadcast")
    group_sizes = {_group_size(name, p, n, k) for name, p in reader.parameters.items()} - {k}
    if len(group_sizes) > 1:
        raise Declined("the scales, zeros and offsets have different group sizes")
    return Weight(n, k, max(group_sizes, default=0), {"codes": codes, **reader.parameters})


def _group_size(name: str, parameter: Operand, n: int, k: int) -> int:
    if isinstance(parameter.node, Node):
        dtype = value(parameter.node).dtype
        integers = (torch.int8, torch.uint8, *_WIDE_INTEGERS) if name == "zeros" else ()
        if dtype not in (*_FLOATS, *integers):
            raise Declined(f"the {name} are {dtype}")
    if parameter.run_length("n", n) not in (1, n):
        raise Declined(f"the {name} are shared by several output channels")
    group_size = parameter.run_length("k", k)
    if group_size is None:
        raise Declined(f"the {name} are shared by inputs that are not consecutive")
    if group_size != k and group_size % 16:
        raise Declined(f"the group size is {group_size}, which is no multiple of 16")
    return group_size
