"""Bad input gets a ValueError or a TypeError that names the argument."""

import pytest
import torch
from weights import random_weight

import woqgemm
from woqgemm import PackedWeight, QuantizedWeight, ops, quantize, woq_linear
from woqgemm.core import refusals

CODES = torch.zeros(64, 256, dtype=torch.int8)
NIBBLES = torch.zeros(64, 128, dtype=torch.uint8)


@pytest.fixture(autouse=True, params=["this_torch", "as_torch_2_15"])
def error_types(request, monkeypatch):
    """From 2.15 on, torch turns whatever a kernel throws into a RuntimeError."""

    def losing_types(call):
        def run(*args, **kwargs):
            try:
                return call(*args, **kwargs)
            except ValueError as error:
                from_python = error.__traceback__.tb_next is not None
                raise (error if from_python else RuntimeError(str(error))) from None

        return run

    if request.param == "as_torch_2_15":
        monkeypatch.setattr(ops, "direct_linear", losing_types(ops.direct_linear))
        for name in list(torch.ops.woqgemm):
            packet = getattr(torch.ops.woqgemm, name)
            for op in (packet, packet.default):
                monkeypatch.setattr(op, "_op", losing_types(op._op))


@pytest.mark.parametrize(
    "fields, error, message",
    [
        ({"scales": torch.ones(64, 3), "group_size": 64}, ValueError, r"scales.*64, 3.*=64.*64, 4"),
        ({"scales": torch.ones(63)}, ValueError, "scales"),
        ({"scales": torch.ones(64, 1, 1)}, ValueError, r"scales has shape \[64, 1, 1\]"),
        ({"scales": torch.ones(64, dtype=torch.int32)}, ValueError, "scales"),
        ({"scales": torch.ones(64, dtype=torch.bool)}, ValueError, "scales has dtype Bool"),
        ({"scales": torch.ones(64, device="meta")}, ValueError, "scales is on .*device"),
        ({"scales": [1.0]}, TypeError, "scales has type list"),
        ({"codes": CODES.float()}, ValueError, "codes"),
        ({"codes": CODES[0]}, ValueError, r"codes has shape \[256\]"),
        ({"codes": CODES.to_sparse()}, ValueError, "codes has a sparse"),
        ({"codes": CODES.numpy()}, TypeError, "codes has type ndarray"),
        ({"codes": CODES[:1, :1].expand(1, 2**40)}, ValueError, "16777216"),
        ({"format": "int7"}, ValueError, "format is 'int7'; it must be int8, int4"),
        ({"format": "int4"}, ValueError, "codes"),
        ({"group_size": 24}, ValueError, "group_size"),
        ({"group_size": -1}, ValueError, "group_size"),
        ({"group_size": 32.0}, TypeError, "group_size has type float"),
        ({"in_features": 255}, ValueError, "in_features"),
        ({"zeros": torch.ones(3)}, ValueError, "zeros"),
        ({"offsets": torch.ones(3)}, ValueError, "offsets"),
        ({"codes": NIBBLES, "format": "nf4", "zeros": 1}, ValueError, "zeros"),
        ({"codes": NIBBLES, "format": "mxfp4"}, ValueError, "scales"),
        ({"group_size": 128, "g_idx": torch.arange(256)}, ValueError, "g_idx"),
        ({"group_size": 128, "g_idx": torch.zeros(255).int()}, ValueError, "g_idx"),
    ],
)
def test_a_bad_weight(fields, error, message):
    with pytest.raises(error, match=message):
        QuantizedWeight(**({"codes": CODES, "scales": torch.ones(64)} | fields))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"x": torch.ones(2, 33)}, ValueError, r"\bx\b.*33"),
        ({"x": torch.ones(0, 33)}, ValueError, r"\bx\b.*33"),
        ({"x": torch.ones(())}, ValueError, "x is a scalar"),
        ({"x": torch.ones(2, 32).double()}, ValueError, r"\bx\b.*float64"),
        ({"x": torch.ones(2, 32).long()}, ValueError, r"\bx\b.*int64"),
        ({"x": torch.ones(2, 32, device="meta")}, ValueError, "x is on .*device"),
        ({"x": [1.0] * 32}, TypeError, "x has type list"),
        ({"bias": torch.ones(7)}, ValueError, "bias"),
        ({"bias": torch.ones(8).int()}, ValueError, "bias"),
        ({"bias": torch.ones(2, 8)}, ValueError, "bias"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "bias is on .*device"),
        ({"bias": "none"}, TypeError, "bias has type str"),
        ({"weight": torch.ones(8, 32)}, TypeError, "weight has type Tensor"),
        ({"precision": "fast"}, ValueError, "precision is 'fast'; it must be auto, exact"),
        ({"precision": None}, TypeError, "precision"),
        ({"out_dtype": torch.int8}, ValueError, "out_dtype.*int8"),
        ({"out_dtype": torch.complex64}, ValueError, "out_dtype"),
        ({"out_dtype": "float32"}, TypeError, "out_dtype has type str"),
    ],
)
def test_a_bad_call(arguments, error, message, prepare):
    good = {"x": torch.ones(2, 32), "weight": prepare(random_weight("int8", 8, 32))}
    with pytest.raises(error, match=message):
        woq_linear(**(good | arguments))


