"""Finds the work after a linear that its kernel can do: a scale, a bias and a residual."""

from typing import Any

import torch
from torch.fx import Node

from woqgemm.graph.dequantization import Operand
from woqgemm.graph.match import Linear
from woqgemm.graph.nodes import CONVERT, aten, is_reshape, is_tensor, known_equal, only_user, value


def per_channel(argument: object, result: Node, n: int, *, scalar: bool) -> Operand | None:
    """`argument`, if it holds one value for each of the n columns of `result`, or one for all."""
    if isinstance(argument, int | float):
        return Operand(float(argument)) if scalar else None
    if not isinstance(argument, Node) or not is_tensor(argument):
        return None
    shape = value(argument).shape
    if not value(argument).dtype.is_floating_point or value(argument).dtype.itemsize == 1:
        return None
    if not all(known_equal(size, 1) for size in shape[:-1]):
        return None
    if shape and known_equal(shape[-1], n):
        return Operand.along_n(argument, n, value(result).dtype)
    if scalar and known_equal(value(argument).numel(), 1):
        return Operand.along_n(argument, 1, value(result).dtype)
    return None


_AFTER_MATMUL: dict[object, str] = {aten.mul.Tensor: "scales", aten.add.Tensor: "bias"}


def absorb_scale_and_bias(linear: Linear, computed: set[Node]) -> None:
    """Takes in `* scales` and `+ bias` after the matmul, so that they precede its one rounding."""
    node, dtype = linear.node, value(linear.node).dtype
    while "bias" not in linear.operands and linear.addend is None:
        user = only_user(node)
        if user is None or not is_tensor(user) or value(user).dtype is not dtype:
            return
        if value(user).dim() == 0 or not known_equal(value(user).shape[-1], linear.n):
            return
        if not is_reshape(user) and user.target is not CONVERT:
            name = _AFTER_MATMUL.get(user.target)
            if name is None or user.kwargs or value(user).dim() != value(node).dim():
                return
            if name == "scales" and not linear.operands.keys().isdisjoint(("scales", "offsets")):
                return
            other: Any = user.args[1] if user.args[0] is node else user.args[0]
            if isinstance(other, Node) and other in computed:
                return
            if name == "bias" and is_tensor(other) and value(other).dim() != 1:
                return  # a residual of one row: as an epilogue it shares the kernel of other M
            operand = per_channel(other, user, linear.n, scalar=name == "scales")
            if operand is None:
                return
            linear.operands[name] = operand
            linear.absorbed.append((user, node))
        node = user


def residual_sum(node: Node) -> Node | None:
    """The sum of a residual and this result, if only pointwise work lies between the two."""
    while (user := only_user(node)) is not None and is_tensor(user):
        if not known_equal(value(user).numel(), value(node).numel()):
            break
        if user.target is aten.add.Tensor and all(
            isinstance(term, Node) and is_tensor(term) and _is_like(term, user)
            for term in user.args
        ):
            return user
        if not is_reshape(user) and torch.Tag.pointwise not in getattr(user.target, "tags", ()):
            break
        node = user
    return None


def _is_like(a: Node, b: Node) -> bool:
    return value(a).dtype is value(b).dtype and known_equal(value(a).numel(), value(b).numel())
