"""Random operands to time, and the float64 result that a product of them is checked against."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from woqgemm.nibbles import split_nibbles
from woqgemm.weights import QuantizedWeight

# Results past these relative errors are wrong, not rounded.
FLOAT_TOLERANCE = 1e-2
INT8_TOLERANCE = 1e-1

_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
# The NormalFloat4 values of the QLoRA paper.
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]
_NIBBLE_VALUES = {
    "int4": [code - 8.0 for code in range(16)],
    "mxfp4": _E2M1 + [-value for value in _E2M1],
    "nf4": _NF4,
}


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
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.codes, self.scales, self.zeros) if t is not None)

    def weight(self) -> QuantizedWeight:
        zeros = self.zeros
        if zeros is not None and self.format == "int8":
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
        return self.codes ^ 0x88 if self.format == "int4" else self.codes

    def unsigned_codes(self) -> tuple[Tensor, int]:
        """The codes as bytes, and their zero point where the layer has no `zeros`."""
        if self.format == "int8":
            return self.codes.view(torch.uint8) ^ 0x80, 128
        return self.codes, 8 if self.format == "int4" else 0

    def padded(self, n_multiple: int, k_multiple: int) -> "Layer":
        """Rounds the sizes up, for a peer whose fast kernel needs that. x is padded with zeros."""
        n, k = ceil_div(self.n, n_multiple) * n_multiple, ceil_div(self.k, k_multiple) * k_multiple
        if (n, k) == (self.n, self.k):
            return self
        width = k if self.format == "int8" else ceil_div(k, 2)
        groups = ceil_div(k, self.group_size or k)
        codes = pad(self.codes, (0, width - self.codes.shape[1], 0, n - self.n))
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
        middle = 128 if self.format == "int8" else 8
        return (middle - self.zeros.to(self.scales.dtype)) * self.scales

    def nibbles(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return split_nibbles(self.codes[rows])[:, : self.k]

    def values(self, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
        """Dequantizes some rows with plain torch."""
        if self.format == "int8":
            values = self.codes[rows].to(dtype)
        else:
            table = torch.tensor(_NIBBLE_VALUES[self.format], dtype=dtype)
            pairs = torch.cartesian_prod(table, table).flip(1)
            values = pairs.index_select(0, self.codes[rows].flatten().int())
            values = values.view(-1, 2 * self.codes.shape[1])[:, : self.k]
        scales = self.scales[rows].to(dtype)
        if self.format == "mxfp4":
            scales = torch.exp2(scales - 127)
        if self.zeros is not None:
            shift = self.zeros[rows].to(dtype) - (128 if self.format == "int8" else 8)
            values = values - self.by_block(shift, 1)
        if self.group_size:
            scales = scales.repeat_interleave(self.group_size, dim=1)[:, : self.k]
        return values * scales


def random_layer(
    format: str, group_size: int | None, n: int, k: int, *, zeros: bool = False
) -> Layer:
    """Random codes: no kernel's speed depends on them, and quantizing would take far longer."""
    rng = np.random.default_rng([n, k])
    width = k if format == "int8" else ceil_div(k, 2)
    words = rng.bit_generator.random_raw(ceil_div(n * width, 8))
    codes = torch.from_numpy(words.view(np.uint8)[: n * width].reshape(n, width))
    if format == "int8":
        codes = codes.view(torch.int8).clamp_(min=-127)
    shape = (n, ceil_div(k, group_size or k))
    if format == "mxfp4":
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
    middle = 128 if format == "int8" else 8
    points = rng.integers(middle - 2, middle + 3, shape, dtype=np.uint8)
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
