"""Which graphs are taken, and that the rewritten graph computes the same. Nothing is compiled."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiling import (
    HandWritten,
    assert_within_rounding,
    in_float64,
    int8_weight,
    rewritten,
    start_afresh,
)
from reference import FLOATS
from torch import nn
from torchao.quantization import (
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    MappingType,
    PerAxis,
    PerGroup,
    PerRow,
    PerTensor,
    quantize_,
)

import woqgemm
from woqgemm.core import aten_int4
from woqgemm.graph.job import decode, linears

aten = torch.ops.aten
N, K = 48, 64
MATMULS = {aten.mm.default, aten.addmm.default, aten.bmm.default}


@pytest.fixture(autouse=True)
def _fresh():
    start_afresh()


def jobs_of(graph):
    return [decode(node.args[2]) for node in graph.find_nodes(op="call_function", target=linears)]


def operands_of(graph):
    return [set(layer.operands) for job in jobs_of(graph) for layer in job.layers]


def assert_no_weight_is_computed(graph):
    assert not [node for node in graph.nodes if node.target in MATMULS]
    for node in graph.nodes:
        value = node.meta.get("val")
        if node.op == "call_function" and torch.is_tensor(value) and value.is_floating_point():
            assert value.numel() != N * K, f"{node.format_node()} has a weight's size"


def grouped(codes, parameter):
    return codes.reshape(N, parameter.shape[1], -1), parameter[..., None]


# Each takes x, codes [N, K], scales [N], grouped scales and zeros [N, 2], and a bias.
FORMS = {
    "scale_after": (lambda x, w, s, g, z, b: F.linear(x, w.to(x.dtype)) * s, ""),
    "scale_and_bias_after": (lambda x, w, s, g, z, b: b + s * (x @ w.to(x.dtype).T), "bias"),
    "scale_before": (lambda x, w, s, g, z, b: F.linear(x, w.to(x.dtype) * s[:, None], b), "bias"),
    "promoted_codes": (lambda x, w, s, g, z, b: F.linear(x, s[:, None] * w), ""),
    "k_by_n": (lambda x, w, s, g, z, b: x @ (w.T.contiguous().to(x.dtype) * s) + b, "bias"),
    "tensor_scale_after": (lambda x, w, s, g, z, b: F.linear(x, w.to(x.dtype)) * s[0], ""),
    "tensor_scale_before": (lambda x, w, s, g, z, b: F.linear(x, w.to(x.dtype) * s[0]), ""),
    "number_scale": (lambda x, w, s, g, z, b: F.linear(x, (w.to(x.dtype) - 3) * 2**-9), "zeros"),
    "groups": (
        lambda x, w, s, g, z, b: F.linear(x, torch.mul(*grouped(w.to(x.dtype), g)).view(N, K), b),
        "bias",
    ),
    "repeated_groups": (
        lambda x, w, s, g, z, b: F.linear(x, w.to(x.dtype) * g.repeat_interleave(K // 2, dim=1)),
        "",
    ),
    "groups_with_zeros_and_offsets": (
        lambda x, w, s, g, z, b: F.linear(
            x,
            (torch.sub(*grouped(w.int(), z)).to(x.dtype) * g[..., None] + s[:, None, None]).view(
                N, K
            ),
        ),
        "zeros offsets",
    ),
    "k_by_n_groups": (
        lambda x, w, s, g, z, b: x @ (w.T.reshape(2, -1, N).to(x.dtype) * g.T[:, None]).view(K, N),
        "",
    ),
    "groups_shared_by_all_rows": (
        lambda x, w, s, g, z, b: F.linear(x, (w.view(N, 2, -1) * g[0, :, None]).view(N, K)),
        "",
    ),
}


def form_operands(dtype):
    codes, scales = int8_weight(N, K, dtype=dtype)
    zeros = torch.randint(-20, 20, (N, 2), dtype=torch.int8)
    return codes, scales, int8_weight(N, K, 2, dtype)[1], zeros, torch.randn(N).to(dtype)


def quick_on_the_diagonal(shapes):
    """Every type with every shape. The quick run has each type, and each shape, at least once."""
    return [
        pytest.param(dtype, shape, marks=() if i == j % len(FLOATS) else pytest.mark.slow)
        for i, dtype in enumerate(FLOATS)
        for j, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    quick_on_the_diagonal(["matrix", "batch", "sliced_batch", "vector"]),
    ids=str,
)
def test_hand_written_graphs_are_taken(dtype, shape):
    x = torch.randn(2, 7, K).to(dtype)
    x = {"matrix": x[0], "batch": x, "sliced_batch": x[:, 2:5], "vector": x[0, 0]}[shape]
    # `vector @ matrix` is no matmul by the time that Inductor sees it.
    forms = {name: form for name, form in FORMS.items() if shape != "vector" or "k_by" not in name}
    inputs = [
        (x.clone() if x.is_contiguous() else x.detach(), *form_operands(dtype)) for _ in forms
    ]

    def every_form(inputs):
        return [form(*operands) for (form, _), operands in zip(forms.values(), inputs, strict=True)]

    graph, results = rewritten(every_form, inputs)
    assert_no_weight_is_computed(graph)
    wanted = [{"codes", "scales", *extra.split()} for _, extra in forms.values()]
    assert sorted(map(sorted, operands_of(graph))) == sorted(map(sorted, wanted))
    expected = every_form([list(map(in_float64, operands)) for operands in inputs])
    for result, reference in zip(results, expected, strict=True):
        assert result.dtype is dtype
        assert_within_rounding(result, reference)


TORCHAO = {
    "row": (Int8WeightOnlyConfig(granularity=PerRow()), 0),
    "tensor": (Int8WeightOnlyConfig(granularity=PerTensor()), 0),
    "group": (Int8WeightOnlyConfig(granularity=PerGroup(32)), 32),
    "intx_row": (IntxWeightOnlyConfig(granularity=PerAxis(0)), 0),
    "intx4_group": (IntxWeightOnlyConfig(torch.int4, granularity=PerGroup(16)), 16),
    "intx_asymmetric": (
        IntxWeightOnlyConfig(granularity=PerGroup(32), mapping_type=MappingType.ASYMMETRIC),
        32,
    ),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("shape", "bias"), [((5, K), True), ((2, 5, K), False), ((2, 5, K), True)])
def test_torchao_graphs_are_taken(dtype, shape, bias):
    layers = nn.ModuleList(nn.Linear(K, N, bias=bias, dtype=dtype) for _ in TORCHAO)
    for layer, (config, _) in zip(layers, TORCHAO.values(), strict=True):
        quantize_(layer, config)
    xs = [torch.randn(shape).to(dtype) for _ in layers]

    graph, results = rewritten(lambda xs: [f(x) for f, x in zip(layers, xs, strict=True)], xs)
    assert_no_weight_is_computed(graph)
    assert [job.group_size for job in jobs_of(graph)] == [size for _, size in TORCHAO.values()]
    assert all(("bias" in operands) == bias for operands in operands_of(graph))
    for layer, x, result in zip(layers, xs, results, strict=True):
        weight = layer.weight
        rows = weight.scale.shape[0]
        codes = weight.qdata.double().view(rows, -1, weight.scale.shape[1], weight.block_size[1])
        if weight.zero_point is not None:
            codes = codes - weight.zero_point.double()[:, None, :, None]
        dense = (codes * weight.scale.double()[:, None, :, None]).view(N, K)
        assert_within_rounding(
            result, F.linear(x.double(), dense, layer.bias.double() if bias else None)
        )
        assert_within_rounding(result, layer(x).detach(), roundings=6)


def test_aten_operators_are_taken():
    x = torch.randn(5, K).bfloat16()
    codes, scales = int8_weight(N, K)
    values = torch.randint(16, (N, K), dtype=torch.int32)
    packed = aten._convert_weight_to_int4pack_for_cpu(values, 1)
    parameters = (torch.rand(2, N, 2) / 16).bfloat16()

    def both(x):
        int4 = aten._weight_int4pack_mm_for_cpu(x, packed, 32, parameters)
        return torch._weight_int8pack_mm(x, codes, scales), int4

    graph, (int8, int4) = rewritten(both, x)
    assert sorted(job.format for job in jobs_of(graph)) == ["int4", "int8"]
    assert_within_rounding(int8, x.double() @ codes.double().T * scales.double())
    scale, offset = parameters.double().transpose(0, 1).repeat_interleave(32, dim=1).unbind(-1)
    assert_within_rounding(int4, x.double() @ ((values - 8) * scale + offset).T)


def test_the_order_of_this_aten_is_known():
    assert aten_int4.order_here() is not None


def dequantized_in(dtype):
    return lambda x, w, s: F.linear(x, (w.to(dtype) * s.to(dtype)[:, None]).to(x.dtype))


def scaled_as(*shape):
    def form(x, w, s):
        scales = s.repeat(K)[: torch.Size(shape).numel()].view(shape)
        sizes = {(N, 8, 1): (N, 8, 8), (N, 1, 16): (N, 4, 16), (3, 1, 1): (3, 16, K)}[shape]
        return F.linear(x, (w.view(sizes) * scales).view(N, K))

    return form


DECLINED = {
    "not quantized": lambda x, w, s: F.linear(x, s.expand(K, N).T),
    "no multiple of 16": scaled_as(N, 8, 1),
    "not consecutive": scaled_as(N, 1, 16),
    "several output channels": scaled_as(3, 1, 1),
    "rounded to torch.bfloat16": dequantized_in(torch.bfloat16),
    "codes are torch.uint8": lambda x, w, s: F.linear(x, w.view(torch.uint8) * s[:, None]),
    "is not (codes - zeros)": lambda x, w, s: F.linear(x, (w * s[:, None]).relu()),
    "is not (codes - zeros) * scales": lambda x, w, s: F.linear(x, s[:, None] - w),
    "alpha": lambda x, w, s: torch.addmm(s, x, w.float().T, alpha=2),
    "x is torch.float64": lambda x, w, s: F.linear(x.double(), w.double()),
    "codes are broadcast": lambda x, w, s: F.linear(x, w[:1].float() * s[:, None]),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_we_cannot_do_is_declined_and_unchanged(reason):
    inputs = (torch.randn(5, K), *int8_weight(N, K, dtype=torch.float32))
    graph, result = rewritten(DECLINED[reason], *inputs)
    [entry] = woqgemm.report()
    assert entry.status == "declined"
    assert reason in entry.reason
    assert not jobs_of(graph)
    torch.testing.assert_close(result, DECLINED[reason](*inputs))


def test_what_follows_the_matmul_is_taken_in_only_where_that_is_the_same():
    codes, scales = int8_weight(N, K, dtype=torch.float32)

    def forms(xs, per_row, full, codes, scales):
        products = [F.linear(x, codes.to(x.dtype)) for x in xs[:5]]
        return (
            products[0] * per_row,  # M is N, so only its place says that it is no scale
            (products[1] + scales) * scales,
            products[2] * scales + products[2],
            products[3].view(N, 2, N // 2) * scales[: N // 2],
            torch.add(products[4], scales, alpha=500),
            torch.addmm(full, xs[5], (codes * scales[:, None]).T),
            F.linear(xs[6], (codes - codes[:, :1]) * scales[:, None]),  # it wraps, in int8
        )

    inputs = (torch.randn(N, 1), torch.randn(N, N), codes, scales)
    xs = [torch.randn(N, K) for _ in range(7)]
    graph, results = rewritten(forms, xs, *inputs)
    assert len(jobs_of(graph)) == 7
    expected = forms([x.double() for x in xs], *map(in_float64, inputs))
    for result, reference in zip(results, expected, strict=True):
        assert_within_rounding(result, reference)


def test_siblings_are_joined_unless_one_needs_the_other():
    first, second, third = (HandWritten(K, N) for _ in range(3))

    def model(x):
        a = first(x)
        needs_a = F.linear(x, third.codes.to(x.dtype) * third.scales[:, None], a[0, 0])
        return a, needs_a, second(x), second(x + 1)

    x = torch.randn(2, 3, K)
    graph, results = rewritten(model, x)
    assert sorted(len(job.layers) for job in jobs_of(graph)) == [1, 1, 2]
    for result, reference in zip(results, model(x.double()), strict=True):
        assert_within_rounding(result, reference)


def test_a_weight_with_symbolic_sizes_is_fixed_unless_it_is_marked_dynamic():
    form = FORMS["scale_after"][0]
    inputs = [torch.randn(5, K), *form_operands(torch.float32)]
    graph, result = rewritten(form, *inputs, dynamic=True)
    assert [(job.layers[0].n, job.k) for job in jobs_of(graph)] == [(N, K)]
    assert_within_rounding(result, form(*map(in_float64, inputs)))

    inputs = copy.deepcopy(inputs)
    torch._dynamo.mark_dynamic(inputs[1], 0)
    graph, _ = rewritten(form, *inputs, dynamic=True)
    assert [entry.reason for entry in woqgemm.report()] == ["N or K is dynamic"]


def test_attention_is_not_listed_as_a_linear():
    rewritten(lambda q, k: q @ k.mT, torch.randn(2, 3, 5, 8), torch.randn(2, 3, 5, 8))
    assert woqgemm.report() == ()
