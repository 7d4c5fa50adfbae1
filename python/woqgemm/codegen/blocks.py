"""Where the bits of a GGUF block lie. The C++ and the Python that read blocks both follow this."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Slice:
    """`width` bits of each element of a field. None crosses from one byte into the next."""

    width: int
    positions: tuple[int, ...]  # of each element's lowest bit, from the start of the block


@dataclass(frozen=True)
class Field:
    slices: tuple[Slice, ...] = ()  # from the low bits up
    bias: int = 0  # is added to an element before it is stored

    @property
    def count(self) -> int:
        return len(self.slices[0].positions) if self.slices else 0

    @property
    def bits(self) -> int:
        return sum(part.width for part in self.slices)


@dataclass(frozen=True)
class Block:
    gguf_type: str
    codes: Field
    scales: Field = Field()  # a half
    offsets: Field = Field()  # a half
    sub_scales: Field = Field()  # one a group
    sub_offsets: Field = Field()

    @property
    def size(self) -> int:
        return self.codes.count

    @property
    def parameters(self) -> tuple[Field, ...]:
        return self.scales, self.offsets, self.sub_scales, self.sub_offsets

    @property
    def bytes(self) -> int:
        return sum(field.count * field.bits for field in (self.codes, *self.parameters)) // 8


def _striped(count: int, *stripes: tuple[int, int, int], bias: int = 0) -> Field:
    """A stripe is (first byte, width, run).

    `run` elements take the low bits of `run` bytes, the next `run` the bits above them, and so on
    until those bytes are full.
    """

    def position(index: int, first: int, width: int, run: int) -> int:
        filled, layer = divmod(index // run, 8 // width)
        return 8 * (first + filled * run + index % run) + layer * width

    slices = (Slice(s[1], tuple(position(i, *s) for i in range(count))) for s in stripes)
    return Field(tuple(slices), bias)


def _half(first: int) -> Field:
    return _striped(1, (first, 8, 1), (first + 1, 8, 1))


def _six_bits(first: int, nibble: int) -> Field:
    """Four in the low bits of four bytes; four more in their top bits and in bytes 12 to 15."""
    whole = [8 * (first + i) for i in range(4)]
    low = (*whole, *(8 * (12 + i) + 4 * nibble for i in range(4)))
    high = (*(at + 4 for at in whole), *(at + 6 for at in whole))
    return Field((Slice(4, low), Slice(2, high)))


_K_SCALES = _half(0), _half(2), _six_bits(4, nibble=0), _six_bits(8, nibble=1)

Q4_0 = Block("Q4_0", _striped(32, (2, 4, 16)), _half(0))
Q4_1 = Block("Q4_1", _striped(32, (4, 4, 16)), _half(0), _half(2))
Q5_0 = Block("Q5_0", _striped(32, (6, 4, 16), (2, 1, 1)), _half(0))
Q5_1 = Block("Q5_1", _striped(32, (8, 4, 16), (4, 1, 1)), _half(0), _half(2))
Q8_0 = Block("Q8_0", _striped(32, (2, 8, 32)), _half(0))
Q2_K = Block("Q2_K", _striped(256, (16, 2, 32)), _half(80), _half(82), _striped(16, (0, 8, 16)))
Q3_K = Block(
    "Q3_K",
    _striped(256, (32, 2, 32), (0, 1, 32)),
    _half(108),
    sub_scales=_striped(16, (96, 4, 8), (104, 2, 4), bias=32),
)
Q4_K = Block("Q4_K", _striped(256, (16, 4, 32)), *_K_SCALES)
Q5_K = Block("Q5_K", _striped(256, (48, 4, 32), (16, 1, 32)), *_K_SCALES)
Q6_K = Block(
    "Q6_K",
    _striped(256, (0, 4, 64), (128, 2, 32)),
    _half(208),
    sub_scales=_striped(16, (192, 8, 16)),
)
IQ4_NL = Block("IQ4_NL", Q4_0.codes, Q4_0.scales)
IQ4_XS = Block(
    "IQ4_XS",
    _striped(256, (8, 4, 16)),
    _half(0),
    sub_scales=_striped(8, (4, 4, 1), (2, 2, 1), bias=32),
)
NVFP4 = Block("NVFP4", _striped(64, (4, 4, 8)), sub_scales=_striped(4, (0, 8, 4)))
