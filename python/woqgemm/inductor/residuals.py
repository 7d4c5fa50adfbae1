"""Keeps the sum of a residual and a linear in the linear's kernel."""

import torch
from torch.fx import Graph, Node

from .job import linears
from .nodes import (
    aten,
    is_reshape,
    is_tensor,
    known_equal,
    only_user,
    value,
)


def keep_residuals_in_stores(graph: Graph) -> None:
    """Has Inductor store `residual + linear(x)`, which lets it fuse the sum into our kernel.

    Left alone, it stores the product, and adds the two again in every kernel that reads the sum.
    """
    for job in graph.find_nodes(op="call_function", target=linears):
        for node in job.users:
            while (user := only_user(node)) is not None and is_tensor(user):
                if not known_equal(value(user).numel(), value(node).numel()):
                    break
                if user.target is aten.add.Tensor and all(
                    isinstance(term, Node) and is_tensor(term) and _is_like(term, user)
                    for term in user.args
                ):
                    user.meta["inductor_realize_to_strides"] = True
                    break
                if not is_reshape(user) and torch.Tag.pointwise not in getattr(
                    user.target, "tags", ()
                ):
                    break
                node = user


def _is_like(a: Node, b: Node) -> bool:
    return value(a).dtype is value(b).dtype and known_equal(value(a).numel(), value(b).numel())
