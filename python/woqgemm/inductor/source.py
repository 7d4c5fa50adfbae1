"""Renders the C++ of templates/inductor/. It knows nothing of Inductor's IR."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from woqgemm import ops
from woqgemm.codegen import FORMATS, KernelSpec, render, render_micro_kernels
from woqgemm.core.names import PRECISIONS
from woqgemm.graph.job import DTYPES, Job, dtype_name
from woqgemm.tuning import native
from woqgemm.tuning.problem import Problem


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


def pays_to_specialize(spec: KernelSpec, problem: Problem) -> bool:
    """A group of one step has no loop. Nothing else gains: see benchmarks/generated_kernels.py.

    The streaming kernel is faster still, where the planner takes it.
    """
    has_no_loop = spec.group_size % 32 == 16 and bool(spec.engine.register_panels)
    return has_no_loop and not native.candidates(problem)["plans"][0]["streams"]


def specs_for(job: Job, x_dtype: torch.dtype, isa: str | None = None) -> list[KernelSpec]:
    """One for each engine that the planner picks for the job at some M.

    Only a packed weight's bytes tell what parameters it has, so each takes all that it might.
    """
    row, problem = FORMATS[job.format], job.problem(x_dtype)
    engines = native.engines(problem, {"isa": isa, "cores": 1} if isa else None)
    return [
        KernelSpec(
            job.format,
            engine_isa,
            arithmetic,
            group_size=problem.group_size if problem.group_size < job.k else 0,
            zeros=row.takes_zeros,
            offsets=row.block is None,
        )
        for engine_isa, arithmetic in map(str.split, engines)
    ]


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
