"""Rows and whole groups of a quantized weight, cut without changing a value."""

import torch
from torch import Tensor

from woqgemm.nibbles import join_nibbles, split_nibbles
from woqgemm.weights import QuantizedWeight


def take_rows(weight: QuantizedWeight, rows: Tensor | slice) -> QuantizedWeight:
    def cut(part: Tensor) -> Tensor:
        return part if part.numel() == 1 and weight.out_features > 1 else part[rows]

    return QuantizedWeight(
        weight.codes[rows],
        cut(weight.scales),
        weight.format,
        group_size=weight.group_size,
        zeros=None if weight.zeros is None else cut(weight.zeros),
        offsets=None if weight.offsets is None else cut(weight.offsets),
        g_idx=weight.g_idx,
        in_features=weight.in_features,
    )


def columns_of(weight: QuantizedWeight, start: int, stop: int) -> Tensor:
    """The columns that lie from `start` to `stop` once act-order's groups are put in order."""
    if weight.g_idx is None or weight.group_size is None:
        return torch.arange(start, stop)
    first_of_group = weight.g_idx.flatten().long() * weight.group_size
    return ((first_of_group >= start) & (first_of_group < stop)).nonzero().flatten()


def take_groups(weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    """The weight of `columns_of(weight, start, stop)`; both are group boundaries, or K."""
    size = weight.group_size
    groups = slice(start // size, -(-stop // size)) if size else slice(None)

    def cut(part: Tensor) -> Tensor:
        return part[:, groups] if part.dim() == 2 and part.shape[1] > 1 else part

    columns = columns_of(weight, start, stop)
    g_idx = None
    if weight.g_idx is not None and size:
        g_idx = weight.g_idx.flatten()[columns] - groups.start
    if weight.format == "int8":
        codes = weight.codes[:, start:stop] if g_idx is None else weight.codes[:, columns]
    elif g_idx is None and start % 2 == 0:
        codes = weight.codes[:, start // 2 : (stop + 1) // 2]
    else:
        codes = join_nibbles(split_nibbles(weight.codes)[:, columns])
    return QuantizedWeight(
        codes,
        cut(weight.scales),
        weight.format,
        group_size=size,
        zeros=None if weight.zeros is None else cut(weight.zeros),
        offsets=None if weight.offsets is None else cut(weight.offsets),
        g_idx=g_idx,
        in_features=len(columns),
    )
