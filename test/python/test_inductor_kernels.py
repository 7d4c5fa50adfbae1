"""Generated kernels against float64. A compilation takes seconds, so each graph has many cases."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiling import (
    GatedMlp,
    HandWritten,
    assert_within_rounding,
    compiled,
    in_float64,
    int8_weight,
    start_afresh,
    statuses,
)
from reference import FLOATS, assert_linear_close, dequantize, random_fields
from torch import nn
from torch._inductor.utils import run_and_get_code

import woqgemm
from woqgemm import QuantizedWeight, WoqLinear, ops, woq_linear
from woqgemm.core import aten_int4
from woqgemm.inductor import source
from woqgemm.tuning import native
from woqgemm.tuning.problem import Problem

aten = torch.ops.aten
K = 64


@pytest.fixture(autouse=True)
def _fresh():
    start_afresh()
    with torch.no_grad():
        yield


def float64_copy(model):
    return copy.deepcopy(model).double()


class Stack(nn.ModuleList):
    def forward(self, x):
        states = [x]
        for block in self:
            states.append(block(states[-1]))
        return states

    def check(self, states):
        for block, x, y in zip(self, states, states[1:], strict=False):
            assert_within_rounding(y, float64_copy(block)(x.double()), roundings=4)


def test_one_kernel_serves_every_m_and_every_layer_of_a_shape():
    model = Stack(GatedMlp() for _ in range(3))
    run = compiled(model, dynamic=True)
    x = torch.randn(300, K).bfloat16()
    _, [code] = run_and_get_code(run, x[:2].clone())
    assert code.count("runtime.run(") == 2  # gate with up, and down
    for m in (2, 3, 7, 17, 64, 300):
        with torch.compiler.set_stance("fail_on_recompile"):
            model.check(run(x[:m].clone()))

    report = woqgemm.report()
    assert [entry.name for entry in report] == [
        f"{i}.{n}" for i in "012" for n in ("gate", "up", "down")
    ]
    assert {(entry.status, entry.rows) for entry in report} == {("fused", "dynamic")}
    assert report[0].reason == "read in place; shares x with up; store does silu, mul"
    assert report[2].reason == "read in place; store does bias, add"
    assert len(str(report).splitlines()) == 4

    def kernels(text):
        return {part.partition("''')")[0] for part in text.split("r'''")[1:]}

    states, [decode] = run_and_get_code(run, x[:1].clone())
    assert kernels(decode) == kernels(code)
    model.check(states)


def test_a_weight_that_is_read_in_place_is_never_stale():
    model, x = GatedMlp(), torch.randn(5, K).bfloat16()
    run = compiled(model)
    before = run(x)
    model.down.codes.data.neg_()  # which leaves the tensor's version as it was
    model.up.scales = model.up.scales * 2
    assert not torch.equal(run(x), before)
    assert_within_rounding(run(x), float64_copy(model)(x.double()), roundings=4)


def test_load_state_dict_reaches_a_compiled_layer():
    codes = torch.randint(-60, 60, (48, K), dtype=torch.int8)
    layer = WoqLinear(QuantizedWeight(codes, torch.ones(48), "int8"))
    run, x = compiled(layer), torch.randn(5, K).bfloat16()
    before = run(x)
    layer.load_state_dict({**layer.state_dict(), "codes": codes * 2})
    assert torch.equal(run(x), before * 2)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int4", "mxfp4", "nf4"])
def test_load_state_dict_reaches_a_compiled_four_bit_layer(format):
    old, new = (QuantizedWeight(**random_fields(format, 48, K)) for _ in range(2))
    layer = WoqLinear(old)
    run, x = compiled(layer), torch.randn(5, K).bfloat16()
    assert_linear_close(run(x), x, old)
    layer.load_state_dict(WoqLinear(new).state_dict())
    assert_linear_close(run(x), x, new)


def _store_twice(y, r, i):
    return y, y.tanh()


def _overwrite_part(y, r, i):
    y = y.clone()
    y[..., 3:9] = 0
    return y


EPILOGUES = {
    "gelu": lambda y, r, i: F.gelu(y) + r,
    "row_and_column": lambda y, r, i: y * r[0, 0] + r[..., :1] * r[:, :1],
    "transposed_operand": lambda y, r, i: y + r.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "transposed_result": lambda y, r, i: y.transpose(0, 2).sigmoid(),
    "heads": lambda y, r, i: y.unflatten(-1, (3, 7)) * r[0, :, None, :7],
    "across_rows": lambda y, r, i: y.reshape(-1, 9) * r[0, 0, :9],
    "gather": lambda y, r, i: y + r[0, 0][i],
    "comparison": lambda y, r, i: torch.where(y > 1e4, r, y).double(),
    "other_user": _store_twice,
    "masked": _overwrite_part,
    "halves": lambda y, r, i: y[..., :10] * y[..., 10:20].sigmoid(),
    "reduction": lambda y, r, i: (y + r).softmax(-1),
    "repeated": lambda y, r, i: y.exp()[..., None] * r[0, 0, :2],
}


@pytest.mark.parametrize(
    ("dtype", "dynamic"),
    [
        (torch.bfloat16, False),
        pytest.param(torch.float32, True, marks=pytest.mark.slow),
        pytest.param(torch.float16, False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_epilogues(dtype, dynamic):
    layers = nn.ModuleDict({name: HandWritten(K, 21, bias=True) for name in EPILOGUES})

    def model(layers, xs, r, i):
        return [
            f(layers[name](x), r, i) for (name, f), x in zip(EPILOGUES.items(), xs, strict=True)
        ]

    xs = [torch.randn(6, 5, K).to(dtype) for _ in EPILOGUES]
    r, i = torch.randn(6, 5, 21).to(dtype), torch.randint(21, (21,))
    run = compiled(model, dynamic=dynamic)
    results = torch.utils._pytree.tree_leaves(run(layers, xs, r, i))
    expected = model(float64_copy(layers), [x.double() for x in xs], r.double(), i)
    for result, reference in zip(results, torch.utils._pytree.tree_leaves(expected), strict=True):
        assert_within_rounding(result, reference, dtype, roundings=6)
    fused = {name.rpartition(".")[2] for name, status in statuses().items() if status == "fused"}
    assert fused >= {"gelu", "row_and_column", "heads", "gather", "other_user", "reduction"}

    with pytest.raises(RuntimeError, match="index out of bounds"):  # raised on a runtime's thread
        run(layers, xs, r, i + 21)


def test_a_residual_goes_into_the_store_although_a_norm_reads_it():
    first, second = HandWritten(K, K), HandWritten(K, K)

    def model(first, second, x):
        x = x + first(x)
        return F.rms_norm(x + second(F.rms_norm(x, [K], eps=1e-5)), [K], eps=1e-5)

    x = torch.randn(1, 3, K).bfloat16()
    expected = model(float64_copy(first), float64_copy(second), x.double())
    assert_within_rounding(compiled(model)(first, second, x), expected, roundings=4)
    assert [entry.reason for entry in woqgemm.report()] == ["read in place; store does add"] * 2


def test_siblings_of_any_shapes():
    shapes = {"q": 48, "k": 16, "v": 16, "wide": 33, "a": 20, "b": 20, "c": 20}
    layers = nn.ModuleDict({name: HandWritten(K, n, bias=n > 16) for name, n in shapes.items()})

    def model(f, x, z):
        k, v = f.k(x), f.v(x)
        return f.q(x).relu(), k, k * v, f.wide(x), f.a(z) * f.b(z) + f.c(z)

    x, z = torch.randn(2, 2, 19, K).bfloat16()
    results = compiled(model)(layers, x, z)
    expected = model(float64_copy(layers), x.double(), z.double())
    for result, reference in zip(results, expected, strict=True):
        assert result.is_contiguous()
        assert_within_rounding(result, reference, roundings=6)
    assert list(statuses().values()) == ["fused"] * 7


@pytest.mark.parametrize(
    "dtype", [FLOATS[0], *(pytest.param(d, marks=pytest.mark.slow) for d in FLOATS[1:])], ids=str
)
def test_every_format_gives_the_bits_of_the_eager_operator(dtype):
    fields = [
        random_fields("int8", 19, 100),
        random_fields("int4", 19, 100, group_size=32, zeros="int"),
        random_fields("mxfp4", 19, 100),
        random_fields("nf4", 19, 100, group_size=64),
    ]
    plain = [QuantizedWeight(**f) for f in fields]
    weights = [plain[0], plain[1], plain[2].pack(), plain[3].pack()]
    bias = torch.randn(19)

    def model(x):
        return [woq_linear(x, weight, bias) for weight in weights]

    run = compiled(model, dynamic=True)
    for m in (2, 40):
        x = torch.randn(m, 100).to(dtype)
        x[1, 7] = 3000  # fails the 16-bit guard
        for y, eager, weight in zip(run(x), model(x), plain, strict=True):
            assert torch.equal(y, eager)
            assert_linear_close(y, x, weight, bias)
    assert all(entry.engines for entry in woqgemm.report())


@pytest.mark.slow
def test_rows_whose_number_depends_on_data():
    model, x = GatedMlp(), torch.randn(9, K).bfloat16()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = compiled(lambda x, chosen: model(x[chosen]))
        for count in (4, 1, 0):
            y = run(x, torch.arange(9) < count)
            assert_within_rounding(y, float64_copy(model)(x[:count].double()), roundings=4)
    assert [entry.rows for entry in woqgemm.report()] == ["dynamic"] * 3


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_a_kernel_follows_set_num_threads():
    script = """
