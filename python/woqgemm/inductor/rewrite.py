"""Replaces matched linears with jobs."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node

from woqgemm import ops
from woqgemm.graph.dequantization import Operand
from woqgemm.graph.job import WEIGHT_OPERANDS, Job, Layer, linears
from woqgemm.graph.match import Linear
from woqgemm.graph.nodes import CONVERT, add, aten, value

from .freezing import pack_constant

_DENSE = torch.contiguous_format


def _operand_nodes(linear: Linear) -> dict[str, Node]:
    nodes = {}
    for name in (*WEIGHT_OPERANDS, "packed", "bias"):
        operand = linear.operands.get(name)
        if isinstance(operand, Operand):
            view = operand.as_vector if name == "bias" else operand.as_matrix
            nodes[name] = view(linear.node, linear.n)
        elif operand is not None:
            nodes[name] = operand
    return nodes


def _packed(linear: Linear, nodes: dict[str, Node]) -> dict[str, Node]:
    weight = {name: node for name, node in nodes.items() if name != "bias"}
    job = dataclasses.replace(linear.job, layers=(Layer("", 0, linear.n, tuple(weight)),))
    packed = add(linear.node, pack_constant, list(weight.values()), job.encode())
    return {"packed": packed, **{name: node for name, node in nodes.items() if name == "bias"}}


def _call_as_timed(like: Node, op: Any, *args: Any) -> Node:
    """Inductor's own lowering would choose again among kernels, and wants constant weights."""
    node = add(like, op, *args)
    node.meta["should_fallback"] = True
    return node


class Rewriter:
    """Edits one graph. Nodes are swapped only in finish(), so that matches stay valid till then."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._results: list[tuple[Linear, Node]] = []

    def use_job(self, siblings: Sequence[Linear], job: Job, *, freezing: bool) -> None:
        layers = []
        operands: list[Node] = []
        for linear in siblings:
            nodes = _operand_nodes(linear)
            if freezing and "packed" not in nodes:
                nodes = _packed(linear, nodes)
            layers.append(Layer(linear.name, linear.position, linear.n, tuple(nodes)))
            operands += nodes.values()
        spec = dataclasses.replace(job, layers=tuple(layers)).encode()
        results = add(siblings[0].node, linears, siblings[0].x, operands, spec)
        for index, linear in enumerate(siblings):
            self._results.append((linear, add(linear.node, operator.getitem, results, index)))

    def use_prebuilt_operator(self, linear: Linear) -> None:
        op, arguments = linear.job.prebuilt_call(linear.x, linear.n, _operand_nodes(linear))
        self._results.append((linear, add(linear.node, op, *arguments)))

    def use_aten(self, linear: Linear) -> None:
        """For ATen's int4, which stays as it is, or an int8 weight with only a scale a row."""
        if linear.job.aten_order:
            linear.node.meta["should_fallback"] = True
            return
        like, nodes, dtype = linear.node, _operand_nodes(linear), value(linear.x).dtype
        scales = add(like, CONVERT, add(like, aten.reshape.default, nodes["scales"], [-1]), dtype)
        operands = [
            add(like, aten.reshape.default, linear.x, [-1, linear.job.k]),
            nodes["codes"],
            add(like, aten.expand.default, scales, [linear.n]),
        ]
        dense = [add(like, aten.clone.default, o, memory_format=_DENSE) for o in operands]
        product = _call_as_timed(like, aten._weight_int8pack_mm.default, *dense)
        shape = [int(size) for size in value(like).shape]
        self._finish_peer(linear, add(like, aten.reshape.default, product, shape), nodes)

    def use_onednn(self, linear: Linear) -> None:
        like, nodes, job = linear.node, _operand_nodes(linear), linear.job
        layout, dtype = (job.format, job.group_size, job.k), value(linear.x).dtype
        if "packed" in nodes:
            dense = add(
                like, ops.dequantize_packed, nodes["packed"], *layout, linear.n, None, dtype
            )
        else:
            dense = add(
                like, ops.dequantize, *map(nodes.get, WEIGHT_OPERANDS), *layout, None, dtype
            )
        op = torch.ops.mkldnn._linear_pointwise.default
        self._finish_peer(
            linear, _call_as_timed(like, op, linear.x, dense, None, "none", [], ""), nodes
        )

    def _finish_peer(self, linear: Linear, result: Node, nodes: dict[str, Node]) -> None:
        if "bias" in nodes:
            bias = add(linear.node, CONVERT, nodes["bias"], value(result).dtype)
            result = add(linear.node, aten.add.Tensor, result, bias)
        self._results.append((linear, result))

    def finish(self) -> None:
        if not self._results:
            return
        # An addend may be another linear's result, so every node is added before any is replaced.
        replacements = [
            (linear, add(linear.node, aten.add.Tensor, y, linear.addend) if linear.addend else y)
            for linear, y in self._results
        ]
        for linear, result in replacements:
            for step, before in reversed(linear.absorbed):
                step.replace_all_uses_with(before)
                self._graph.erase_node(step)
            linear.node.replace_all_uses_with(result)
            self._graph.erase_node(linear.node)
        stable_topological_sort(self._graph)
        self._graph.eliminate_dead_code()
