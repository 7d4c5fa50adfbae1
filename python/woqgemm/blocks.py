"""GGUF blocks from their parts, and back."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from woqgemm.codegen.blocks import Block, Field
from woqgemm.codegen.formats import Format, Scales, format_named


class Parts(NamedTuple):
    """`W = (value(codes) - default_zero) * scales * sub_scales + offsets`.

    Where there are sub-offsets, the last term is `- offsets * sub_offsets`.
    """

    codes: Tensor  # [N, K] integers, as they are stored
    scales: Tensor | None = None  # [N, blocks] float16
    offsets: Tensor | None = None
    sub_scales: Tensor | None = None  # [N, groups] integers, or E4M3 for nvfp4
    sub_offsets: Tensor | None = None


def _row_and_block(format: str) -> tuple[Format, Block]:
    row = format_named(format)
    if row.block is None:
        raise ValueError(f"format is {format!r}, which has no blocks")
    return row, row.block


def _runs(field: Field) -> Iterator[tuple[slice, slice, int, int, int]]:
    """Elements, the consecutive bytes that hold some bits of them, and (shift, low bit, mask)."""
    low = 0
    for part in field.slices:
        at = part.positions
        starts = [i for i in range(len(at)) if i == 0 or at[i] != at[i - 1] + 8]
        for start, stop in zip(starts, [*starts[1:], len(at)], strict=True):
            byte, shift = divmod(at[start], 8)
            mask = (1 << part.width) - 1
            yield slice(start, stop), slice(byte, byte + stop - start), shift, low, mask
        low += part.width


def _write(blocks: Tensor, field: Field, values: Tensor) -> None:
    n, count, _ = blocks.shape
    values = values + field.bias if field.bias else values
    values = torch.nn.functional.pad(values, (0, count * field.count - values.shape[1]))
    values = values.reshape(n, count, field.count)
    for elements, held, shift, low, mask in _runs(field):
        blocks[..., held] |= ((values[..., elements] >> low).to(torch.uint8) & mask) << shift


def _read(blocks: Tensor, field: Field, count: int) -> Tensor:
    dtype = torch.uint8 if field.bits <= 8 else torch.int16
    values = blocks.new_zeros((*blocks.shape[:2], field.count), dtype=dtype)
    for elements, held, shift, low, mask in _runs(field):
        values[..., elements] |= (blocks[..., held] >> shift & mask).to(dtype) << low
    return (values - field.bias).flatten(1)[:, :count]


def _as_bytes(name: str, values: Tensor, low: int, high: int) -> Tensor:
    if values.is_floating_point():
        raise ValueError(f"{name} has dtype {values.dtype}; it must hold integers")
    if values.numel():
        least, most = map(int, values.aminmax())
        if least < low or most > high:
            raise ValueError(f"{name} go from {least} to {most}; they must be {low} to {high}")
    return values.to(torch.uint8)


def join_blocks(
    format: str,
    codes: Tensor,
    scales: Tensor | None = None,
    offsets: Tensor | None = None,
    sub_scales: Tensor | None = None,
    sub_offsets: Tensor | None = None,
) -> Tensor:
    """The uint8 [N, bytes] that QuantizedWeight takes as `codes`. See `Parts` for the arguments."""
    row, block = _row_and_block(format)
    if codes.dim() != 2:
        raise ValueError(f"codes has shape {list(codes.shape)}; it must be [N, K]")
    n, k = codes.shape
    count, groups = -(-k // block.size), -(-k // row.group_size)
    for name, part, needed, columns in (
        ("scales", scales, block.scales.count, count),
        ("offsets", offsets, block.offsets.count, count),
        ("sub_scales", sub_scales, block.sub_scales.count, groups),
        ("sub_offsets", sub_offsets, block.offsets.count and block.sub_scales.count, groups),
    ):
        found = None if part is None else [*part.shape]
        wanted = [n, columns] if needed else None
        if found != wanted:
            raise ValueError(f"{name} is {found}; {format} with N={n} and K={k} needs {wanted}")

    blocks = torch.zeros((n, count, block.bytes), dtype=torch.uint8, device=codes.device)
    limits = (-128, 127) if row.signed_codes else (0, (1 << row.bits) - 1)
    _write(blocks, block.codes, _as_bytes("codes", codes, *limits))
    for field, halves in ((block.scales, scales), (block.offsets, offsets)):
        if halves is not None:
            _write(blocks, field, halves.to(torch.float16).view(torch.int16))
    if sub_scales is not None:
        if row.scales is Scales.E4M3 and sub_scales.dtype == torch.float8_e4m3fn:
            sub_scales = sub_scales.view(torch.uint8)
        _write(blocks, block.sub_scales, _as_bytes("sub_scales", sub_scales, *row.sub_scale_range))
    if sub_offsets is not None:
        sub_offsets = _as_bytes("sub_offsets", sub_offsets, *row.sub_scale_range)
        if row.scales is Scales.NIBBLE_PAIRS:
            _write(blocks, block.sub_scales, sub_offsets << 4)
        else:
            _write(blocks, block.sub_offsets, sub_offsets)
    return blocks.flatten(1)


def split_blocks(format: str, blocks: Tensor, in_features: int) -> Parts:
    row, block = _row_and_block(format)
    width = row.code_bytes(in_features)
    if blocks.dtype != torch.uint8 or blocks.shape[1:] != (width,):
        raise ValueError(
            f"blocks is {blocks.dtype} {list(blocks.shape)}; {format} with K={in_features} needs "
            f"uint8 [N, {width}]"
        )
    count, groups = width // block.bytes, -(-in_features // row.group_size)
    blocks = blocks.unflatten(1, (count, block.bytes))
    codes = _read(blocks, block.codes, in_features)
    scales, offsets = (
        _read(blocks, field, count).view(torch.float16) if field.count else None
        for field in (block.scales, block.offsets)
    )
    sub_scales, sub_offsets = (
        _read(blocks, field, groups) if field.count else None
        for field in (block.sub_scales, block.sub_offsets)
    )
    if sub_scales is not None:
        if row.scales is Scales.NIBBLE_PAIRS:
            sub_scales, sub_offsets = sub_scales & 15, sub_scales >> 4
        elif row.scales is Scales.BYTES:
            sub_scales = sub_scales.view(torch.int8)
        elif row.scales is Scales.E4M3:
            sub_scales = sub_scales.view(torch.float8_e4m3fn)
    codes = codes.view(torch.int8) if row.signed_codes else codes
    return Parts(codes, scales, offsets, sub_scales, sub_offsets)