import torch, compiling
layer = compiling.compiled(compiling.HandWritten(1024, 1024))
for threads in (2, 1):
    torch.set_num_threads(threads)
    layer(torch.randn(64, 1024).bfloat16())
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parent,
        env=os.environ | {"WOQGEMM_VERBOSE": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert re.findall(r"woqgemm: .*threads=(\d+)", done.stderr) == ["2", "1"]


def test_operands_may_have_any_strides():
    codes, scales = int8_weight(42, K + 1, dtype=torch.float32)
    h = torch.randn(3, 7, K + 1).bfloat16()

    def model(h, codes, scales):
        def linear(x, w):
            return F.linear(x, w.to(x.dtype)) * scales[1::2].to(x.dtype)

        return (
            linear(h[:, -1, 1:], codes[::2, 1:]),
            linear(h[:, 2:5, :K], codes[21:, :K]),
            linear(h[0, :1, :K].expand(4, K), codes.view(K + 1, 42)[1:, :21].T),
        )

    inputs = (h, codes, scales.bfloat16())
    expected = model(*map(in_float64, inputs))
    for result, reference in zip(compiled(model)(*inputs), expected, strict=True):
        assert_within_rounding(result, reference)
    assert list(statuses().values()) == ["taken"] * 3


def test_a_pair_whose_packed_weights_cannot_share_x():
    fields = [random_fields("int4", 40, K, group_size=32, zeros="int", g_idx=True) for _ in "gu"]
    weights = [QuantizedWeight(**f) for f in fields]
    gate, up = map(WoqLinear, weights)
    x = torch.randn(9, K).bfloat16()
    y = compiled(lambda x: F.silu(gate(x)) * up(x))(x)
    g, u = (x.double() @ dequantize(weight).T for weight in weights)
    assert_within_rounding(y, F.silu(g) * u)


def aten_int4_case(n, k=128):
    values = torch.randint(16, (n, k), dtype=torch.int32)
    parameters = (torch.rand(k // 32, n, 2) / 16).bfloat16()
    scale, offset = parameters.double().transpose(0, 1).repeat_interleave(32, dim=1).unbind(-1)
    return values, parameters, (values - 8) * scale + offset


def test_aten_int4_is_read_in_place():
    values, parameters, dense = aten_int4_case(80)
    packed = aten._convert_weight_to_int4pack_for_cpu(values, 1)
    x = torch.randn(5, 128).bfloat16()
    y = compiled(lambda x: aten._weight_int4pack_mm_for_cpu(x, packed, 32, parameters))(x)
    assert_within_rounding(y, x.double() @ dense.T)
    assert [(entry.status, entry.reason) for entry in woqgemm.report()] == [
        ("taken", "read in place")
    ]


@pytest.mark.parametrize(
    ("order", "width", "halves"), [(1, 32, False), (2, 32, True), (3, 64, True)]
)
@pytest.mark.parametrize("n", [16, 64, 112])
def test_the_runtime_reads_aten_int4_as_any_isa_packs_it(order, width, halves, n):
    k = 1312  # two segments, each of several chunks
    values, parameters, dense = aten_int4_case(n, k)
    blocks = []
    for block in values.split(width):
        low, high = block.chunk(2) if halves and len(block) == width else (block[::2], block[1::2])
        blocks.append((low + 16 * high).T.flatten())
    packed = torch.cat(blocks).to(torch.uint8).view(n, k // 2)
    assert torch.equal(aten_int4.to_codes(packed, order), values[:, ::2] + 16 * values[:, 1::2])

    scales, offsets = parameters.transpose(0, 1).unbind(-1)
    problem = Problem("int4", 32, 3, n, k, "fp32", offsets=True, storage="rows", aten_order=order)
    x = torch.randn(3, k)
    for plan in native.candidates(problem)["plans"]:
        y = torch.full((3, n), torch.nan)
        native.run(problem, plan, [packed, scales, offsets], x, y)
        assert_within_rounding(y, x.double() @ dense.T)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("q2_k", {}),
        ("nvfp4", {}),  # which no CPU streams
        pytest.param("int8", {"group_size": 16, "symmetric": False}, marks=pytest.mark.slow),
        pytest.param("q4_1", {}, marks=pytest.mark.slow),
    ],
)
def test_the_micro_kernels_that_are_reported_are_the_ones_that_run(monkeypatch, format, options):
    """A table whose few-row kernel adds its product twice doubles the results."""
    render = source.render_micro_kernels

    def doubling(spec, namespace="layer"):
        true = f"{namespace}_true"
        twice = f"[](const auto& p) {{ {true}::kStages.fused(p); {true}::kStages.fused(p); }}"
        table = f"[] {{ auto table = {true}::kStages; table.fused = {twice}; return table; }}()"
        return f"{render(spec, true)}namespace {namespace} {{ const auto kStages = {table}; }}\n"

    monkeypatch.setattr(source, "render_micro_kernels", doubling)
    monkeypatch.setattr(source, "stage_name", source.stage_name.__wrapped__)
    monkeypatch.setattr(source, "render_stages", source.render_stages.__wrapped__)
    weight = woqgemm.quantize(torch.randn(21, 256), format, **options)
    x = torch.randn(1, 256).bfloat16()
    y = compiled(WoqLinear(weight), options={"fx_graph_cache": False})(x)
    [entry] = woqgemm.report()
    own = "micro-kernels of its own" in entry.reason
    streams = "streaming" in woqgemm.explain(weight.pack())
    assert own == (weight.group_size == 16 and not streams)
    assert_within_rounding(y, (1 + own) * x.double() @ dequantize(weight).T)


def test_the_runtime_s_errors_are_exceptions():
    def packed(n):
        return QuantizedWeight(*int8_weight(n, K), "int8").pack().data

    run = compiled(lambda x, w: ops.linear_packed(x, w, None, "int8", 0, K, 48))
    x = torch.randn(5, K).bfloat16()
    assert run(x, packed(48)).shape == (5, 48)
    with pytest.raises(RuntimeError, match="int8 with N=47 and K=64.*compiled for int8 with N=48"):
        run(x, packed(47))  # which has as many bytes
    with pytest.raises(RuntimeError, match="packed"):
        run(x, torch.zeros_like(packed(48)))
