"""New values for a quantized weight: those that did not change keep their bits.

On a coarse grid a small change, such as a LoRA's, would round to nothing. So the weight becomes
int8, and a change of a few steps or less is rounded at random, which keeps its mean.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from woqgemm.blocks import split_blocks
from woqgemm.codegen.formats import FORMATS
from woqgemm.core.nibbles import join_nibbles, split_bits
from woqgemm.models.slices import take_rows
from woqgemm.weights import PackedWeight, QuantizedWeight, quantize

_SLAB_WEIGHTS = 1 << 18  # at a time, so that the temporaries stay small
_FEW_STEPS = 4
_COARSEST_KEPT = 1.25  # a group keeps a scale of up to this many times the finest that would do


def slabs(rows: Tensor, in_features: int) -> Iterator[Tensor]:
    yield from rows.split(max(1, _SLAB_WEIGHTS // max(in_features, 1)))


def unchanged(values: Tensor, old: Tensor, dtype: torch.dtype) -> Tensor:
    """Where `values` are the fp32 `old` ones, or what a layer of `dtype` shows of them."""
    return (values == old) | (values == old.to(dtype))


def requantize(values: Tensor, old: PackedWeight, dtype: torch.dtype) -> PackedWeight:
    """`values` may have more or fewer rows than `old`. If nothing changed, this returns `old`."""
    is_int8 = FORMATS[old.format].code.name == "int8"
    if values.shape[1:] != old.shape[1:] or not values.numel() or not old.out_features:
        return quantize(values, "int8", group_size=old.group_size if is_int8 else 32).pack()
    every = torch.arange(len(values))
    origins = every.clamp(max=old.out_features - 1)
    changed = torch.zeros(len(values), dtype=torch.bool)
    for rows in slabs(every, old.in_features):
        part = values[rows]
        if not part.isfinite().all():
            row, column = (~part.isfinite()).nonzero()[0].tolist()
            raise ValueError(f"weight[{rows[row]}, {column}] is {float(part[row, column])}")
        changed[rows] = ~unchanged(part, old.dequantize(rows=origins[rows]), dtype).all(1)
    if not changed.any():
        return old if values.shape == old.shape else take_rows(old.unpack(), origins).pack()
    table = _table(old.format)
    # int8 cannot hold a table's values exactly, so the larger part of the rows decides.
    if not is_int8 and (changed.all() or (table is not None and changed.float().mean() > 0.5)):
        return quantize(values, "int8", group_size=32).pack()
    grid = _Grid(take_rows(old.unpack(), origins))
    for rows in slabs(every[changed], old.in_features):
        before = old.dequantize(rows=origins[rows])
        same = unchanged(values[rows], before, dtype)
        grid.write(rows, torch.where(same, before, values[rows].float()), before)
    return grid.weight().pack()


def _table(format: str) -> Tensor | None:
    """The value of each code, where they are not all multiples of one step."""
    code = FORMATS[format].code
    if code.map == "e4m3":
        return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    return torch.tensor(code.values) if code.map == "table" and not code.integer_unit else None


class _Grid:
    """A weight with the same values, one code a byte, and each parameter for each group.

    The codes are int8, or else index `table`. It takes over the tensors of the weight.
    """

    def __init__(self, weight: QuantizedWeight) -> None:
        row, k = FORMATS[weight.format], weight.in_features
        self.table, self.original = _table(row.name), weight
        scales, zeros, offsets = weight.scales, weight.zeros, weight.offsets
        size = min(weight.group_size or k, k)
        count = -(-k // size)
        if row.block is not None:
            codes, scales, offsets = _block_parts(weight, row.block.size // row.group_size, count)
        else:
            codes = weight.codes if row.bits == 8 else split_bits(weight.codes, row.bits, k)
        if row.e8m0_scales:
            scales = scales.view(torch.float8_e8m0fnu).float()
        if self.table is None and row.code.map == "table":
            codes = torch.tensor(row.code.integers, dtype=torch.int8)[codes.int()]
            scales = scales.float() * (row.code.integer_unit or 1)
        elif self.table is None:
            codes = codes.to(torch.int8) - (row.default_zero if zeros is None else 0)
        if scales.dtype != torch.bfloat16:  # a finer step may be too small for fp16
            scales = scales.float()

        def spread(part: Tensor) -> Tensor:
            part = part.reshape(-1, 1) if part.dim() < 2 else part
            return part.expand(len(codes), count).contiguous()

        self.codes, self.scales = codes.contiguous(), spread(scales)
        self.zeros = None if zeros is None else spread(zeros)
        self.offsets = None if offsets is None else spread(offsets)
        groups = torch.arange(k) // size if weight.g_idx is None else weight.g_idx.flatten().long()
        self.columns, self.slots = _slots(groups, count, size)

    def weight(self) -> QuantizedWeight:
        old = self.original
        format = "int8" if self.table is None else old.format
        return QuantizedWeight(
            join_nibbles(self.codes) if FORMATS[format].bits == 4 else self.codes,
            self.scales,
            format,
            group_size=old.group_size,
            zeros=self.zeros,
            offsets=self.offsets,
            g_idx=old.g_idx,
            in_features=old.in_features,
        )

    def write(self, rows: Tensor, values: Tensor, before: Tensor) -> None:
        """A group keeps its scale while that suits its values, and then so do its other codes."""
        values, before, codes = (t[:, self.columns] for t in (values, before, self.codes[rows]))
        same = values == before
        top = 127 if self.table is None else float(self.table.nan_to_num().max())
        zeros, offsets = (
            0 if part is None else part[rows, :, None].float()
            for part in (self.zeros, self.offsets)
        )
        scales = self.scales[rows, :, None].float()
        finest = (values.abs().amax(2, keepdim=True) / top).to(self.scales.dtype).float()
        positions = (values - offsets) / scales + zeros
        fits = (same | (positions.abs() <= top)).all(2, keepdim=True)
        kept = same.all(2, keepdim=True) | (fits & (scales.abs() <= _COARSEST_KEPT * finest))
        scales = torch.where(kept, scales, finest)
        positions = torch.where(kept, positions, values / finest).nan_to_num_().clamp_(-top, top)

        # Repeatable, but another for each layer and change.
        generator = torch.Generator().manual_seed(int(codes.int().abs().sum()))
        noise = torch.rand(values.shape, generator=generator, dtype=torch.float32)
        new = self._rounded(positions, (values - before).abs() / scales.abs(), noise)
        self.codes[rows] = torch.where(kept & same, codes, new).flatten(1)[:, self.slots]
        self.scales[rows] = scales[..., 0].to(self.scales.dtype)
        for part in (self.zeros, self.offsets):
            if part is not None:
                part[rows] = part[rows].masked_fill(~kept[..., 0], 0)

    def _rounded(self, positions: Tensor, moves: Tensor, noise: Tensor) -> Tensor:
        if self.table is None:
            cuts = torch.where((moves > 0) & (moves < _FEW_STEPS), noise, 0.5)
            return (positions + cuts).floor_().clamp_(-127, 127).to(torch.int8)
        codes = self.table.argsort()[: int(self.table.isfinite().sum())]  # NaN sorts last
        points = self.table[codes]
        above = torch.searchsorted(points, positions).clamp_(1, len(points) - 1)
        low, step = points[above - 1], points[above] - points[above - 1]
        cuts = torch.where((moves > 0) & (moves < _FEW_STEPS * step), noise, 0.5)
        return codes[above - (positions - low < cuts * step).long()].to(torch.uint8)


def _block_parts(
    weight: QuantizedWeight, per_block: int, count: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, and the scale and offset of each of `count` groups."""
    parts = split_blocks(weight.format, weight.codes, weight.in_features)

    def by_group(of_blocks: Tensor) -> Tensor:
        return of_blocks.float().repeat_interleave(per_block, dim=1)[:, :count]

    scales = (
        weight.scales.float().reshape(-1, 1) if parts.scales is None else by_group(parts.scales)
    )
    if parts.sub_scales is not None:
        scales = scales * parts.sub_scales.float()
    offsets = None if parts.offsets is None else by_group(parts.offsets)
    if offsets is not None and parts.sub_offsets is not None:
        offsets = -offsets * parts.sub_offsets
    return parts.codes, scales, offsets


def _slots(groups: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    """Each group's columns, as [count, size] with the last repeated, and each column's place."""
    order, sizes = groups.argsort(stable=True), groups.bincount(minlength=count)
    starts = sizes.cumsum(0) - sizes
    columns = order[starts[:, None] + torch.arange(size).minimum(sizes[:, None] - 1)]
    return columns, groups * size + order.argsort() - starts[groups]
