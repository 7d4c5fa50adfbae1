"""The code types: bit planes and a value map. They are all that a kernel knows of a format."""

import struct
from dataclasses import dataclass
from typing import Literal

ValueMap = Literal["linear", "table", "e4m3"]


@dataclass(frozen=True)
class Code:
    name: str
    id: int
    planes: tuple[int, ...]  # the bits of each, from the low ones up
    map: ValueMap = "linear"  # of which 8 bits are signed, and fewer are not
    values: tuple[float, ...] = ()  # of the 16 codes of 4 bits
    zero: int = 0  # what the decoder takes off each value
    takes_zeros: bool = False
    e8m0_scales: bool = False  # the engine that folds scales takes them to be powers of two

    @property
    def bits(self) -> int:
        return sum(self.planes)

    @property
    def largest_value(self) -> float:
        """Of the decoded magnitudes. It is 0 for floats, whose range says little of a weight."""
        if self.map == "table":
            return max(map(abs, self.values))
        return 1 << self.bits - 1 if self.map == "linear" else 0

    @property
    def table_name(self) -> str:
        return f"k{self.name.capitalize()}Stages"

    @property
    def byte_planes(self) -> list[tuple[int, ...]]:
        """Byte 0 of each fp32 value, signed, then byte 1, and so on."""
        raw = struct.unpack("64b", struct.pack("<16f", *self.values))
        return [raw[byte::4] for byte in range(4)]

    @property
    def integer_unit(self) -> float | None:
        """What all the values of a table are small multiples of, if anything."""
        units = (u for u in (1.0, 0.5) if all((value / u).is_integer() for value in self.values))
        return next(units, None)

    @property
    def integers(self) -> list[int]:
        return [round(value / (self.integer_unit or 1)) for value in self.values]

    @property
    def decoder(self) -> str:
        """Its file in templates/dequant/."""
        if self.map == "table":
            return "byte_table" if self.integer_unit else "float_table"
        if self.map == "linear":
            return f"int{self.bits}" if self.planes in ((4,), (8,)) else "linear_planes"
        return self.map


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) defines, in fp32.
_NF4 = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)

# The grid of GGUF's IQ4_NL and IQ4_XS.
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

CODES = {
    code.name: code
    for code in (
        Code("int8", 0, (8,), takes_zeros=True),
        Code("int4", 1, (4,), values=tuple(map(float, range(16))), zero=8, takes_zeros=True),
        Code("mxfp4", 2, (4,), "table", (*_E2M1, *(-v for v in _E2M1)), e8m0_scales=True),
        Code("nf4", 3, (4,), "table", _NF4),
        Code("iq4", 4, (4,), "table", tuple(map(float, _IQ4))),
        Code("fp8", 5, (8,), "e4m3"),
        Code("int2", 6, (2,), zero=2, takes_zeros=True),
        Code("int3", 7, (2, 1), zero=4, takes_zeros=True),
        Code("int5", 8, (4, 1), zero=16),
        Code("int6", 9, (4, 2), zero=32),
    )
}
