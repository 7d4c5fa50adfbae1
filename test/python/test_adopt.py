"""quantize_model takes torchao's quantized tensors as they are."""

import pytest
import torch
from torch import nn

from woqgemm import WoqLinear, quantize_model

ao = pytest.importorskip("torchao.quantization")


def intx(dtype, granularity, mapping="SYMMETRIC"):
    return ao.IntxWeightOnlyConfig(dtype, granularity, mapping_type=ao.MappingType[mapping])


@pytest.mark.parametrize(
    "config, format",
    [
        (ao.Int8WeightOnlyConfig(), "int8"),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()), "int8"),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), "int8"),
        (intx(torch.int8, ao.PerAxis(0), "ASYMMETRIC"), "int8"),
        (intx(torch.int6, ao.PerGroup(32)), "int8"),
        (intx(torch.int4, ao.PerGroup(32)), "int4"),
        (intx(torch.int4, ao.PerGroup(16), "ASYMMETRIC"), "int4"),
        (intx(torch.int2, ao.PerAxis(0)), "int4"),
    ],
)
def test_integer_weights_keep_their_values(config, format):
    model = nn.Sequential(nn.Linear(64, 10))
    ao.quantize_(model, config)
    expected = model[0].weight.dequantize()
    quantize_model(model, "nf4")
    assert model[0].format == format
    torch.testing.assert_close(model[0].packed_weight.dequantize(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("n", [16, 64, 176])
def test_atens_int4_layout_is_read_back(n):
    module = pytest.importorskip("torchao.prototype.quantization.int4.int4_opaque_tensor")
    layer = nn.Linear(128, n, bias=False)
    opaque = module.Int4OpaqueTensor.from_hp(layer.weight.detach(), [1, 32])
    layer.weight = nn.Parameter(opaque, requires_grad=False)
    expected = layer(torch.eye(128)).T
    torch.testing.assert_close(quantize_model(layer, None).packed_weight.dequantize(), expected)


def test_what_cannot_be_adopted_is_left_alone():
    model = nn.Sequential(*(nn.Linear(64, 16) for _ in range(4)))
    ao.quantize_(model[0], ao.Int8DynamicActivationInt8WeightConfig())
    ao.quantize_(model[1], intx(torch.int4, ao.PerGroup(8)))
    ao.quantize_(model[2], ao.Int8WeightOnlyConfig())
    quantize_model(model, None)
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear, WoqLinear, nn.Linear]
