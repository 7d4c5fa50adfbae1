"""Scales and offsets that minimize a weighted squared error.

A group's values lie down a column here, [group size, groups], so that every sum is one of whole
rows and runs on vectors.
"""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_SUPER_BLOCK = 256
# Each candidate spreads a group's range over this many steps more than the codes have. Above 0,
# that clips its ends for a finer step.
_STRETCHES = (-1.0, -0.6, -0.3, 0.0, 0.3, 0.6, 1.0, 1.5)
_TINY = 1e-24


@dataclass(frozen=True)
class Grid:
    """Codes of `bits` bits, under integer scales for each group and a half for a super-block."""

    bits: int
    group_size: int
    scale_steps: int  # the largest integer scale, and minimum
    has_minimums: bool  # without them, codes and scales are signed

    @property
    def codes(self) -> tuple[int, int]:
        count = 1 << self.bits
        return (0, count - 1) if self.has_minimums else (-count // 2, count // 2 - 1)


@dataclass(frozen=True)
class Fit:
    """W = codes * scales * scale_units - minimums * minimum_units."""

    codes: Tensor  # int8 [N, K]
    scales: Tensor  # int8 [N, groups]
    minimums: Tensor
    scale_units: Tensor  # float16 [N, super-blocks]
    minimum_units: Tensor


def search(weight: Tensor, grid: Grid, importance: Tensor) -> Fit:
    """`weight` is float32 [N, K], and the positive `importance` [K] weights each column's error.

    The temporaries are several times `weight`, so give it a few rows at a time.
    """
    rows, k = weight.shape
    tail = (0, -k % grid.group_size)
    groups = _Groups(F.pad(weight, tail), grid, F.pad(importance, tail))
    scale, minimum = _best_floats(groups)
    scale_units, scale_unit = _units(scale, rows, grid)
    minimum_units, minimum_unit = _units(minimum, rows, grid)

    def neighbours(values: Tensor, unit: Tensor, lowest: int) -> list[Tensor]:
        below = torch.where(unit > 0, values / unit, 0).floor()
        return [(below + up).clamp(lowest, grid.scale_steps) for up in (0, 1)]

    # Rounding the two apart can move every value the same way, so each pair of neighbours is tried.
    scales = neighbours(scale, scale_unit, 0 if grid.has_minimums else -grid.scale_steps)
    minimums = neighbours(minimum, minimum_unit, 0) if grid.has_minimums else [minimum]
    best = torch.stack((scales[0], minimums[0], torch.full_like(scale, torch.inf)))
    for s, m in itertools.product(scales, minimums):
        pair = (s * scale_unit, m * minimum_unit)
        found = torch.stack((s, m, groups.error(groups.round(*pair), *pair)))
        best = torch.where(found[2] < best[2], found, best)
    codes = groups.round(best[0] * scale_unit, best[1] * minimum_unit).to(torch.int8)
    integers = best[:2].to(torch.int8).view(2, rows, -1)
    return Fit(
        codes.T.reshape(rows, -1)[:, :k], integers[0], integers[1], scale_units, minimum_units
    )


class _Groups:
    def __init__(self, weight: Tensor, grid: Grid, importance: Tensor) -> None:
        def columns(values: Tensor) -> Tensor:
            return values.reshape(-1, grid.group_size).T.contiguous()

        self.grid = grid
        self.x = columns(weight)
        # Large weights matter more than their share of the squared error shows.
        squares = self.x.square()
        self.w = (squares + 2 * squares.mean(0) + _TINY).sqrt_()
        self.w *= columns(importance.expand_as(weight))
        self.w /= self.w.sum(0)
        self.wx = self.w * self.x
        self.mean = self.wx.sum(0)

    def round(self, scale: Tensor, minimum: Tensor) -> Tensor:
        inverse = torch.where(scale.abs() > _TINY, 1 / scale, 0)
        return torch.addcmul(minimum * inverse, self.x, inverse).round_().clamp_(*self.grid.codes)

    def error(self, codes: Tensor, scale: Tensor, minimum: Tensor) -> Tensor:
        return torch.addcmul(-minimum, codes, scale).sub_(self.x).square_().mul_(self.w).sum(0)

    def regress(self, step: Tensor, start: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The best scale and minimum for the codes that `step` and `start` give, and their error.

        The error lacks the weighted sum of x², which is the same for every choice.
        """
        codes = self.round(step, start)
        weighted = self.w * codes
        q, qx = weighted.sum(0), (self.wx * codes).sum(0)
        qq = weighted.mul_(codes).sum(0)
        scale = qx / qq.clamp_min(_TINY)
        minimum = torch.zeros_like(scale)
        if self.grid.has_minimums:
            variance = qq - q * q  # with next to none, the codes say nothing of the slope
            slope = torch.where(variance > 1e-3, (qx - q * self.mean) / variance, step)
            below = slope * q - self.mean
            usable = below > 0  # a minimum is unsigned
            scale, minimum = torch.where(usable, slope, scale), torch.where(usable, below, minimum)
        return scale, minimum, scale * (scale * qq - 2 * qx) - minimum * minimum


def _best_floats(groups: _Groups) -> tuple[Tensor, Tensor]:
    lowest, highest = groups.grid.codes
    low, high = groups.x.amin(0), groups.x.amax(0)
    if groups.grid.has_minimums:
        start = -low.clamp_max(0)
        span, steps = high + start, highest
    else:  # the largest magnitude gets the lowest code, which has no opposite
        start = torch.zeros_like(low)
        span, steps = -torch.where(high > -low, high, low), -lowest
    best = torch.stack((span / steps, start, torch.full_like(start, torch.inf)))

    def consider(scale: Tensor, minimum: Tensor) -> Tensor:
        found = torch.stack(groups.regress(scale, minimum))
        return torch.where(found[2] < best[2], found, best)

    for stretch in _STRETCHES:
        best = consider(span / (steps + stretch), start)
    best = consider(best[0], best[1])
    return best[0], best[1]


def _units(values: Tensor, rows: int, grid: Grid) -> tuple[Tensor, Tensor]:
    """A half for each super-block that its largest value is `scale_steps` of; and one a group."""
    count, groups = _SUPER_BLOCK // grid.group_size, len(values) // rows
    padded = F.pad(values.view(rows, groups).abs(), (0, -groups % count))
    exact = padded.view(rows, -1, count).amax(-1) / grid.scale_steps
    units = exact.half()
    units = (units.view(torch.int16) + (units < exact)).view(torch.float16)  # up, so never to 0
    return units, units.float().repeat_interleave(count, dim=1)[:, :groups].flatten()
