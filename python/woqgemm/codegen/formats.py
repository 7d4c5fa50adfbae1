"""The weight formats. Each has a row here and a file in templates/dequant/."""

import struct
from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    id: int  # woq::Format
    bits: int
    values: tuple[float, ...] = ()  # of the 16 codes of a 4-bit format
    takes_zeros: bool = False
    default_zero: int = 0
    group_size: int = 0  # if the format fixes it
    e8m0_scales: bool = False

    @property
    def table_name(self) -> str:
        return f"k{self.name.capitalize()}Stages"

    @property
    def byte_planes(self) -> list[tuple[int, ...]]:
        """Byte 0 of each fp32 value, signed, then byte 1, and so on."""
        raw = struct.unpack("64b", struct.pack("<16f", *self.values))
        return [raw[byte::4] for byte in range(4)]

    @property
    def doubled_values(self) -> list[int]:
        return [int(2 * value) for value in self.values]

    @property
    def bf16_values(self) -> list[str]:
        """The bits of the nearest bf16 to each value, in hexadecimal. No zero is negative."""
        words = [struct.unpack("I", struct.pack("f", value + 0.0))[0] for value in self.values]
        return [f"0x{(word + 0x7FFF + (word >> 16 & 1)) >> 16:04X}" for word in words]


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

FORMATS = {
    row.name: row
    for row in (
        Format("int8", 0, 8, takes_zeros=True),
        Format("int4", 1, 4, tuple(map(float, range(16))), takes_zeros=True, default_zero=8),
        Format("mxfp4", 2, 4, (*_E2M1, *(-v for v in _E2M1)), group_size=32, e8m0_scales=True),
        Format("nf4", 3, 4, _NF4),
    )
}
