"""Shapes, strides and values on which quantized linears are known to go wrong, at each entry."""

import pytest
import reference
import torch
from compiling import compiled, start_afresh
from reference import FORMATS, assert_linear_close
from weights import (
    CODE_OF_ZERO,
    KINDS,
    before_a_guard_page,
    from_codes,
    map_tensors,
    ones,
    random_weight,
    replace,
    shifted,
)

import woqgemm
from woqgemm import WoqLinear, woq_linear
from woqgemm.models.experts import WoqExperts

BF16 = torch.bfloat16
every_format = pytest.mark.parametrize("format", FORMATS)
every_kind = pytest.mark.parametrize("kind", KINDS)
each_way_of_rounding = pytest.mark.parametrize("format", ["int8", "int4", "q8_0", "q4_k", "fp8"])
few_and_many_rows = pytest.mark.parametrize("m", [1, 34])


def through_a_module(x, weight, bias=None, *, precision="auto", out_dtype=None):
    return WoqLinear(weight, bias, precision=precision)(x.to(out_dtype or x.dtype)).detach()


@pytest.fixture(
    params=[
        "in_place",
        "packed",
        "module",
        pytest.param("in_place_compiled", marks=pytest.mark.slow),
        pytest.param("packed_compiled", marks=pytest.mark.slow),
    ]
)
def linear(request):
    """An entry point, which takes woq_linear's arguments."""
    start_afresh()
    entry = through_a_module if request.param == "module" else woq_linear
    if request.param.endswith("compiled"):
        entry = compiled(lambda *operands, **options: woq_linear(*operands, **options))

    def call(x, weight, bias=None, **options):
        if request.param.startswith("packed") and isinstance(weight, woqgemm.QuantizedWeight):
            weight = weight.pack()
        return entry(x, weight, bias, **options)

    with torch._dynamo.config.patch(recompile_limit=64):
        yield call
    declined = {entry.reason for entry in woqgemm.report() if entry.status == "declined"}
    assert declined <= {"the product is empty"}


def assert_all(y, value):
    assert torch.equal(y, torch.as_tensor(value).to(y.dtype).expand_as(y))


@every_format
@few_and_many_rows
def test_any_k(format, m, linear):
    for k in (1, 7, 33, 100, 4100):
        assert_all(linear(torch.ones(m, k, dtype=BF16), ones(format, 3, k)), k)


@every_format
def test_tails_of_m_n_and_k(format, linear):
    for n in (16, 48, 65, 1024):
        for k in (128, 144):
            column = torch.arange(n) % (100 if format == "int8" else 16)
            weight = from_codes(format, column[:, None].expand(n, k))
            for m in (17, 32):
                x = torch.ones(m, k, dtype=BF16)
                y = linear(x, weight)
                if format == "nf4":  # its values are not exact in 16 bits
                    assert_linear_close(y, x, weight)
                else:
                    assert_all(y, k * reference.dequantize(weight)[:, 0])


@every_format
@pytest.mark.parametrize("precision", ["auto", "exact", "bf16", "int16", "int8"])
def test_nan_stays_in_its_row(format, precision, linear):
    weight = ones(format, 5, 33)
    clean = linear(torch.ones(32, 33, dtype=BF16), weight, precision=precision)
    assert_all(clean, 33)
    for row in range(32):
        x = torch.full((32, 33), torch.nan, dtype=BF16)
        x[row] = 1
        y = linear(x, weight, precision=precision)
        assert_all(y[row], 33)
        assert y.isnan().sum() == 31 * 5


@every_format
@few_and_many_rows
def test_a_short_last_group(format, m, linear):
    scales = (
        torch.full((2, 135), 127, dtype=torch.uint8) if format == "mxfp4" else torch.ones(2, 135)
    )
    weight = ones(format, 2, 4304, scales, group_size=32)
    assert_all(linear(torch.ones(m, 4304, dtype=BF16), weight, out_dtype=torch.float32), 4304)


@every_kind
@pytest.mark.parametrize("n, k", [(5, 40), (0, 40), (5, 0), (0, 0)])
def test_ranks_and_empty_operands_are_as_in_torch(kind, n, k, linear):
    weight, bias = random_weight(kind, n, k), torch.randn(n)
    for leading in [(), (0,), (2, 3), (2, 0, 3), (1, 2, 1, 2)]:
        x = torch.randn(*leading, k, dtype=BF16)
        y = linear(x, weight, bias)
        assert y.shape == (*leading, n)
        assert_linear_close(y, x, weight, bias)


