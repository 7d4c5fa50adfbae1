"""A software model of the instructions, which stands behind the vocabulary of templates/isa/."""

from pathlib import Path

HERE = Path(__file__).resolve().parent
_ISA = HERE.parents[2] / "templates" / "isa"
_EXTENSIONS = ("avx512_vnni", "avx512_bf16", "amx")


def _text(name):
    return (_ISA / f"{name}.h").read_text()


def on_model(source):
    """Generated source with the model's vocabulary in place of the CPU's, and no other change.

    Portable and AVX2 units keep their own, which the host runs.
    """
    marker = "\0"
    for base in (_text("avx512"), f"{_text('avx2')}\n{_text('avx_vnni')}"):
        source = source.replace(base, marker)
    for name in _EXTENSIONS:
        source = source.replace(_text(name), "")
    memory, vectors, tiles = (
        (HERE / f"vocabulary/{name}.h").read_text() for name in ("memory", "vectors", "tiles")
    )
    if marker in source:
        source = source.replace("#include <immintrin.h>\n", "")
    source = source.replace(marker, "\n".join([memory, _text("portable"), vectors, tiles]))
    return f'#include "model/machine.h"\n{source}'
