"""Random operands to time, and the float64 result that a product of them is checked against."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from woqgemm.blocks import split_blocks
from woqgemm.codegen.formats import FORMATS, Format
from woqgemm.core.nibbles import split_bits
from woqgemm.weights import QuantizedWeight, quantize

# Results past these relative errors are wrong, not rounded.
FLOAT_TOLERANCE = 1e-2
INT8_TOLERANCE = 1e-1

_DISTINCT_ROWS = 251


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Layer:
    """An [n, k] weight, with codes, scales and zeros as `QuantizedWeight` takes them."""

    format: str
    group_size: int | None
    n: int
    k: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None  # uint8, of the unsigned codes

    @property
    def row(self) -> Format:
        return FORMATS[self.format]

    @property
    def integer_bits(self) -> int | None:
        """The width of its codes, if they are plain integers under float scales."""
        return self.row.bits if self.row.takes_zeros else None

    @property
    def is_per_row_int8(self) -> bool:
        return self.integer_bits == 8 and not self.group_size and self.zeros is None

    @property
    def middle(self) -> int:
        """The zero point of unsigned integer codes, where the layer has no `zeros`."""
        return 1 << self.row.bits - 1

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.codes, self.scales, self.zeros) if t is not None)

    def weight(self) -> QuantizedWeight:
        zeros = self.zeros
        if zeros is not None and self.row.signed_codes:
            zeros = (zeros ^ 0x80).view(torch.int8)
        return QuantizedWeight(
            self.codes,
            self.scales,
            self.format,
            group_size=self.group_size,
            zeros=zeros,
            in_features=self.k,
        )

    def signed_codes(self) -> Tensor:
        """Flipping each nibble's top bit subtracts the zero point, and gives two's complement."""
        return self.codes ^ 0x88 if self.integer_bits == 4 else self.codes

    def unsigned_codes(self) -> Tensor:
        return self.codes.view(torch.uint8) ^ 0x80 if self.row.signed_codes else self.codes

    def padded(self, n_multiple: int, k_multiple: int) -> "Layer":
        """Rounds the sizes up, for a peer whose fast kernel needs that. x is padded with zeros."""
        n, k = ceil_div(self.n, n_multiple) * n_multiple, ceil_div(self.k, k_multiple) * k_multiple
        if (n, k) == (self.n, self.k):
            return self
        codes = pad(self.codes, (0, self.row.code_bytes(k) - self.codes.shape[1], 0, n - self.n))
        groups = self.scales.shape[1] if self.row.block else ceil_div(k, self.group_size or k)
        margins = (0, groups - self.scales.shape[1], 0, n - self.n)
        zeros = None if self.zeros is None else pad(self.zeros, margins)
        return replace(self, n=n, k=k, codes=codes, scales=pad(self.scales, margins), zeros=zeros)

    def by_block(self, by_group: Tensor, block: int) -> Tensor:
        """The scale or the zero of each block of k, for blocks that divide the groups."""
        return by_group[:, torch.arange(0, self.k, block) // (self.group_size or self.k)]

    def offsets(self) -> Tensor:
        """What the zeros add to each group's values, against a layer without them."""
        if self.zeros is None:
            return torch.zeros_like(self.scales)
        return (self.middle - self.zeros.to(self.scales.dtype)) * self.scales

    def values(self, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
        """Dequantizes some rows with plain torch."""
        row, codes, scales = self.row, self.codes[rows], self.scales[rows].to(dtype)
        if row.block:
            values = _block_values(row, codes, self.k, dtype)
            return values * scales if row.takes_scales else values
        if row.bits < 8:
            codes = split_bits(codes, row.bits, self.k)
        values = _decode(row, codes, dtype)
        if self.zeros is not None:
            values -= _repeat(self.zeros[rows].to(dtype) - self.middle, self.group_size, self.k)
        if row.e8m0_scales:
            scales = torch.exp2(scales - 127)
        return values * _repeat(scales, self.group_size, self.k)


def _repeat(by_group: Tensor, group_size: int | None, k: int) -> Tensor:
    return by_group.repeat_interleave(group_size, dim=1)[:, :k] if group_size else by_group


def _decode(row: Format, codes: Tensor, dtype: torch.dtype) -> Tensor:
    if row.code.map == "e4m3":
        return codes.view(torch.float8_e4m3fn).to(dtype)
    if row.code.map == "table":
        table = torch.tensor(row.values, dtype=dtype)
        return table.index_select(0, codes.flatten().int()).view(codes.shape)
    return codes.to(dtype) - row.default_zero


def _block_values(row: Format, blocks: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    def product(by_block: Tensor | None, by_group: Tensor | None) -> Tensor:
        factors = ((by_block, row.slice_unit), (by_group, row.group_size))
        first, *others = (_repeat(t.to(dtype), size, k) for t, size in factors if t is not None)
        return math.prod(others, start=first)

    parts = split_blocks(row.name, blocks, k)
    values = _decode(row, parts.codes, dtype) * product(parts.scales, parts.sub_scales)
    if parts.offsets is None:
        return values
    sign = 1 if parts.sub_offsets is None else -1
    return values + sign * product(parts.offsets, parts.sub_offsets)


def _from_normal_weights(format: str, group_size: int | None, n: int, k: int) -> Layer:
    """Quantizes a few rows, and draws all rows from them."""
    generator = torch.Generator().manual_seed(n * k)
    count = min(n, _DISTINCT_ROWS)
    normal = torch.randn(count, k, generator=generator) / 32
    weight = quantize(normal, format, group_size=group_size)
    rows = torch.randperm(n, generator=generator) % count
    scales = weight.scales.expand(count, -1)[rows]
    return Layer(format, weight.group_size, n, k, weight.codes[rows], scales)


def random_layer(
    format: str, group_size: int | None, n: int, k: int, *, zeros: bool = False
) -> Layer:
    """Random codes: no kernel's speed depends on them, and quantizing would take far longer.

    Random bytes make no likely floats, so blocks and fp8 codes do come from quantizing.
    """
    row, rng = FORMATS[format], np.random.default_rng([n, k])
    if row.block:
        return _from_normal_weights(format, row.group_size, n, k)
    if row.code.map == "e4m3":
        codes = _from_normal_weights(format, group_size, n, k).codes
    else:
        width = row.code_bytes(k)
        words = rng.bit_generator.random_raw(ceil_div(n * width, 8))
        codes = torch.from_numpy(words.view(np.uint8)[: n * width].reshape(n, width))
    if row.signed_codes:
        codes = codes.view(torch.int8).clamp_(min=-127)
    shape = (n, ceil_div(k, group_size or k))
    if row.e8m0_scales:
        scales = torch.from_numpy(rng.integers(118, 122, shape, dtype=np.uint8))
    else:
        # Exact in bf16 and in fp16, so that every peer holds the very same weight.
        steps = torch.from_numpy(rng.integers(128, 256, shape, dtype=np.uint8))
        # So are their products with a zero's distance from the middle, which some peers store.
        scales = (steps & 0xFC if zeros else steps) * 2.0**-18
        scales = scales.bfloat16() if group_size else scales
    layer = Layer(format, group_size, n, k, codes.clone(), scales)  # clone aligns to 64 bytes
    if not zeros:
        return layer
    points = rng.integers(layer.middle - 2, layer.middle + 2, shape, dtype=np.uint8)
    return replace(layer, zeros=torch.from_numpy(points))


def random_x(m: int, k: int, dtype: torch.dtype) -> Tensor:
    """Normal values, of which one in 512 is enlarged 20 times."""
    generator = torch.Generator().manual_seed(m * k)
    x = torch.randn(m * k, generator=generator)
    x[torch.randint(m * k, (m * k // 512,), generator=generator)] *= 20
    return x.view(m, k).to(dtype)


def _spread_over(size: int, count: int) -> Tensor:
    """Up to `count` indices, the first and the last among them."""
    return torch.linspace(0, size - 1, min(size, count), dtype=torch.float64).round().long()


class Reference:
    """A sample of the rows and columns of `x @ W.T`, in float64."""

    def __init__(self, layer: Layer, columns: int = 96) -> None:
        self._columns = _spread_over(layer.n, columns)
        self._last: tuple[Tensor, Tensor] | None = None
        self._weight = layer.values(self._columns, torch.float64)

    def error(self, x: Tensor, y: Tensor) -> float:
        """The relative L2 error of y."""
        rows = _spread_over(len(x), 12)
        sample = x[rows].double()
        if self._last is None or not torch.equal(self._last[0], sample):
            self._last = sample, sample @ self._weight.T
        expected = self._last[1]
        difference = y[rows][:, self._columns].double() - expected
        return float(difference.norm() / expected.norm().clamp(min=1e-300))
