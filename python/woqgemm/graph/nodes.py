"""Reads and adds FX nodes, keeping the fake values that later passes depend on."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx import Node, map_arg

aten = torch.ops.aten

CONVERT = torch.ops.prims.convert_element_type.default

# These keep every element and its place in row-major order.
RESHAPES = frozenset(
    {
        aten._unsafe_view.default,
        aten.alias.default,
        aten.clone.default,
        aten.detach.default,
        aten.reshape.default,
        aten.squeeze.default,
        aten.squeeze.dim,
        aten.squeeze.dims,
        aten.unsqueeze.default,
        aten.view.default,
    }
)

_READS_METADATA = (aten.sym_size.int, aten.sym_numel.default, aten._assert_tensor_metadata.default)

# What a new node takes from the one that it replaces: the origin, and the partitioner's tags.
_INHERITED = (
    "ac_graph_id",
    "custom",
    "nn_module_stack",
    "partitioner_tag",
    "recompute",
    "seq_nr",
    "source_fn_stack",
    "stack_trace",
)


class Declined(Exception):
    """A linear is left to Inductor. The message is the reason, as the report gives it."""


def value(node: Node) -> Tensor:
    tensor = node.meta.get("val")
    if not isinstance(tensor, Tensor):
        raise Declined("an earlier pass left a node without its shape")
    return tensor


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), Tensor)


def source(node: Node, index: int = 0) -> Node:
    argument = node.args[index]
    assert isinstance(argument, Node)
    return argument


def known_equal(a: Any, b: Any) -> bool:
    """Compares sizes without adding a guard."""
    return bool(torch.fx.experimental.symbolic_shapes.statically_known_true(a == b))


def is_reshape(node: Node) -> bool:
    if node.target is aten.expand.default:
        return known_equal(value(node).numel(), value(source(node)).numel())
    return node.target in RESHAPES


def only_user(node: Node) -> Node | None:
    """Exported graphs also read sizes from a value; its replacement has the same ones."""
    users = [user for user in node.users if user.target not in _READS_METADATA]
    return users[0] if len(users) == 1 else None


def module_path(node: Node) -> str:
    """The name of the module that made `node`, as named_modules() gives it, or else the node's."""
    stack = node.meta.get("nn_module_stack")
    path = str(list(stack.values())[-1][0]) if stack else ""
    # Dynamo starts a path at a variable: self, or what a wrapper of forward() calls it.
    path = re.sub(r"^L\[('self'|'fn'|'args'\]\[0)\]\.?", "", path)
    return re.sub(r"^[LG]\['(\w+)'\]", r"\1", path) or node.name


def add(like: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Adds a call before `like`. The caller sorts the graph when it has finished."""
    with like.graph.inserting_before(like):
        node = like.graph.call_function(target, args, kwargs)
    node.meta.update({key: like.meta[key] for key in _INHERITED if key in like.meta})
    fake_args: Any = map_arg(node.args, lambda argument: argument.meta["val"])
    mode = detect_fake_mode([like.meta["val"]])
    assert mode is not None
    with mode, torch.no_grad():
        node.meta["val"] = target(*fake_args, **kwargs)
    return node
