"""Turns templates into C++ source. It imports no torch, so that CMake can run it."""

from .engines import ENGINES, ISAS, engine_for
from .formats import FORMATS
from .render import KernelSpec, render, render_micro_kernels, templates_digest

__all__ = [
    "ENGINES",
    "FORMATS",
    "ISAS",
    "KernelSpec",
    "engine_for",
    "render",
    "render_micro_kernels",
    "templates_digest",
]
