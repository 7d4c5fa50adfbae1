"""Which engines and formats have a streaming kernel: see templates/stream_contract.h."""

from .engines import Engine
from .formats import FORMATS, Format, Scales
from .render import render

# Only AMD's CPUs use the kernel, and those of them that have more than AVX2 have all of AVX-512.
_ENGINES = ("avx2_int16", "avx2_int8", "avx512_vnni_int16", "avx512_vnni_int8")


def streamed_formats(engine: Engine) -> list[Format]:
    if engine.name not in _ENGINES:
        return []
    return [f for f in FORMATS.values() if engine.takes(f.name) and f.scales is not Scales.E4M3]


def render_streams(engine: Engine) -> str:
    formats = streamed_formats(engine)
    return render("units/stream.cpp.jinja", engine=engine, isa=engine.isa, formats=formats, rows=4)
