"""Rounds tables of values for the kernels."""

import struct
from collections.abc import Sequence


def bf16_bits(value: float) -> int:
    """Of the nearest bf16. No zero is negative."""
    (word,) = struct.unpack("I", struct.pack("f", value + 0.0))
    return int(word + 0x7FFF + (word >> 16 & 1)) >> 16


def best_bf16_factor(values: Sequence[float]) -> float:
    """The factor in [1, 2) that leaves `values` nearest to bf16s.

    It is a bf16 itself, so that 1 stays exact. The scale takes it out again.
    """

    def error(factor: float) -> float:
        rounded = (struct.pack("I", bf16_bits(value * factor) << 16) for value in values)
        return sum(
            (float(struct.unpack("f", bits)[0]) / factor - value) ** 2
            for bits, value in zip(rounded, values, strict=True)
        )

    return min((1 + step / 128 for step in range(128)), key=error)
