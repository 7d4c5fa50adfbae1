"""Renders the C++ of templates/inductor/. It knows nothing of Inductor's IR."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from woqgemm import ops
from woqgemm.codegen import FORMATS, KernelSpec, render, render_micro_kernels
from woqgemm.names import PRECISIONS

from . import runtime
from .job import DTYPES, Job, Layer, dtype_name


@dataclass(frozen=True)
class Matrix:
    """An operand, as C++ expressions of the kernel's parameters."""

    data: str
    dtype: torch.dtype
    rows: str
    cols: str
    row_stride: str
    col_stride: str

    @property
    def dtype_id(self) -> int:
        return DTYPES.index(self.dtype)

    @property
    def dtype_name(self) -> str:
        return dtype_name(self.dtype)


@dataclass(frozen=True)
class LayerSource:
    n: int
    weights: Sequence[Mapping[str, Matrix]]  # the operands of one weight, or of a pair
    y: str = ""
    store: str = ""  # the loops over a tile, where the results do not go straight to y


@dataclass(frozen=True)
class Unit:
    """What Inductor dictates of a translation unit."""

    name: str
    parameters: Sequence[str]
    linked: bool  # the runtime is linked in, as in an AOTInductor package

    def render(self, template: str, **context: object) -> str:
        library = None if self.linked else ops.LIBRARY_PATH.name
        return render(
            template, name=self.name, parameters=self.parameters, library=library, **context
        )


def _corrections(job: Job, layer: Layer, dtypes: Mapping[str, torch.dtype]) -> tuple[bool, bool]:
    """Whether the micro-kernels must apply zero points, and offsets."""
    if "packed" in layer.operands:
        # Only the bytes can tell. The library's micro-kernels take over if the guess is wrong.
        return job.format == "int4", False
    zeros = dtypes.get("zeros")
    return zeros is not None, "offsets" in dtypes or (zeros is not None and zeros.itemsize > 1)


def micro_kernels_for(
    job: Job, x_dtype: torch.dtype, dtypes: Sequence[Mapping[str, torch.dtype]], isa: str | None
) -> list[KernelSpec]:
    """One for each engine that the planner picks for the job at some M."""
    needs = [_corrections(job, *pair) for pair in zip(job.layers, dtypes, strict=True)]
    zeros, offsets = map(any, zip(*needs, strict=True))
    group_size = job.group_size if job.group_size < job.k else 0
    return [
        KernelSpec(
            job.format,
            engine.isa.name,
            engine.arithmetic.name,
            k=job.k,
            group_size=group_size,
            zeros=zeros,
            offsets=offsets,
        )
        for engine in runtime.engines(job, x_dtype, isa)
    ]


def shared_with(spec: KernelSpec, others: Iterable[KernelSpec]) -> KernelSpec:
    """`spec`, left general in K if that lets it serve some of `others` too."""
    general = dataclasses.replace(spec, k=None)
    depths = {other.k for other in others if dataclasses.replace(other, k=None) == general}
    return spec if depths <= {spec.k} else general


@functools.cache
def stage_name(spec: KernelSpec) -> str:
    digest = hashlib.sha256(render_micro_kernels(spec).encode()).hexdigest()
    return f"woq_{spec.format}_{spec.engine.name}_{digest[:12]}"


@functools.cache
def render_stages(spec: KernelSpec, name: str, linked: bool, *, optional: bool = True) -> str:
    """An optional unit is empty if the compiler's flags do not allow its instructions."""
    stage = stage_name(spec)
    return Unit(name, (), linked).render(
        "inductor/stages.cpp.jinja",
        stage=stage,
        features=spec.engine.isa.features if optional else (),
        micro_kernels=render_micro_kernels(spec, stage),
    )


def render_layers(
    unit: Unit, job: Job, x: Matrix, layers: Sequence[LayerSource], specs: Sequence[KernelSpec]
) -> str:
    return unit.render(
        "inductor/layer.cpp.jinja",
        job=job,
        format=FORMATS[job.format],
        out_dtype_id=DTYPES.index(getattr(torch, job.out_dtype)),
        precision_id=PRECISIONS.index(job.precision),
        x=x,
        layers=layers,
        stages=[stage_name(spec) for spec in specs],
    )


def render_look_up(
    unit: Unit, job: Job, operands: Mapping[str, Matrix], rows: Matrix | None, out: Matrix
) -> str:
    return unit.render(
        "inductor/look_up.cpp.jinja",
        format=FORMATS[job.format],
        job=job,
        n=job.layers[0].n,
        operands=operands,
        rows=rows,
        out=out,
    )
