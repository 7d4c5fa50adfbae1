"""Renders templates to self-contained C++."""

import functools
import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from .engines import Engine, engine_for
from .formats import FORMATS
from .tables import best_bf16_factor, bf16_bits

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the templates inside the package; a checkout, at its top.
TEMPLATES = _PACKAGE / "templates"
if not TEMPLATES.is_dir():
    TEMPLATES = _PACKAGE.parent.parent / "templates"


@dataclass(frozen=True)
class KernelSpec:
    """One layer on one engine. Sizes that are left out stay run-time values."""

    format: str
    isa: str
    arithmetic: str
    n: int | None = None
    k: int | None = None
    group_size: int = 0  # 0 is one group a row
    zeros: bool = False
    offsets: bool = False  # needed too where zeros are not 8-bit integers

    def __post_init__(self) -> None:
        engine_for(self.isa, self.arithmetic, self.format)
        for name in ("n", "k", "group_size"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 0):
                raise ValueError(f"{name} is {value!r}; it must be a non-negative integer")
        if self.group_size % 16:
            raise ValueError(f"group_size is {self.group_size}; it must be a multiple of 16")
        if not self.group_size:
            object.__setattr__(self, "group_size", FORMATS[self.format].group_size)
        if FORMATS[self.format].scales.has_offsets:
            object.__setattr__(self, "offsets", True)

    @property
    def engine(self) -> Engine:
        return engine_for(self.isa, self.arithmetic, self.format)

    @property
    def panel_multiple(self) -> int:
        """What N lets the kernels assume of a product's panels. A fold also takes them singly."""
        return math.gcd((self.n + 15) // 16, 4) if self.n and self.engine.register_panels else 1

    @property
    def description(self) -> str:
        sizes = [f"{name} = {size}" for name, size in (("N", self.n), ("K", self.k)) if size]
        groups = f"groups of {self.group_size}" if self.group_size else "one group a row"
        return ", ".join([self.format, *sizes, groups])


def _require(condition: object, rule: str) -> str:
    if not condition:
        raise ValueError(f"illegal kernel parameters: {rule}")
    return ""


@jinja2.pass_context
def _part(context: jinja2.runtime.Context, name: str, **more: Any) -> str:
    """The text of `name`.h, or of `name`.h.jinja rendered in the caller's context."""
    plain = TEMPLATES / f"{name}.h"
    if plain.is_file():
        return plain.read_text(encoding="utf-8")
    return render(f"{name}.h.jinja", **{**context.get_all(), **more})


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(part=_part, require=_require)
    environment.filters.update(bf16_bits=bf16_bits, best_bf16_factor=best_bf16_factor)
    environment.filters["float_literal"] = lambda value: f"{float(value)!r}F"
    return environment


def render(template: str, /, **context: Any) -> str:
    """Renders a file of templates/, without runs of blank lines."""
    text = _environment().get_template(template).render(context)
    return re.sub(r"\n{3,}", "\n\n", text).lstrip("\n")


def render_engine(engine: Engine, namespace: str, layer: KernelSpec | None = None) -> str:
    return render(
        f"units/{engine.unit}.cpp.jinja",
        engine=engine,
        isa=engine.isa,
        namespace=namespace,
        layer=layer,
        formats=[FORMATS[layer.format].code] if layer else engine.format_rows,
        takes_zeros=engine.takes_zeros and (layer.zeros if layer else True),
        takes_offsets=layer.offsets if layer else True,
    )


def render_micro_kernels(spec: KernelSpec, namespace: str = "woq_layer") -> str:
    """Source that defines `namespace`::kStages, a MultiplyStages with internal linkage.

    Compile it with `spec.engine.isa.compile_flags`. Several can share a translation unit.
    """
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", namespace):
        raise ValueError(f"namespace is {namespace!r}; it must be a C++ identifier")
    return render_engine(spec.engine, namespace, spec)


@functools.cache
def templates_digest() -> str:
    """Changes whenever generated source could."""
    digest = hashlib.sha256()
    for path in sorted([*TEMPLATES.rglob("*"), *Path(__file__).parent.glob("*.py")]):
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()
