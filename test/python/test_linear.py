"""woq_linear against float64: every kind of weight, precision and dtype."""

import pytest
import reference
import torch
from reference import FLOATS, FORMATS, assert_linear_close
from weights import KINDS, random_weight, replace

import woqgemm
from woqgemm import woq_linear


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["auto", "exact", "bf16", "int16", "int8"])
def test_every_element_is_within_its_precision(kind, precision, prepare):
    for m, n, k in [(1, 37, 301), (3, 64, 256), (35, 50, 161)]:
        weight = random_weight(kind, n, k)
        prepared = prepare(weight)
        for dtype in FLOATS:
            x, bias = torch.randn(m, k, dtype=dtype), torch.randn(n, dtype=dtype)
            y = woq_linear(x, prepared, bias, precision=precision)
            assert y.dtype == dtype
            assert_linear_close(y, x, weight, bias, precision=precision)


@pytest.mark.parametrize("x_dtype", FLOATS)
@pytest.mark.parametrize("out_dtype", FLOATS)
def test_out_dtype_is_independent_of_x(x_dtype, out_dtype, prepare):
    weight, x = random_weight("int4-zeros", 20, 256), torch.randn(5, 256, dtype=x_dtype)
    y = woq_linear(x, prepare(weight), out_dtype=out_dtype)
    assert y.dtype == out_dtype
    assert_linear_close(y, x, weight)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("m", [1, 24])
def test_typical_error_on_wide_rows(format, m, prepare):
    weight = woqgemm.quantize(torch.randn(96, 4096), format)
    prepared = prepare(weight)
    for dtype, precision, limit in [
        (torch.float32, "exact", 1e-5),
        (torch.bfloat16, "exact", 1e-5),
        (torch.float32, "auto", 1e-5),
        (torch.float32, "int16", 1e-4),
        (torch.float32, "int8", 1e-2),
    ]:
        x = torch.randn(m, 4096, dtype=dtype)
        y = woq_linear(x, prepared, precision=precision, out_dtype=torch.float32)
        assert reference.relative_error(y, reference.linear(x, weight)) < limit, (dtype, precision)

    # An fp32 result would make `auto` exact, so take the result's own rounding out in quadrature.
    for dtype, limit in [(torch.bfloat16, 2e-3), (torch.float16, 2.5e-4)]:
        x = torch.randn(m, 4096, dtype=dtype)
        expected = reference.linear(x, weight)
        total = reference.relative_error(woq_linear(x, prepared), expected)
        rounding = reference.relative_error(expected.to(dtype), expected)
        assert total**2 - rounding**2 < limit**2, dtype


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("m", [1, 19])
def test_mxfp4_x_is_not_rounded_again(kind, m, prepare):
    weight, bias = random_weight(kind, 21, 200), torch.randn(21)
    x = woqgemm.quantize(torch.randn(m, 200), "mxfp4")
    y = woq_linear(x, prepare(weight), bias)
    assert y.dtype == torch.float32
    assert_linear_close(y, reference.dequantize(x), weight, bias, precision="exact")


@pytest.mark.parametrize("format", FORMATS)
def test_batch_invariant_rows_have_the_same_bits_at_any_m(format, prepare):
    weight = prepare(random_weight(format, 70, 1000))
    x = torch.randn(70, 1000, dtype=torch.bfloat16)
    whole = woq_linear(x, weight, batch_invariant=True)
    for m in (1, 2, 7, 33):
        assert torch.equal(woq_linear(x[:m], weight, batch_invariant=True), whole[:m])


@pytest.mark.parametrize("shape", [(), (6,), (6, 1)])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_scales_zeros_and_offsets_broadcast(shape, dtype, prepare):
    values = {name: torch.rand(shape).to(dtype) for name in ("scales", "zeros", "offsets")}
    weight, x = replace(random_weight("int4-groups", 6, 40), **values), torch.randn(2, 40)
    assert_linear_close(woq_linear(x, prepare(weight)), x, weight)


def test_a_python_number_serves_as_a_scale():
    weight = woqgemm.QuantizedWeight(torch.full((1, 4), 3, dtype=torch.int8), 0.5, zeros=1)
    assert woq_linear(torch.ones(4), weight).item() == 4


def test_an_unpacked_weight_is_a_view():
    codes = torch.ones(2, 16, dtype=torch.int8)
    weight = woqgemm.QuantizedWeight(codes, torch.ones(2))
    codes[1] = 3
    assert woq_linear(torch.ones(16), weight).tolist() == [16, 48]


def test_explain_depends_on_the_call(prepare):
    weight = prepare(random_weight("nf4", 256, 256))
    assert "nf4" in woqgemm.explain(weight, m=1)
    assert woqgemm.explain(weight, m=1) != woqgemm.explain(weight, m=512)