def test_a_quantized_x_must_be_mxfp4():
    with pytest.raises(ValueError, match="x is .*int4.*mxfp4"):
        woq_linear(random_weight("int4", 2, 32), random_weight("int8", 8, 32))


def test_a_result_too_large_for_memory():
    with pytest.raises(MemoryError, match=r"\d+ bytes for the result; ask for fewer rows"):
        woq_linear(torch.ones(32).expand(2**55, 32), random_weight("int8", 8, 32))


@pytest.mark.parametrize("row", [-1, 8])
def test_a_row_out_of_range(row, prepare):
    with pytest.raises(ValueError, match="rows"):
        prepare(random_weight("int8", 8, 32)).dequantize(rows=torch.tensor([0, row]))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"weight": torch.ones(4)}, r"weight has shape \[4\]"),
        ({"weight": CODES}, "weight has dtype int8"),
        ({"format": "fp6"}, "format is 'fp6'"),
        ({"group_size": 20}, "group_size"),
        ({"group_size": -16}, "group_size"),
        ({"format": "mxfp4", "group_size": 64}, "group_size"),
        ({"format": "nf4", "symmetric": False}, "symmetric"),
    ],
)
def test_a_bad_quantization(arguments, message):
    with pytest.raises(ValueError, match=message):
        quantize(**({"weight": torch.ones(4, 64)} | arguments))


def test_damaged_or_foreign_packed_bytes():
    data = random_weight("int4-groups", 8, 64).pack().data
    for bad in (data[:-1], data[:9], data[:0], data[1:], data[::2], 255 - data, data.float()):
        with pytest.raises(ValueError, match="packed"):
            PackedWeight(bad)


@pytest.mark.parametrize(
    "layout", [("nf4", 16, 64, 8), ("int4", 0, 64, 8), ("int4", 16, 32, 8), ("int4", 16, 64, 9)]
)
def test_the_operator_checks_its_arguments_against_the_tag(layout):
    data = random_weight("int4-groups", 8, 64).pack().data
    with pytest.raises(
        (ValueError, RuntimeError), match=r"packed holds int4 \[8, 64\] with group_size=16"
    ):
        torch.ops.woqgemm.linear_packed(torch.ones(64), data, None, *layout)


def test_a_layer_refuses_bad_options_when_it_is_made():
    with pytest.raises(ValueError, match="precision"):
        woqgemm.WoqLinear(random_weight("int8", 8, 32), precision="fast")
    with pytest.raises(ValueError, match="bias"):
        woqgemm.WoqLinear(random_weight("int8", 8, 32), torch.ones(9))


def test_only_a_refusal_gets_its_type_back():
    def fail():
        raise RuntimeError("torch's own")

    with pytest.raises(ValueError, match="must be a matrix"):
        woqgemm.quantize(torch.ones(4))
    with pytest.raises(RuntimeError, match="torch's own"):
        refusals.typed(fail)()