@pytest.mark.slow
def test_more_than_two_to_the_31_weights(linear):
    n, k = 131136, 16384
    codes = torch.full((n, k // 2), 0x88, dtype=torch.uint8)
    codes[-1] = 0x99
    weight = woqgemm.QuantizedWeight(codes, 1.0, "int4")
    y = linear(torch.ones(k, dtype=BF16), weight)
    assert y[-1] == k
    assert not y[:-1].any()
    assert_all(weight.dequantize(rows=torch.tensor(n - 1)), 1)


@every_kind
@few_and_many_rows
def test_unaligned_operands_give_the_same_bits(kind, m, linear):
    weight, x, bias = random_weight(kind, 40, 192), torch.randn(m, 192, dtype=BF16), torch.randn(40)
    y = linear(shifted(x), map_tensors(weight, shifted), shifted(bias))
    assert torch.equal(y, linear(x, weight, bias))


@every_format
def test_unaligned_packed_bytes_give_the_same_bits(format, linear):
    packed, x = random_weight(format, 40, 192).pack(), torch.randn(3, 192, dtype=BF16)
    moved = woqgemm.PackedWeight(shifted(packed.data))
    assert torch.equal(linear(x, moved), linear(x, packed))


@every_kind
def test_strided_x_gives_the_same_bits(kind, linear):
    weight, bias = random_weight(kind, 20, 96), torch.randn(40)[::2]
    h = torch.randn(2, 7, 96, dtype=BF16)
    for x in [
        torch.randn(9, 97, dtype=BF16)[:, :96],
        torch.randn(96, 9, dtype=BF16).T,
        h[:, -1],
        h[:, 2:5],
        h.transpose(0, 1),
        h[0, 0].expand(3, 4, 96),
        h[0, :, :1].expand(7, 96),
    ]:
        expected = linear(x.contiguous(), weight, bias.contiguous())
        assert torch.equal(linear(x, weight, bias), expected)


STRIDINGS = {
    "transposed": lambda t: t.t().contiguous().t(),
    "rows": lambda t: torch.cat((t, t))[len(t) :],
    "columns": lambda t: torch.cat((t, t), -1)[..., t.shape[-1] :],
    "other-rows": lambda t: t.repeat_interleave(2, 0)[::2],
    "other-columns": lambda t: t.repeat_interleave(2, -1)[..., ::2],
}


@every_kind
@few_and_many_rows
def test_strided_weights_are_read_right(kind, m, linear):
    weight, x = random_weight(kind, 35, 150), torch.randn(m, 150, dtype=BF16)
    for stride in STRIDINGS.values():
        assert_linear_close(linear(x, map_tensors(weight, stride)), x, weight)


@pytest.mark.parametrize("format", ["int8", "int4", "nf4"])
def test_strided_scales(format, linear):
    weight = ones(format, 4, 32, torch.arange(8.0)[::2])
    assert linear(torch.ones(32, dtype=BF16), weight).tolist() == [0, 64, 128, 192]


@every_kind
@few_and_many_rows
def test_no_operand_is_read_past_its_end(kind, m, linear):
    weight, x, bias = random_weight(kind, 19, 77), torch.randn(m, 77, dtype=BF16), torch.randn(19)
    guarded = map_tensors(weight, before_a_guard_page)
    packed = woqgemm.PackedWeight(before_a_guard_page(guarded.pack().data))
    for form in (guarded, packed):
        y = linear(before_a_guard_page(x), form, before_a_guard_page(bias))
        assert_linear_close(y, x, weight, bias)


@few_and_many_rows
def test_an_unscaled_sum_may_be_past_fp16(m, linear):
    weight = from_codes("int8", torch.full((2, 128), 127), torch.tensor(2.0**-10))
    assert_all(linear(torch.full((m, 128), 8, dtype=torch.float16), weight), 127)


@pytest.mark.parametrize("kind", ["int8", "int8-groups", "int4-zeros", "nf4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_scales_need_not_have_the_dtype_of_x(kind, dtype, linear):
    weight, x = random_weight(kind, 8, 256), torch.randn(2, 256, dtype=BF16)
    weight = replace(weight, scales=weight.scales.to(dtype))
    y = linear(x, weight)
    assert y.dtype == BF16
    assert_linear_close(y, x, weight)


@pytest.mark.parametrize("format, code", [("int8", -128), ("int4", 0), ("mxfp4", 15), ("nf4", 0)])
@pytest.mark.parametrize("precision", ["auto", "int16", "int8"])
@few_and_many_rows
def test_extreme_codes_and_x_do_not_overflow(format, code, precision, m, linear):
    weight = from_codes(format, torch.full((2, 65536), code))
    for value in (1.9921875, -1.9921875):  # every bit of bf16's significand
        y = linear(torch.full((m, 65536), value, dtype=BF16), weight, precision=precision)
        expected = 65536 * value * reference.dequantize(weight)[0, 0]
        assert ((y.double() / expected - 1).abs() <= 2**-7).all()


@every_format
@few_and_many_rows
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_an_outlier_does_not_swamp_its_neighbours(format, m, dtype, linear):
    codes = torch.randint(0, 16, (48, 128))
    codes[:, 0] = CODE_OF_ZERO[format]
    weight = from_codes(format, codes)
    for size in (10, 100, 1000, 10_000, 100_000):
        x = torch.randn(m, 128) / 4
        x[:, 0] = size / 4
        x = x.to(dtype)
        y = linear(x, weight)
        assert_linear_close(y, x, weight)
        assert reference.relative_error(y, reference.linear(x, weight)) < reference.rounding(dtype)


def assert_as_dense_bf16(y, x, weight):
    w = reference.dequantize(weight)
    assert ((y.double() - x.double() @ w.T).abs() <= 0.01 * (x.double().abs() @ w.abs().T)).all()


@each_way_of_rounding
@pytest.mark.parametrize("m", [1, 4, 64])
def test_a_column_that_meets_only_small_values_of_x_survives(format, m, linear):
    x, w = 100 + torch.randn(m, 2304), torch.randn(40, 2304)
    x[:, 5::64] = 1e-3
    w[[3, 20, 39]] = 0
    w[3, 5] = w[20, 2053] = 1
    w[39, 5::64] = 0.3
    weight = woqgemm.quantize(w, format)
    for dtype, precision in [(BF16, "auto"), (torch.float32, "bf16"), (torch.float32, "auto")]:
        assert_as_dense_bf16(linear(x.to(dtype), weight, precision=precision), x.to(dtype), weight)


@each_way_of_rounding
@pytest.mark.parametrize("tokens", [2, 80])
def test_experts_that_meet_only_small_values_of_x_survive(format, tokens):
    x, pick = (100 + torch.randn(tokens, 256)).to(BF16), torch.zeros(256, 256)
    x[:, 5] = 1e-3 * (1 + torch.rand(tokens))
    pick[3, 5] = 1
    weights = [woqgemm.quantize(w, format) for w in (pick, pick, torch.eye(256))]
    gate, up, down = map(reference.dequantize, weights)
    experts = WoqExperts([w.pack() for w in weights] * 2)
    y = experts(x, torch.arange(tokens)[:, None] % 2, torch.ones(tokens, 1, dtype=BF16))
    expected = (torch.nn.functional.silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T
    torch.testing.assert_close(y.double()[:, 3], expected[:, 3], rtol=0.02, atol=0)


@each_way_of_rounding
def test_the_identity_gives_back_even_the_smallest_weights(format, linear):
    x, weight = torch.eye(256, dtype=BF16), woqgemm.quantize(torch.randn(40, 256) ** 3, format)
    assert_as_dense_bf16(linear(x, weight), x, weight)


@every_kind
@pytest.mark.parametrize("precision", ["auto", "exact", "bf16", "int16", "int8"])
def test_a_zero_row_of_x_gives_zero(kind, precision, linear):
    x = torch.randn(3, 64, dtype=BF16)
    x[1] = 0
    assert_all(linear(x, random_weight(kind, 9, 64), precision=precision)[1], 0)


def test_a_code_at_its_zero_point_is_zero(linear):
    weight = from_codes("int4", torch.full((2, 32), 8), zeros=torch.tensor([8, 8]))
    assert_all(linear(torch.ones(32, dtype=BF16), weight), 0)


def test_act_order_takes_the_scale_of_g_idx(linear):
    scales, g_idx = torch.tensor([[1.0, 2.0]]), torch.arange(64) % 2
    weight = ones("int4", 1, 64, scales, group_size=32, g_idx=g_idx)
    assert linear(torch.eye(64, dtype=BF16)[1], weight).item() == 2
