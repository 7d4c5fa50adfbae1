"""Generates a kernel for a tied embedding's look-ups, so that a package needs no operator."""

import contextlib
import dataclasses

import torch
from torch.fx import Graph

from woqgemm import ops
from woqgemm.core.schemas import bind
from woqgemm.graph.job import FLOAT_DTYPES, Layer, look_up
from woqgemm.graph.linears import read_our_operator
from woqgemm.graph.nodes import Declined, add, value


def replace_look_ups(graph: Graph) -> None:
    for op in (ops.dequantize, ops.dequantize_packed):
        for node in graph.find_nodes(op="call_function", target=op):
            rows = bind(op, node.args, dict(node.kwargs))["rows"]
            if rows is not None and value(rows).dtype not in (torch.int32, torch.int64):
                continue
            if value(node).dtype not in FLOAT_DTYPES or value(node).device.type != "cpu":
                continue
            with contextlib.suppress(Declined):
                job, n, operands = read_our_operator(node)
                job = dataclasses.replace(job, layers=(Layer("", 0, n, tuple(operands)),))
                result = add(node, look_up, list(operands.values()), rows, job.encode())
                node.replace_all_uses_with(result)
                graph.erase_node(node)
