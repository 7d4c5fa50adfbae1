"""`WoqLinear.weight`: a tensor that reads as the layer's values, and holds none."""

import copy
import pickle
import weakref

import pytest
import reference
import torch
import torch.nn.functional as F
from torch import nn
from weights import KINDS, random_weight

import woqgemm
from woqgemm import PackedWeight, WoqLinear
from woqgemm.codegen import FORMATS

IDS = torch.tensor([[3, 0], [8, 3]])
READS = {
    "clone": lambda w: w.clone(),
    "cast": lambda w: w.double(),
    "arithmetic": lambda w: 2 * w.data + w.detach(),
    "slice": lambda w: w[2:5, 1::3].sum(0),
    "transpose": lambda w: w.T.reshape(3, -1),
    "chunks": lambda w: torch.cat(w.chunk(2, dim=1)[::-1], dim=1),
    "rows": lambda w: w[IDS - 4],
    "embedding": lambda w: F.embedding(IDS, w),
    "left_product": lambda w: w @ torch.ones(64, 2),
    "part_product": lambda w: F.linear(torch.ones(2, 64), w[:4]),
    "scaled_product": lambda w: torch.addmm(torch.ones(9), torch.ones(2, 64), w.T, alpha=2),
    "numpy": lambda w: torch.from_numpy(w.numpy()),
    "list": lambda w: torch.tensor(w[1].tolist()),
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "deepcopy": copy.deepcopy,
}


@pytest.fixture
def layer():
    return WoqLinear(random_weight("int4", 9, 64), torch.randn(9))


def values_of(layer):
    return reference.dequantize(layer.packed_weight.unpack()).float()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS)
