"""Decoding, packing and unpacking, against float64 and against other people's code."""

import copy
import pickle

import pytest
import reference
import torch
from weights import KINDS, from_codes, random_weight

import woqgemm
from woqgemm import PackedWeight, QuantizedWeight, woq_linear


def assert_decodes(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_follows_the_formula(kind, prepare):
    weight = random_weight(kind, 37, 171)
    values = prepare(weight).dequantize()
    assert values.dtype == torch.float32
    assert_decodes(values, reference.dequantize(weight))


@pytest.mark.parametrize("kind", KINDS)
def test_rows_of_any_shape_can_be_looked_up(kind, prepare):
    weight = prepare(random_weight(kind, 37, 71))
    whole = weight.dequantize().bfloat16()
    for rows in [torch.tensor(36), torch.randint(37, (3, 5)).T.int(), torch.zeros(2, 0).long()]:
        assert torch.equal(weight.dequantize(rows=rows, dtype=torch.bfloat16), whole[rows.long()])


@pytest.mark.parametrize("kind", KINDS)
def test_unpack_gives_the_values_back(kind):
    weight = random_weight(kind, 37, 171)
    packed = PackedWeight(weight.pack().data)
    assert (packed.format, packed.group_size) == (weight.format, weight.group_size)
    assert packed.shape == weight.shape == (37, 171)
    assert torch.equal(reference.dequantize(packed.unpack()), reference.dequantize(weight))


def test_weights_can_be_copied_and_pickled(prepare):
    weight = prepare(random_weight("int4-act-order", 5, 70))
    for twin in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert torch.equal(twin.dequantize(), weight.dequantize())


def test_every_e8m0_code(prepare):
    scales = torch.arange(256, dtype=torch.uint8)[:, None]
    weight = from_codes("mxfp4", (torch.arange(32) % 16).expand(256, 32), scales)
    expected = reference.dequantize(weight).float()
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(prepare(weight).dequantize(), expected, **exactly)
    y = woq_linear(torch.eye(32)[2], prepare(weight))  # code 2 is 1.0
    torch.testing.assert_close(y, expected[:, 2], **exactly)


def test_e8m0_scales_may_have_torchs_dtype():
    weight = random_weight("mxfp4", 4, 64)
    typed = QuantizedWeight(weight.codes, weight.scales.view(torch.float8_e8m0fnu), "mxfp4")
    assert torch.equal(typed.dequantize(), weight.dequantize())


def test_mxfp4_agrees_with_gguf(prepare):
    gguf = pytest.importorskip("gguf")
    floats = torch.randn(9, 96) * torch.logspace(-20, 20, 9)[:, None]
    kind = gguf.GGMLQuantizationType.MXFP4
    data = gguf.quants.quantize(floats.numpy(), kind)
    expected = torch.from_numpy(gguf.quants.dequantize(data, kind))
    # A block is its scale and 16 bytes, which hold weights j and j + 16.
    blocks = torch.from_numpy(data).view(9, 3, 17)
    codes = torch.cat((blocks[..., 1:] & 15, blocks[..., 1:] >> 4), dim=-1).view(9, 96)
    assert torch.equal(prepare(from_codes("mxfp4", codes, blocks[..., 0])).dequantize(), expected)
    assert torch.equal(woqgemm.quantize(floats, "mxfp4").dequantize(), expected)


def test_nf4_agrees_with_torchao(prepare):
    nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
    theirs = nf4.to_nf4(torch.randn(16, 256), block_size=64, scaler_block_size=16)
    scales = theirs.dequantize_scalers(
        theirs.quantized_scalers, theirs.quantization_factor, theirs.scaler_block_size
    )
    data = theirs.quantized_data.view(16, 128)
    codes = data >> 4 | data << 4  # even k is in the high nibble there
    weight = QuantizedWeight(codes, scales.view(16, 4), "nf4", group_size=64)
    # torchao's table has four decimals.
    torch.testing.assert_close(
        prepare(weight).dequantize(), theirs.get_original_weight(), rtol=6e-4, atol=0
    )


def test_int4_agrees_with_aten(prepare):
    codes, both = torch.randint(16, (32, 128), dtype=torch.int32), torch.randn(4, 32, 2)
    theirs = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    expected = torch.ops.aten._weight_int4pack_mm_for_cpu(torch.eye(128), theirs, 32, both)
    weight = from_codes("int4", codes, both[..., 0].T, offsets=both[..., 1].T, group_size=32)
    assert_decodes(prepare(weight).dequantize(), expected.T)
