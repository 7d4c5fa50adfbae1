"""Groups the linears of an FX graph that share x, such as Q, K and V."""

from collections.abc import Hashable, Iterable

from torch.fx import Node

from woqgemm.graph.match import Linear
from woqgemm.graph.nodes import CONVERT, is_reshape, is_tensor, source, value
from woqgemm.graph.sharing import Product, may_share_step


def _identity(x: Node) -> Hashable:
    """Equal for nodes that hold the same matrix: each linear reshapes or casts x for itself."""
    shape, dtypes = str(value(x).shape), []
    while x.args and is_tensor(x.args[0]) and (is_reshape(x) or x.target is CONVERT):
        if x.target is CONVERT:
            dtypes.append(value(x).dtype)
        x = source(x)
    return x, shape, tuple(dtypes)


def _product(linear: Linear) -> Product:
    job = linear.job
    return Product(_identity(linear.x), job.precision, job.batch_invariant, job.out_dtype)


def group_siblings(matches: Iterable[Linear]) -> list[list[Linear]]:
    """One kernel runs a group, so its weights also have one format and layout."""
    groups: list[list[Linear]] = []
    latest: dict[Hashable, list[Linear]] = {}
    for linear in matches:
        product = _product(linear)
        region = (linear.node.meta.get("recompute"), linear.node.meta.get("ac_graph_id"))
        kernel = (product.x, linear.job, "packed" in linear.operands, region)
        key = kernel if linear.can_have_siblings else linear.node
        group = latest.get(key)
        if group is None or not may_share_step(_product(group[0]), len(group), product):
            groups.append(group := [])
            latest[key] = group
        group.append(linear)
    return groups
