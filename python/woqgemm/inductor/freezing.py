"""Packs a weight if freezing makes a constant of it, and reads it in place if not.

The joint pass cannot know which: it sees `config.freezing` even when nothing will be frozen. So it
puts `pack_constant` before each weight, freezing folds the ones that it can, and `undo_packing`
takes the rest out again.
"""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from woqgemm import ops
from woqgemm.graph.job import WEIGHT_OPERANDS, decode, define, linears

# The packed weights that some compiled graph still holds. A key has the address of the codes,
# so that two weights that happen to be equal stay two constants: a cached graph may serve others.
# A weight is packed again and compared, since nothing else tells whether it has changed.
_packed: weakref.WeakValueDictionary[tuple[int, ...], Tensor] = weakref.WeakValueDictionary()


def _pack(operands: Sequence[Tensor], spec: str) -> Tensor:
    job = decode(spec)
    [(_, weight)] = job.tensors(operands)
    if job.format == "int8" and "zeros" in weight and not weight["zeros"].any():
        del weight["zeros"]  # torchao keeps a tensor of zeros for a symmetric weight
    packed: Tensor = ops.pack(*map(weight.get, WEIGHT_OPERANDS), job.format, job.group_size, job.k)
    key = (operands[0].data_ptr(), *operands[0].stride(), packed.numel())
    earlier = _packed.get(key)
    if earlier is not None and torch.equal(earlier, packed):
        return earlier
    _packed[key] = packed
    return packed


def _pack_fake(operands: Sequence[Tensor], spec: str) -> Tensor:
    """The size is never used: the node is either folded or taken out."""
    return operands[0].new_empty((1,), dtype=torch.uint8)


pack_constant = define("pack_constant(Tensor[] operands, str spec) -> Tensor", _pack, _pack_fake)


def undo_packing(graph: Graph) -> None:
    unfolded = graph.find_nodes(op="call_function", target=pack_constant)
    for node in {user for pack in unfolded for user in pack.users}:
        assert node.target is linears
        call: Any = node.args
        x, operands, spec = call
        job = decode(spec)
        layers = []
        flat: list[Node] = []
        for layer, tensors in job.split(operands):
            pack = tensors.get("packed")
            if isinstance(pack, Node) and pack.target is pack_constant:
                del tensors["packed"]
                arguments: Any = pack.args
                [(_, weight)] = decode(arguments[1]).split(arguments[0])
                tensors.update(weight)
            layers.append(dataclasses.replace(layer, operands=tuple(tensors)))
            flat += tensors.values()
        node.args = (x, flat, dataclasses.replace(job, layers=tuple(layers), plan=None).encode())
    for pack in unfolded:
        graph.erase_node(pack)
