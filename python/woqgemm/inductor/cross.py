"""Generates the kernels of a function for a CPU that this machine need not have.

It serves tests that run such source on a software model or an emulator. It is not public API.
"""

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor.graph import GraphLowering
from torch.fx.experimental.proxy_tensor import make_fx

from .compiler import backend
from .cross_target import CrossKernel, CrossTarget, cross_target


def generate_kernels(
    function: Callable[..., Any], inputs: Sequence[torch.Tensor], *, isa: str
) -> list[CrossKernel]:
    """Runs Inductor on `function(*inputs)` up to the C++ compiler, and returns our kernels.

    `isa` is a value of WOQGEMM_ISA. Each kernel has the micro-kernels of every engine that the
    planner picks on such a CPU, and its fused epilogue as scalar C++, which needs no LibTorch.
    """
    target, finished = CrossTarget(isa), False

    def generate_and_stop(graph: GraphLowering) -> None:
        nonlocal finished
        graph.codegen()
        finished = True
        raise RuntimeError("the source is not to be compiled")

    token = cross_target.set(target)
    try:
        with torch.no_grad(), patch.object(GraphLowering, "compile_to_module", generate_and_stop):
            graph = make_fx(function)(*inputs)
            backend(graph, list(inputs), options={"fx_graph_cache": False, "cpp.simdlen": 1})
    except Exception:
        if not finished:
            raise
    finally:
        cross_target.reset(token)
    return target.kernels
