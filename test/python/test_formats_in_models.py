"""The later formats in modules, experts, graphs and exported programs."""

import io

import pytest
import reference
import torch
from compiling import compiled, start_afresh, statuses
from test_experts import assert_close, random_call, random_experts
from test_formats import MULTIPLIED
from torch import nn
from weights import random_weight

import woqgemm
from woqgemm import QuantizedWeight, WoqLinear, woq_linear


class Siblings(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.layers = nn.ModuleList(WoqLinear(weight) for weight in weights)

    def forward(self, x, rows):
        return [layer(x) for layer in self.layers], [
            layer.packed_weight.dequantize(rows=rows) for layer in self.layers
        ]


def assert_siblings_are_right(run, weights, m):
    x, rows = torch.randn(m, weights[0].in_features).bfloat16(), torch.tensor([19, 2])
    with torch.no_grad():
        products, looked_up = run(x, rows)
    for y, values, weight in zip(products, looked_up, weights, strict=True):
        reference.assert_linear_close(y, x, weight)
        torch.testing.assert_close(values, reference.dequantize(weight)[rows].float())


@pytest.mark.parametrize("format", MULTIPLIED)
def test_a_state_dict_carries_the_weight(format):
    weight, x = random_weight(format, 20, 300), torch.randn(2, 300)
    file = io.BytesIO()
    torch.save(WoqLinear(weight).state_dict(), file)
    layer = WoqLinear(random_weight(format, 20, 300))
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    reference.assert_linear_close(layer(x), x, weight)


@pytest.mark.parametrize("format", MULTIPLIED)
def test_a_tied_embedding_reads_the_heads_weight(format):
    model = nn.ModuleDict({"rows": nn.Embedding(20, 300), "head": nn.Linear(300, 20, bias=False)})
    model.head.weight = model.rows.weight
    woqgemm.quantize_model(model, format)
    assert model.head.format == format
    expected = reference.dequantize(model.head.packed_weight.unpack())[[19, 0]]
    torch.testing.assert_close(model.rows(torch.tensor([19, 0])), expected.float())


@pytest.mark.parametrize("format", MULTIPLIED)
def test_gradients_reach_x(format, prepare):
    weight, x = random_weight(format, 20, 300), torch.randn(2, 300, requires_grad=True)
    grad = torch.randn(2, 20)
    woq_linear(x, prepare(weight)).backward(grad)
    expected = grad.double() @ reference.dequantize(weight)
    torch.testing.assert_close(x.grad.double(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("formats", [*zip(MULTIPLIED), MULTIPLIED[::3]], ids="+".join)
def test_experts(formats):
    experts, expected = random_experts(formats)
    for tokens in (1, 30):
        call = random_call(tokens)
        assert_close(experts(*call), expected(*call))


def test_an_exported_program_holds_every_format():
    weights = [random_weight(format, 20, 300) for format in MULTIPLIED]
    inputs = torch.randn(3, 300).bfloat16(), torch.tensor([0, 1])
    file = io.BytesIO()
    torch.export.save(torch.export.export(Siblings(weights), inputs), file)
    assert_siblings_are_right(torch.export.load(io.BytesIO(file.getvalue())).module(), weights, 3)


def test_a_weight_can_be_made_while_tracing():
    blocks = random_weight("q4_k", 20, 512)
    codes, tiles = torch.randn(200, 512).to(torch.float8_e4m3fn), torch.rand(2, 4)

    def function(x, blocks, codes, tiles):
        y = woq_linear(x, QuantizedWeight(blocks, None, "q4_k"))
        return y, QuantizedWeight(codes, tiles, "fp8").dequantize()

    x = torch.randn(3, 512)
    traced = torch.compile(function, backend="aot_eager", fullgraph=True)
    y, values = traced(x, blocks.codes, codes, tiles)
    reference.assert_linear_close(y, x, blocks)
    assert torch.equal(values, QuantizedWeight(codes, tiles, "fp8").dequantize())


@pytest.mark.slow
@pytest.mark.parametrize("freezing", [False, True])
def test_compiled_blocks_are_read_in_place_or_packed_by_freezing(freezing):
    class Plain(nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.register_buffer("blocks", weight.codes)

        def forward(self, x):
            return woq_linear(x, QuantizedWeight(self.blocks, None, "q4_k"))

    start_afresh()
    weight, x = random_weight("q4_k", 20, 512), torch.randn(3, 512).bfloat16()
    with torch.no_grad(), torch._inductor.config.patch(freezing=freezing):
        reference.assert_linear_close(compiled(Plain(weight).eval())(x), x, weight)
    assert set(statuses().values()) == {"taken"}


@pytest.mark.parametrize(
    "formats", [["q4_k"], pytest.param(MULTIPLIED, marks=pytest.mark.slow)], ids=["q4_k", "all"]
)
def test_compiled_layers(formats):
    start_afresh()
    weights = [random_weight(format, 20, 300) for format in formats]
    assert_siblings_are_right(compiled(Siblings(weights)), weights, 19)
    assert set(statuses().values()) == {"taken"}
