"""The operators as torch sees them: autograd, autocast, tracing and export."""

import io

import pytest
import reference
import torch
from reference import FORMATS, assert_linear_close
from weights import KINDS, random_weight, replace

import woqgemm
from woqgemm import WoqLinear, ops, woq_linear
from woqgemm.core import gradients


def traced(function, **options):
    """Dynamo and AOTAutograd, without the time that a C++ compiler takes."""
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def test_opcheck():
    weight = random_weight("int4-act-order", 6, 64)
    plain, packed = weight._arguments(), weight.pack()._arguments()
    x, bias = torch.randn(2, 3, 64, requires_grad=True), torch.randn(6, requires_grad=True)
    grad = torch.randn(3, 6, requires_grad=True)
    mx = woqgemm.quantize(torch.randn(3, 64), "mxfp4")
    for op, arguments in [
        (ops.linear, (x, *plain[:5], bias, *plain[5:])),
        (ops.linear_packed, (x, packed[0], bias, *packed[1:], "exact", torch.bfloat16, True)),
        (ops.mxfp4_linear, (mx.codes, mx.scales, 64, *plain[:5], bias, *plain[5:])),
        (ops.mxfp4_linear_packed, (mx.codes, mx.scales, 64, packed[0], None, *packed[1:])),
        (ops.input_grad, (grad, *plain, torch.float32)),
        (ops.input_grad_packed, (grad, *packed, torch.float32)),
        (ops.dequantize, plain),
        (ops.dequantize_packed, (*packed, torch.tensor([[1, 5]]), torch.float16)),
        (ops.quantize, (torch.randn(4, 71), "int4", 32, False)),
        (ops.pack, plain),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", KINDS)
def test_the_traced_size_of_a_packed_weight_is_its_size(kind):
    arguments = random_weight(kind, 21, 150)._arguments()
    torch.library.opcheck(ops.pack, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("group_size", [0, 32])
def test_the_traced_shapes_of_quantize_are_its_shapes(format, group_size):
    arguments = (torch.randn(3, 71), format, group_size, not format.startswith("int"))
    torch.library.opcheck(ops.quantize, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("wrap", [lambda f: f, traced], ids=["eager", "traced"])
def test_gradients_reach_x_and_the_bias(format, wrap, prepare, monkeypatch):
    monkeypatch.setattr(gradients, "_SLAB_WEIGHTS", 4 * 48)  # three slabs, the last one short
    weight = random_weight(format, 10, 48)
    prepared, grad = prepare(weight), torch.randn(2, 3, 10)
    x, bias = torch.randn(2, 3, 48, requires_grad=True), torch.randn(10, requires_grad=True)
    wrap(lambda x, bias: woq_linear(x, prepared, bias))(x, bias).backward(grad)
    torch.testing.assert_close(x.grad, (grad.double() @ reference.dequantize(weight)).float())
    torch.testing.assert_close(bias.grad, grad.sum((0, 1)))


def test_the_bias_alone_may_need_a_gradient(prepare):
    bias = torch.zeros(10, dtype=torch.float16, requires_grad=True)
    x = torch.randn(48, dtype=torch.bfloat16)
    woq_linear(x, prepare(random_weight("int8", 10, 48)), bias).sum().backward()
    assert torch.equal(bias.grad, torch.ones_like(bias))


def test_second_derivatives(prepare):
    weight, x = random_weight("nf4", 10, 48), torch.randn(48, requires_grad=True)
    (first,) = torch.autograd.grad(
        woq_linear(x, prepare(weight)).square().sum(), x, create_graph=True
    )
    (second,) = torch.autograd.grad(first.sum(), x)
    w = reference.dequantize(weight)
    torch.testing.assert_close(second, (2 * w.T @ w).sum(0).float())


def test_the_weight_is_frozen():
    weight = random_weight("int8", 10, 48)
    weight = replace(weight, scales=weight.scales.requires_grad_())
    x = torch.randn(48, requires_grad=True)
    woq_linear(x, weight).sum().backward()
    assert x.grad is not None
    assert weight.scales.grad is None


@pytest.mark.parametrize("wrap", [lambda f: f, traced], ids=["eager", "traced"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_autocast_casts_x_and_not_the_scales(wrap, requires_grad, prepare):
    weight = prepare(random_weight("int8", 10, 48))
    x = torch.randn(3, 48, requires_grad=requires_grad)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = wrap(lambda x: woq_linear(x, weight))(x)
    assert torch.equal(y, woq_linear(x.bfloat16(), weight))
    assert y.dtype == torch.bfloat16
    if requires_grad:
        y.sum().backward()
        torch.testing.assert_close(x.grad[0], weight.dequantize().sum(0), rtol=2**-8, atol=1e-6)


def test_inference_mode():
    with torch.inference_mode():
        weight, x = woqgemm.quantize(torch.randn(10, 48), "int4"), torch.randn(3, 48)
        layer = WoqLinear(weight, torch.randn(10))
        assert_linear_close(layer(x), x, weight, layer.bias)
    assert_linear_close(layer(x), x, weight, layer.bias)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_whole_api_traces(dynamic):
    def everything(x, floats):
        weight = woqgemm.quantize(floats, "int4", group_size=32, symmetric=False)
        packed = weight.pack()
        view = woqgemm.QuantizedWeight(weight.codes, weight.scales, "nf4", group_size=32)
        y = woqgemm.woq_linear(x, packed) + woq_linear(woqgemm.quantize(x, "mxfp4"), view)
        return y + x @ (packed.dequantize() + view.dequantize()).T

    x, floats = torch.randn(3, 64), torch.randn(10, 64)
    assert torch.equal(traced(everything, dynamic=dynamic)(x, floats), everything(x, floats))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_survives_saving(strict):
    model = torch.nn.Sequential(torch.nn.Embedding(20, 32), torch.nn.Linear(32, 20))
    model[1].weight = model[0].weight
    woqgemm.quantize_model(model, "int4")
    shapes = ({0: torch.export.Dim("m")},)
    program = torch.export.export(model, (torch.arange(3),), dynamic_shapes=shapes, strict=strict)
    assert len(program.constants) == 1
    file = io.BytesIO()
    torch.export.save(program, file)
    ids = torch.arange(7)
    assert torch.equal(torch.export.load(file).module()(ids), model(ids))


def test_meta_tensors_give_shapes():
    layer = WoqLinear(woqgemm.quantize(torch.empty(10, 48, device="meta"), "int4"))
    assert layer(torch.empty(2, 3, 48, device="meta")).shape == (2, 3, 10)
