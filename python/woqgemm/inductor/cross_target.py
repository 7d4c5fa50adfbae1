"""Collects kernels for another CPU from the lowering, which cross.py runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from woqgemm.codegen import KernelSpec

from .job import Job
from .source import LayerSource, Matrix, Unit, render_layers, render_stages, stage_name


@dataclass(frozen=True)
class CrossKernel:
    """One job's kernel, as translation units that link with libwoq_core.a."""

    name: str  # of the extern "C" function
    parameters: tuple[str, ...]  # as C++ declares them
    arguments: tuple[str, ...]  # Inductor's names for them: arg0_1 is the first input
    layer: str  # needs torch's headers, and no instruction set
    micro_kernels: Mapping[KernelSpec, str]  # each needs spec.engine.isa.compile_flags


@dataclass
class CrossTarget:
    isa: str
    kernels: list[CrossKernel] = dataclasses.field(default_factory=list)

    def add(
        self,
        parameters: Sequence[str],
        arguments: Sequence[str],
        job: Job,
        x: Matrix,
        layers: Sequence[LayerSource],
        specs: Sequence[KernelSpec],
    ) -> None:
        name = f"woq_kernel_{len(self.kernels)}"
        layer = render_layers(Unit(name, parameters, linked=True), job, x, layers, specs)
        units = {
            spec: render_stages(spec, f"{stage_name(spec)}_unit", True, optional=False)
            for spec in specs
        }
        self.kernels.append(CrossKernel(name, tuple(parameters), tuple(arguments), layer, units))


# Set while cross.py collects source for another machine.
cross_target: ContextVar[CrossTarget | None] = ContextVar("cross_target", default=None)
