"""The instruction sets and arithmetics, and the engines that pair them."""

from dataclasses import dataclass, replace

from .codes import CODES, Code
from .formats import FORMATS

# In the order of woq::Isa. WOQGEMM_ISA allows the one that it names and those before it.
ISA_NAMES = ("portable", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx")


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # 32-bit lanes in a vector
    registers: int
    vocabulary: tuple[str, ...]  # files in templates/isa/
    data_isa: str  # whose packers, stores and reductions it uses
    features: tuple[str, ...] = ()  # as the compiler's -m flags spell them
    vnni: bool = False
    widen_isa: str | None = None  # whose stages bring parameters to fp32, if not data_isa's

    @property
    def id(self) -> int:
        return ISA_NAMES.index(self.name)

    @property
    def compile_flags(self) -> list[str]:
        # GCC would pair up pointers in vector registers that the sums need.
        scalars = ["-fno-tree-slp-vectorize"] if self.features else []
        return ["-ffp-contract=off", *scalars, *(f"-m{feature}" for feature in self.features)]

    @property
    def system_headers(self) -> list[str]:
        return ["immintrin.h"] if self.features else []


@dataclass(frozen=True)
class Arithmetic:
    name: str
    id: int  # woq::Arithmetic
    value_bytes: int  # of converted x, and of dequantized B
    unit: str  # the members of a format's Codes that describe its operands
    bias: str | None = None
    converter: str = "activations"  # the file in templates/ that converts x

    @property
    def file(self) -> str:
        """Its file in templates/arithmetic/."""
        return self.name.rpartition("_")[2]


FP32 = Arithmetic("fp32", 0, 4, "kFp32Unit")
INT16 = Arithmetic("int16", 1, 2, "kIntegerUnit", "kInt16Bias")
INT8 = Arithmetic("int8", 2, 1, "kIntegerUnit", "kUint8Bias")
BF16 = Arithmetic("bf16", 3, 2, "kBf16Unit", converter="activations_bf16")
# Scales, zero points and offsets go into the operands, instead of onto each strip's sums.
FOLDED_BF16 = replace(BF16, name="folded_bf16", id=4)
FOLDED_INT16 = replace(INT16, name="folded_int16", id=5)
FOLDED_INT8 = replace(INT8, name="folded_int8", id=6)
# A fold whose multiply trades a quarter of its multiplies for additions.
WINOGRAD_INT16 = replace(INT16, name="winograd_int16", id=7)
# Tiles multiply signed bytes by signed bytes, so their codes need no bias.
_SIGNED_INT8 = replace(INT8, bias=None)
_SIGNED_FOLDED_INT8 = replace(FOLDED_INT8, bias=None)


@dataclass(frozen=True)
class Engine:
    isa: Isa
    arithmetic: Arithmetic
    formats: tuple[str, ...]  # the code types that it decodes
    products_per_cycle: int  # sustained by one core; it ranks the engines
    mr: int  # the tile of the L1-buffer kernel
    nr: int
    register_panels: tuple[int, ...]  # of the few-row kernel's tiles, for 1, 2, ... rows
    max_strip: int = 128  # values of x that share a scale
    min_rows: int = 1
    takes_zeros: bool = True
    unit: str = "vector_engine"  # the file in templates/units/ that joins its stages

    @property
    def name(self) -> str:
        return f"{self.isa.name}_{self.arithmetic.name}"

    @property
    def folds_to_integers(self) -> bool:
        return self.unit.endswith("folded_engine")

    @property
    def format_rows(self) -> list[Code]:
        return [CODES[name] for name in self.formats]

    def takes(self, format: str) -> bool:
        row = FORMATS[format]
        if self.arithmetic is FOLDED_BF16 and row.code.e8m0_scales and not row.e8m0_scales:
            return False
        return row.code.name in self.formats

    @property
    def format_mask(self) -> int:
        return sum(1 << row.id for row in FORMATS.values() if self.takes(row.name))

    def tiles_for(self, code: Code) -> tuple[int, ...]:
        # Some codes' masks and tables leave no room for the most sums.
        if self.isa is _AVX_VNNI and code.name in ("nf4", "int3", "int6"):
            return (2, 1, 1)
        if self.register_panels == (4, 4, 4, 4) and code.name == "int6":
            return (4, 4, 2, 2)
        return self.register_panels if self.isa.features or code.name in _FIRST else (1,)

    @property
    def register_nr(self) -> int:
        return 16 * max(self.register_panels, default=0)


_PORTABLE = Isa("portable", 4, 16, ("portable",), "portable")
_AVX2 = Isa("avx2", 8, 16, ("avx2",), "avx2", ("avx2", "fma", "f16c"))
_AVX512 = Isa(
    "avx512",
    16,
    32,
    ("avx512",),
    "avx2",
    (*_AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    widen_isa="avx512",
)


def _extend(base: Isa, name: str, *features: str) -> Isa:
    vocabulary = (*base.vocabulary, name)
    return replace(
        base, name=name, vocabulary=vocabulary, features=(*base.features, *features), vnni=True
    )


_AVX_VNNI = _extend(_AVX2, "avx_vnni", "avxvnni")
_AVX512_VNNI = _extend(_AVX512, "avx512_vnni", "avx512vnni")
_AVX512_BF16 = _extend(_AVX512_VNNI, "avx512_bf16", "avx512bf16")
_AMX = _extend(_AVX512_BF16, "amx", "amx-tile", "amx-bf16", "amx-int8")

ISAS = {
    isa.name: isa
    for isa in (_PORTABLE, _AVX2, _AVX_VNNI, _AVX512, _AVX512_VNNI, _AVX512_BF16, _AMX)
}

_ALL = tuple(CODES)
_FIRST = _ALL[:4]  # every kernel that is left out for the others shortens the build
_WORDS = tuple(name for name, code in CODES.items() if code.map != "e4m3")  # have int16 operands
_BYTES = tuple(name for name in _WORDS if CODES[name].integer_unit)
# Without VNNI, larger values would saturate vpmaddubsw. What avoids that is no faster than int16.
_SMALL = tuple(
    name for name in _BYTES if CODES[name].bits <= 6 and max(CODES[name].integers, default=0) < 16
)


def _avx512(isa: Isa, arithmetic: Arithmetic, formats: tuple[str, ...], speed: int) -> Engine:
    """6 x 4 accumulators take 10 loads for 24 multiplies. So wide an fp32 buffer would fill L1."""
    mr, nr = (8, 32) if arithmetic is FP32 else (6, 64)
    engine = Engine(isa, arithmetic, formats, speed, mr, nr, (4, 4, 4, 4))
    return replace(engine, max_strip=32) if arithmetic is INT8 and not isa.vnni else engine


def _folded(engine: Engine) -> Engine:
    """The same multiply, on operands that have the groups' parameters in them."""
    return replace(
        engine,
        arithmetic=FOLDED_INT16 if engine.arithmetic is INT16 else FOLDED_INT8,
        formats=_ALL,
        register_panels=(),
        unit="folded_engine",
    )


def _amx(arithmetic: Arithmetic, formats: tuple[str, ...], speed: int) -> Engine:
    """2 x 2 tiles. A multiply takes 16 cycles however few of its rows count."""
    return Engine(_AMX, arithmetic, formats, speed, 32, 32, (), min_rows=5, unit="amx_engine")


# AVX2 tiles: 6 x 2 accumulators + 2 B + 1 A + 1 product = 16 registers. Few-row tiles keep 8
# accumulators, which leaves room for codes and masks.
_UNFOLDED = (
    Engine(_PORTABLE, FP32, _ALL, 4, 3, 16, (1, 1)),
    Engine(_AVX2, FP32, _ALL, 15, 6, 16, (4, 2, 1, 1)),
    Engine(_AVX2, INT16, _WORDS, 22, 6, 16, (4, 2, 1, 1)),
    Engine(_AVX2, INT8, _SMALL, 36, 6, 16, (4, 2, 1, 1), max_strip=32),
    # An ISA has no row for an arithmetic that it does no faster than the ISA which it extends.
    Engine(_AVX_VNNI, INT16, _WORDS, 29, 6, 16, (4, 2, 1, 1)),
    Engine(_AVX_VNNI, INT8, _BYTES, 44, 6, 16, (4, 2, 1, 1)),
    replace(_avx512(_AVX512, FP32, _ALL, 29), register_panels=(4, 2, 2, 2)),
    _avx512(_AVX512, INT16, _WORDS, 30),
    _avx512(_AVX512, INT8, _SMALL, 46),
    _avx512(_AVX512_VNNI, INT16, _WORDS, 58),
    _avx512(_AVX512_VNNI, INT8, _BYTES, 80),
    # Never faster than int16 with VNNI: it serves the precisions that rule int16 out.
    replace(_avx512(_AVX512_BF16, BF16, ("int8", "int4", "mxfp4", "fp8"), 54), takes_zeros=False),
    _amx(BF16, _ALL, 360),
    _amx(FOLDED_BF16, _ALL, 340),
    _amx(_SIGNED_INT8, _BYTES, 420),
)
# Without VNNI, folded bytes would saturate.
_FOLDED = tuple(
    _folded(engine)
    for engine in _UNFOLDED
    if engine.arithmetic is INT16 or (engine.arithmetic is INT8 and engine.isa.vnni)
)
# 5 x 4 accumulators + 8 B + 2 A + 2 additions = 32 registers. Without VNNI, the additions that it
# saves after each multiply only pay for its own.
_WINOGRAD = replace(
    _folded(_avx512(_AVX512_VNNI, INT16, _ALL, 66)), arithmetic=WINOGRAD_INT16, mr=5
)
# Sums leave the tiles after each strip, which takes as long as two steps of 64.
_FOLDED_TILES = replace(
    _amx(_SIGNED_FOLDED_INT8, _ALL, 560), max_strip=512, unit="amx_folded_engine"
)
ENGINES = (*_UNFOLDED, *_FOLDED, _WINOGRAD, _FOLDED_TILES)


def engine_for(isa: str, arithmetic: str, format: str) -> Engine:
    """The engine with these names. The error lists those that take the format."""
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(FORMATS)}")
    able = [engine for engine in ENGINES if engine.takes(format)]
    for engine in able:
        if (engine.isa.name, engine.arithmetic.name) == (isa, arithmetic):
            return engine
    names = ", ".join(f"{engine.isa.name} {engine.arithmetic.name}" for engine in able)
    raise ValueError(
        f"{format} has no engine with isa {isa!r} and arithmetic {arithmetic!r}; it has {names}"
    )
