"""Rows and whole groups of a quantized weight, cut without changing a value."""

import torch
from torch import Tensor

from woqgemm.blocks import join_blocks, split_blocks
from woqgemm.codegen import FORMATS
from woqgemm.core.nibbles import join_bits, split_bits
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


def columns_per_scale(weight: QuantizedWeight) -> int | None:
    """The weight can be cut at multiples of this; None is anywhere."""
    block = FORMATS[weight.format].block
    return block.size if block and block.scales.count else weight.group_size


def _take_codes(weight: QuantizedWeight, start: int, stop: int) -> Tensor:
    row = FORMATS[weight.format]
    if weight.g_idx is None and start % row.slice_unit == 0:
        return weight.codes[:, row.code_bytes(start) : row.code_bytes(stop)]
    if row.block is None:
        codes = split_bits(weight.codes.view(torch.uint8), row.bits, weight.in_features)
        joined = join_bits(codes[:, columns_of(weight, start, stop)], row.bits)
        return joined.view(weight.codes.dtype)
    if row.block.scales.count:
        raise ValueError(
            f"{row.name} has one scale for {row.slice_unit} columns, so it cannot be cut at {start}"
        )
    parts = split_blocks(row.name, weight.codes, weight.in_features)
    assert parts.sub_scales is not None
    groups = slice(start // row.group_size, -(-stop // row.group_size))
    return join_blocks(row.name, parts.codes[:, start:stop], sub_scales=parts.sub_scales[:, groups])


def take_groups(weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    """The weight of `columns_of(weight, start, stop)`; both are where it can be cut, or K."""
    size = weight.group_size
    groups = slice(start // size, -(-stop // size)) if size else slice(None)

    def cut(part: Tensor) -> Tensor:
        return part[:, groups] if part.dim() == 2 and part.shape[1] > 1 else part

    columns = columns_of(weight, start, stop)
    g_idx = None
    if weight.g_idx is not None and size:
        g_idx = weight.g_idx.flatten()[columns] - groups.start
    return QuantizedWeight(
        _take_codes(weight, start, stop),
        cut(weight.scales),
        weight.format,
        group_size=size,
        zeros=None if weight.zeros is None else cut(weight.zeros),
        offsets=None if weight.offsets is None else cut(weight.offsets),
        g_idx=g_idx,
        in_features=len(columns),
    )
