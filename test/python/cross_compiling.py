"""Generates the kernels of a function for a CPU that this machine need not have."""

from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._inductor.graph import GraphLowering
from torch.fx.experimental.proxy_tensor import make_fx

from woqgemm.inductor import backend, lowering, source


class CrossKernel(NamedTuple):
    """One job's kernel, as translation units that link with libwoq_core.a."""

    name: str  # of the extern "C" function
    parameters: tuple  # as C++ declares them
    arguments: tuple  # Inductor's names for them: arg0_1 is the first input
    layer: str  # needs torch's headers, and no instruction set
    micro_kernels: dict  # by KernelSpec; each needs spec.engine.isa.compile_flags


def generate_kernels(function, inputs, *, isa):
    """Runs Inductor on `function(*inputs)` up to the C++ compiler, and returns our kernels.

    `isa` is a value of WOQGEMM_ISA. Each kernel has the micro-kernels of every engine that the
    planner picks on such a CPU, and its fused epilogue as scalar C++, which needs no LibTorch.
    """
    kernels, finished = [], False

    class Template(lowering._JobTemplate):
        def __init__(self, job, x, operands):
            super().__init__(job, x, operands)
            self.specs = source.specs_for(job, x.get_dtype(), isa)

        def _report(self, index, nodes):
            pass

        def render(self, kernel, epilogue):
            with patch.object(source, "render_layers", wraps=source.render_layers) as render:
                text = super().render(kernel, epilogue)
            name = f"woq_kernel_{len(kernels)}"
            parameters, arguments, _ = kernel.args.cpp_argdefs()
            unit = source.Unit(name, parameters, linked=True)
            layer = source.render_layers(unit, *render.call_args.args[1:])
            units = {
                s: source.render_stages(s, f"{source.stage_name(s)}_unit", True, optional=False)
                for s in self.specs
            }
            kernels.append(CrossKernel(name, tuple(parameters), tuple(arguments), layer, units))
            return text

    def generate_and_stop(graph):
        nonlocal finished
        graph.codegen()
        finished = True
        raise RuntimeError("the source is not to be compiled")

    try:
        with (
            torch.no_grad(),
            patch.object(lowering, "_JobTemplate", Template),
            patch.object(GraphLowering, "compile_to_module", generate_and_stop),
        ):
            graph = make_fx(function)(*inputs)
            backend(graph, list(inputs), options={"fx_graph_cache": False, "cpp.simdlen": 1})
    except Exception:
        if not finished:
            raise
    return kernels
