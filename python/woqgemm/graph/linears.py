"""Finds the quantized linears of a graph. It reads the graph, and changes nothing."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from woqgemm import ops
from woqgemm.codegen import FORMATS
from woqgemm.core import aten_int4
from woqgemm.core.names import PRECISIONS
from woqgemm.core.schemas import bind
from woqgemm.graph.dequantization import Operand, is_quantized, read_weight
from woqgemm.graph.epilogues import absorb_scale_and_bias, per_channel
from woqgemm.graph.job import DTYPES, FLOAT_DTYPES, WEIGHT_OPERANDS, Job, dtype_name
from woqgemm.graph.match import Linear
from woqgemm.graph.nodes import (
    RESHAPES,
    Declined,
    aten,
    known_equal,
    module_path,
    source,
    value,
)

_MAX_FEATURES = 1 << 24  # woq::kMaxFeatures

_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_OURS = (ops.linear, ops.linear_packed)
_MXFP4_X = (ops.mxfp4_linear, ops.mxfp4_linear_packed)
_ATEN_INT8 = aten._weight_int8pack_mm.default
_ATEN_INT4 = aten._weight_int4pack_mm_for_cpu.default
_LINEARS = frozenset({*_MATMULS, *_OURS, *_MXFP4_X, _ATEN_INT8, _ATEN_INT4})


class Unmatched(NamedTuple):
    """A linear that is left as it is."""

    name: str
    reason: str


def find_linears(graph: Graph) -> Iterator[tuple[int, Linear | Unmatched]]:
    """Yields each linear of the forward pass, with its position: as a match, or as declined."""
    computed = _nodes_after_a_linear(graph)
    candidates = [node for node in graph.nodes if _is_linear(node)]
    for position, node in enumerate(candidates):
        try:
            linear = _match(node, position, computed)
        except Declined as reason:
            yield position, Unmatched(module_path(node), str(reason))
            continue
        # Siblings run at once, so none may need another's result.
        inputs = [o.node if isinstance(o, Operand) else o for o in linear.operands.values()]
        if "g_idx" in linear.operands or not computed.isdisjoint(inputs):
            linear.can_have_siblings = False
        yield position, linear


def _nodes_after_a_linear(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        if node.target in _LINEARS or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _is_linear(node: Node) -> bool:
    if node.target not in _LINEARS or node.meta.get("partitioner_tag") == "is_backward":
        return False
    try:
        return node.target is not aten.bmm.default or _shared_matrix(source(node, 1)) is not None
    except Declined:
        return False


def _shared_matrix(batch: Node) -> Node | None:
    """The one matrix that a batch repeats, as F.linear makes of the weight for a sliced x."""
    k, n = value(batch).shape[-2:]
    node, repeated = batch, False
    while node.target in RESHAPES or node.target is aten.expand.default:
        repeated |= node.target is aten.expand.default
        node = source(node)
        shape = value(node).shape
        if len(shape) < 2 or not (known_equal(shape[-2], k) and known_equal(shape[-1], n)):
            return None
        if repeated and all(known_equal(size, 1) for size in shape[:-2]):
            return node
    return None


def _match(node: Node, position: int, computed: set[Node]) -> Linear:
    if node.target in _MXFP4_X:
        raise Declined("x is MXFP4, so the prebuilt operator runs")
    x = source(node, 1 if node.target is aten.addmm.default else 0)
    if value(x).device.type != "cpu":
        raise Declined(f"x is on {value(x).device}")
    if node.target in _MATMULS and not is_quantized(source(node, -1)):
        raise Declined("the weight is not quantized")
    if value(x).dtype not in FLOAT_DTYPES or value(node).dtype not in FLOAT_DTYPES:
        raise Declined(f"x is {value(x).dtype} and the result is {value(node).dtype}")
    if known_equal(value(x).numel(), 0) or known_equal(value(node).numel(), 0):
        raise Declined("the product is empty")

    job = Job("int8", 0, 0, "auto", False, dtype_name(value(node).dtype))
    linear = Linear(node, module_path(node), position, x, 0, job, {})
    if node.target in _OURS:
        linear.job, linear.n, operands = read_our_operator(node)
        linear.operands.update(operands)
        return linear
    if node.target is _ATEN_INT8:
        _read_aten_int8(linear)
    elif node.target is _ATEN_INT4:
        _read_aten_int4(linear)
    else:
        _read_matmul(linear)
    if max(linear.n, linear.job.k) > _MAX_FEATURES:
        raise Declined(f"N or K is over {_MAX_FEATURES}")
    absorb_scale_and_bias(linear, computed)
    linear.operands.setdefault("scales", Operand(1.0))
    return linear


def read_our_operator(node: Node) -> tuple[Job, int, dict[str, Node]]:
    """The job, N and operands of a call of linear or dequantize, packed or not.

    A malformed call is declined, so that the operator itself says what is wrong with it.
    """
    assert isinstance(node.target, torch._ops.OpOverload)
    call = bind(node.target, node.args, dict(node.kwargs))
    names = (*WEIGHT_OPERANDS, "packed", "bias")
    operands = {name: call[name] for name in names if call.get(name) is not None}
    ranks = {"codes": (2,), "packed": (1,), "bias": (1,), "g_idx": (1,)}
    for name, operand in operands.items():
        tensor = value(operand)
        if tensor.dim() not in ranks.get(name, (0, 1, 2)) or tensor.dtype not in DTYPES:
            raise Declined(f"{name} is {tensor.dtype} of shape {list(tensor.shape)}")
    job = Job(
        call["format"],
        int(call["in_features"]),
        int(call["group_size"]),
        call.get("precision", "auto"),
        call.get("batch_invariant", False),
        dtype_name(value(node).dtype),
    )
    if job.format not in FORMATS or job.precision not in PRECISIONS:
        raise Declined("the format or the precision is unknown")
    if job.group_size < 0 or job.group_size % 16:
        raise Declined(f"the group size is {job.group_size}")
    n = call["out_features"] if "packed" in operands else value(operands["codes"]).shape[0]
    return job, int(n), operands


def _read_aten_int8(linear: Linear) -> None:
    codes, scales = source(linear.node, 1), source(linear.node, 2)
    linear.n, k = map(int, value(codes).shape)
    if value(scales).dim() != 1 or not known_equal(value(scales).shape[0], linear.n):
        raise Declined("the scales are not one a row")
    linear.job = dataclasses.replace(linear.job, k=k)
    linear.operands = {"codes": codes, "scales": scales}


def _read_aten_int4(linear: Linear) -> None:
    codes, group_size, parameters = (
        source(linear.node, 1),
        linear.node.args[2],
        source(linear.node, 3),
    )
    linear.n, k = int(value(codes).shape[0]), 2 * int(value(codes).shape[1])
    if not isinstance(group_size, int) or group_size % 32 or k % group_size or linear.n % 16:
        raise Declined("N or the group size is not one that ATen takes")
    if list(value(parameters).shape) != [k // group_size, linear.n, 2]:
        raise Declined("the scales and zeros are not [groups, N, 2]")
    order = aten_int4.order_here()
    if order is None or not value(codes).is_contiguous():
        raise Declined("this build of ATen packs int4 in an order that is not known")
    linear.job = dataclasses.replace(
        linear.job, format="int4", k=k, group_size=group_size, aten_order=order
    )
    linear.operands = {
        "codes": codes,
        "scales": Operand.interleaved(parameters, group_size, 0),
        "offsets": Operand.interleaved(parameters, group_size, 1),  # which ATen calls zeros
    }


def _read_matmul(linear: Linear) -> None:
    node = linear.node
    if node.kwargs.get("alpha", 1) != 1 or node.kwargs.get("beta", 1) != 1:
        raise Declined("addmm has an alpha or a beta")
    matrix = source(node, -1)
    if node.target is aten.bmm.default:
        matrix = _shared_matrix(matrix) or matrix
    weight = read_weight(matrix, value(linear.x).dtype)
    linear.n, linear.operands = weight.n, dict(weight.operands)
    linear.job = dataclasses.replace(linear.job, k=weight.k, group_size=weight.group_size)
    if node.target is aten.addmm.default:
        bias = per_channel(source(node), node, linear.n, scalar=False)
        if bias is None:
            linear.addend = source(node)
        else:
            linear.operands["bias"] = bias
