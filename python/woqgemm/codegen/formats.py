"""The weight formats. Each is a row: a code type, a scale scheme and, for some, a block.

The C++ table is generated from this one. Everything else asks a row, and compares no names.
"""

import enum
from dataclasses import dataclass

from . import blocks
from .blocks import Block
from .codes import CODES, Code


class Scales(enum.Enum):
    """How the scale and the offset of a group are stored. kernel::ScaleScheme describes each."""

    FLOATS = enum.auto()
    E8M0 = enum.auto()
    HALVES = enum.auto()
    HALF_PAIRS = enum.auto()
    BYTES = enum.auto()
    BYTE_PAIRS = enum.auto()
    NIBBLE_PAIRS = enum.auto()
    E4M3 = enum.auto()

    @property
    def has_offsets(self) -> bool:
        return self in (Scales.HALF_PAIRS, Scales.BYTE_PAIRS, Scales.NIBBLE_PAIRS)


@dataclass(frozen=True)
class Format:
    name: str
    id: int  # woq::Format
    code: Code
    scales: Scales = Scales.FLOATS
    block: Block | None = None  # if `codes` holds blocks of codes and their parameters
    group_size: int = 0  # if the format fixes it
    usual_group_size: int = 0  # what `quantize` takes if it is free; 0 is one group a row
    scale_tile: int = 0  # scales may come one for a square of this many rows and columns
    layout_version: int = 2  # of the packed form

    @property
    def planes(self) -> tuple[int, ...]:
        return self.code.planes

    @property
    def bits(self) -> int:
        return self.code.bits

    @property
    def values(self) -> tuple[float, ...]:
        return self.code.values

    @property
    def signed_codes(self) -> bool:
        return self.bits == 8 and self.code.map == "linear"

    @property
    def default_zero(self) -> int:
        return 0 if self.scales.has_offsets else self.code.zero

    @property
    def takes_zeros(self) -> bool:
        return self.code.takes_zeros and self.block is None

    @property
    def takes_scales(self) -> bool:
        """Whether a weight has a tensor of scales beside its codes."""
        return self.block is None or not self.block.scales.count

    @property
    def e8m0_scales(self) -> bool:
        return self.scales is Scales.E8M0

    @property
    def sub_scale_range(self) -> tuple[int, int]:
        """The least and the greatest sub-scale, and sub-offset. Of E4M3 they are the bytes'."""
        bits = self.block.sub_scales.bits if self.block else 0
        if self.scales is Scales.BYTES:
            return -(1 << bits - 1), (1 << bits - 1) - 1
        return 0, (1 << (bits // 2 if self.scales is Scales.NIBBLE_PAIRS else bits)) - 1

    @property
    def slice_unit(self) -> int:
        """The fewest values that take whole bytes of `codes`, and whole blocks."""
        return self.block.size if self.block else 8 // (self.bits & -self.bits)

    def code_bytes(self, k: int) -> int:
        """The bytes in a row of `codes`."""
        if self.block:
            return (k + self.block.size - 1) // self.block.size * self.block.bytes
        return (k * self.bits + 7) // 8

    def features_in(self, code_bytes: int) -> int:
        """The largest K that such a row holds."""
        if self.block:
            return code_bytes // self.block.bytes * self.block.size
        return code_bytes * 8 // self.bits


def _blocks(id: int, block: Block, code: str, scales: Scales) -> Format:
    group_size = block.size // max(block.sub_scales.count, 1)
    return Format(block.gguf_type.lower(), id, CODES[code], scales, block, group_size)


FORMATS = {
    row.name: row
    for row in (
        Format("int8", 0, CODES["int8"], layout_version=1),
        Format("int4", 1, CODES["int4"], usual_group_size=128, layout_version=1),
        Format("mxfp4", 2, CODES["mxfp4"], Scales.E8M0, group_size=32, layout_version=1),
        Format("nf4", 3, CODES["nf4"], usual_group_size=64, layout_version=1),
        _blocks(4, blocks.Q4_0, "int4", Scales.HALVES),
        _blocks(5, blocks.Q4_1, "int4", Scales.HALF_PAIRS),
        _blocks(6, blocks.Q5_0, "int5", Scales.HALVES),
        _blocks(7, blocks.Q5_1, "int5", Scales.HALF_PAIRS),
        _blocks(8, blocks.Q8_0, "int8", Scales.HALVES),
        _blocks(9, blocks.Q2_K, "int2", Scales.NIBBLE_PAIRS),
        _blocks(10, blocks.Q3_K, "int3", Scales.BYTES),
        _blocks(11, blocks.Q4_K, "int4", Scales.BYTE_PAIRS),
        _blocks(12, blocks.Q5_K, "int5", Scales.BYTE_PAIRS),
        _blocks(13, blocks.Q6_K, "int6", Scales.BYTES),
        _blocks(14, blocks.IQ4_NL, "iq4", Scales.HALVES),
        _blocks(15, blocks.IQ4_XS, "iq4", Scales.BYTES),
        Format("fp8", 16, CODES["fp8"], scale_tile=128),
        _blocks(17, blocks.NVFP4, "mxfp4", Scales.E4M3),
        Format("int2", 18, CODES["int2"], usual_group_size=64),
        Format("int3", 19, CODES["int3"], usual_group_size=128),
    )
}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        *others, last = FORMATS
        raise ValueError(f"format is {name!r}; it must be {', '.join(others)} or {last}")
    return FORMATS[name]