def test_it_reads_as_the_layers_values(layer, read, mode):
    weight = layer.weight
    with mode():
        torch.testing.assert_close(READS[read](weight) + 0, READS[read](values_of(layer)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_product_with_it_runs_the_kernels(layer, monkeypatch, mode):
    x = torch.randn(2, 3, 64)
    monkeypatch.delattr(PackedWeight, "dequantize")
    with mode():
        assert torch.equal(F.linear(x, layer.weight, layer.bias), layer(x))
        torch.testing.assert_close(x @ layer.weight.T + layer.bias, layer(x))
        torch.testing.assert_close((layer.weight @ x.mT).mT + layer.bias, layer(x))


def test_a_gradient_passes_through_it(layer):
    x = torch.randn(2, 64, requires_grad=True)
    F.linear(x, layer.weight).sum().backward()
    torch.testing.assert_close(x.grad, values_of(layer).sum(0).expand(2, 64))


def write_by_data(layer, change):
    layer.weight.data += change


def write_to_rows(layer, change):
    layer.weight[:4] = layer.weight[:4] + change[:4]
    layer.weight.T[:, 4:].add_(change[4:].T)


def write_by_state(layer, change):
    layer.load_state_dict({"weight": layer.weight + change, "bias": layer.bias})


@pytest.mark.parametrize("write", [write_by_data, write_to_rows, write_by_state])
def test_a_change_smaller_than_a_4_bit_step_is_kept(write):
    layer = WoqLinear(woqgemm.quantize(torch.randn(9, 64), "int4"), torch.randn(9))
    change = torch.rand(9, 64) / 10
    expected = values_of(layer) + change
    with pytest.warns(UserWarning, match="becomes int8"):
        write(layer, change)
    assert (values_of(layer) - expected).norm() < change.norm() / 5


@pytest.mark.parametrize("group_size", [None, 32])
def test_a_change_smaller_than_an_int8_step_is_kept_on_average(group_size):
    floats = torch.randn(64, 500) * (torch.arange(64) > 0)[:, None]
    layer = WoqLinear(woqgemm.quantize(floats, group_size=group_size))
    before, change = values_of(layer), torch.randn(64, 500) * floats.any(1, True) / 500
    layer.weight.data += change
    kept = values_of(layer) - before
    assert (kept * change).sum() / change.square().sum() == pytest.approx(1, abs=0.1)
    assert kept.norm() < 0.015 * before.norm() and not kept[0].any()


WIDENING = pytest.mark.filterwarnings("ignore:.*becomes int8")


def any_weight(kind, n, k):
    if kind in FORMATS:
        return woqgemm.quantize(torch.randn(n, k), kind)
    return random_weight(kind, n, k)


@WIDENING
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", list(dict.fromkeys([*FORMATS, *KINDS])))
def test_writing_a_row_leaves_the_bits_of_the_others(kind, dtype):
    layer = WoqLinear(any_weight(kind, 5, 301), dtype=dtype)
    before = layer.packed_weight.dequantize()
    for _ in range(100 if kind == "int8" else 3):
        layer.weight[0] = row = (torch.randn(301) * 3).to(dtype)
    assert torch.equal(layer.packed_weight.dequantize()[1:], before[1:])
    error = {"nf4": 0.15, "fp8": 0.05}.get(layer.format, 0.015)
    assert reference.relative_error(values_of(layer)[0], row.double()) < error
    layer.weight.data[2] = 0
    assert not values_of(layer)[2].any()


@pytest.mark.parametrize("group_size", [None, 32])
def test_writing_a_column_leaves_the_bits_of_the_others(group_size):
    floats = torch.randn(9, 64).index_fill(1, torch.tensor([5]), 0)
    layer = WoqLinear(woqgemm.quantize(floats, group_size=group_size), dtype=torch.bfloat16)
    before = values_of(layer)
    for _ in range(20):
        layer.weight[:, 5] = column = torch.rand(9).bfloat16()
    after = values_of(layer)
    assert (after[:, 5] - column).abs().max() < floats.abs().max() / 127
    after[:, 5] = 0
    assert torch.equal(after, before)


@pytest.mark.parametrize("format", ["nf4", "fp8"])
def test_a_small_change_to_a_row_of_a_table_is_kept_on_average(format):
    layer = WoqLinear(woqgemm.quantize(torch.randn(3, 20_000), format))
    before, change = values_of(layer), torch.randn(20_000) / 50
    layer.weight[1].data += change
    kept = (values_of(layer) - before)[1]
    assert layer.format == format
    assert kept @ change / change.square().sum() == pytest.approx(1, abs=0.15)


def test_writing_what_it_holds_changes_nothing(layer):
    packed = layer.bfloat16().packed
    layer.weight = layer.weight.clone()
    layer.weight.data *= 1
    assert layer.packed is packed


def test_a_write_that_is_not_finite_is_refused(layer):
    packed = layer.packed
    with pytest.raises(ValueError, match=r"weight\[3, 7\] is nan"):
        layer.weight[3, 7] = torch.nan
    assert layer.packed is packed


@WIDENING
@pytest.mark.parametrize("size", [1e-3, 1e-2, 1])
@pytest.mark.parametrize("dtype", reference.FLOATS)
@pytest.mark.parametrize("format", ["int8", "int4", "nf4", "q4_k"])
def test_changes_that_are_taken_back_leave_the_same_bytes(format, dtype, size):
    layer = WoqLinear(any_weight(format, 24, 256), dtype=dtype)
    changes = (torch.randn(3, 24, 256) * size).to(dtype)
    for counts in ((1, 3, 1), (1, 1)):  # the second time, on top of a change that stays
        before = layer.packed.clone()
        for count in counts:
            for change in changes[:count]:
                layer.weight.data += change
            assert not layer.packed.equal(before)
            for change in changes[:count].flip(0):
                layer.weight.data -= change
            assert layer.packed.equal(before)
        layer.weight.data += torch.randn(24, 256).to(dtype) / 10


@pytest.mark.parametrize("factor", [1, -0.5, -2])
def test_a_small_change_that_is_not_taken_back_is_kept(factor):
    layer = WoqLinear(woqgemm.quantize(torch.randn(64, 500)))
    before, change = values_of(layer), torch.randn(64, 500) / 500
    layer.weight.data += change
    layer.weight.data += factor * change
    kept = values_of(layer) - before
    assert (kept * change).sum() / change.square().sum() == pytest.approx(1 + factor, abs=0.15)


def test_a_layer_is_an_nn_linear_that_is_freed_at_once():
    layer = WoqLinear(random_weight("int4", 9, 64))
    assert isinstance(layer, nn.Linear) and layer.weight is layer.weight
    gone = weakref.ref(layer)
    del layer
    assert gone() is None


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_transformer_encoder_runs_its_quantized_layers(mode, monkeypatch):
    block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = nn.TransformerEncoder(block, 1).eval(), torch.randn(2, 5, 32)
    padding = torch.zeros(2, 5, dtype=torch.bool)
    expected = model(x, src_key_padding_mask=padding).detach()
    woqgemm.quantize_model(model)
    assert not any(type(module) is nn.Linear for module in model.modules())
    monkeypatch.delattr(PackedWeight, "dequantize")
    with mode():
        assert reference.relative_error(model(x, src_key_padding_mask=padding), expected) < 0.02


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.to(self.layer.weight.dtype)) + x @ self.layer.weight.T


def test_code_that_reads_it_compiles_and_exports(layer):
    model, x = Reader(layer), torch.randn(2, 64)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), model(x))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
