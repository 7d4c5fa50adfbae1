"""What the tests of the torch.compile backend share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.compile_fx import compile_fx

import woqgemm
from woqgemm.inductor import backend
from woqgemm.inductor.compiler import _with_our_passes

# Patching these in lets a test call enable() and leave no trace.
INDUCTOR_DEFAULTS = {
    "epilogue_fusion_first": False,
    "joint_custom_pre_pass": None,
    "post_grad_custom_pre_pass": None,
}


def start_afresh():
    torch._dynamo.reset()
    woqgemm.report(clear=True)


def compiled(function, **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def statuses():
    return {entry.name: entry.status for entry in woqgemm.report()}


def rewritten(function, *inputs, dynamic=False):
    """Runs the graph that Inductor would get, without compiling it. Returns it and its result."""
    graphs = []

    def interpret(graph, *_, **__):
        for post_grad_pass in torch._inductor.config.post_grad_custom_pre_pass:
            post_grad_pass(graph.graph)
        graph.recompile()
        graphs.append(graph)

        def run(arguments):
            return graph(*arguments)

        run._boxed_call = True
        return run

    def without_code_generation(graph, example_inputs):
        options = _with_our_passes({"fx_graph_cache": False})
        with torch._inductor.config.patch(options):
            return compile_fx(graph, example_inputs, inner_compile=interpret)

    torch._dynamo.reset()
    run = torch.compile(function, backend=without_code_generation, fullgraph=True, dynamic=dynamic)
    with torch.no_grad():
        result = run(*inputs)
    return graphs[0].graph, result


def int8_weight(n, k, groups=None, dtype=torch.bfloat16):
    """Codes, and scales that keep the results near 1."""
    codes = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    scales = (torch.rand((n,) if groups is None else (n, groups)) + 0.5) / (74 * k**0.5)
    return codes, scales.to(dtype)


def in_float64(value):
    return value.detach().double() if value.is_floating_point() else value


def assert_within_rounding(actual, expected, dtype=None, roundings=3):
    """Each element may be off by a few roundings of itself, or of a typical element."""
    assert actual.shape == expected.shape
    expected = expected.double()
    unit = max(torch.finfo(dtype or actual.dtype).eps / 2, 1e-6)
    bound = roundings * unit * (expected.abs() + expected.square().mean().sqrt())
    error = (actual.double() - expected).abs()
    assert (error <= bound).all(), f"an element is off by {(error / bound).max():.3g} bounds"


class HandWritten(nn.Module):
    """The int8 linear that people write for themselves. In float64 it is its own reference."""

    def __init__(self, k, n, bias=False):
        super().__init__()
        codes, scales = int8_weight(n, k)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.bias = nn.Parameter(torch.randn(n).bfloat16()) if bias else None

    def forward(self, x):
        y = F.linear(x, self.codes.to(x.dtype)) * self.scales.to(x.dtype)
        return y if self.bias is None else y + self.bias.to(x.dtype)


class GatedMlp(nn.Module):
    def __init__(self, linear=HandWritten, width=64, hidden=100):
        super().__init__()
        self.gate = linear(width, hidden, bias=False)
        self.up = linear(width, hidden, bias=False)
        self.down = linear(hidden, width, bias=True)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))
