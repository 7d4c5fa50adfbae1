import pytest
import reference
import torch
from reference import FLOATS, FORMATS

from woqgemm import quantize

SCHEMES = [
    pytest.param(
        format, {"group_size": size, "symmetric": symmetric}, id=f"{format}-{size}-{symmetric}"
    )
    for format, size, symmetric in [
        ("int8", None, True),
        ("int8", 32, True),
        ("int8", None, False),
        ("int8", 32, False),
        ("int4", None, True),
        ("int4", 128, True),
        ("int4", 32, False),
        ("mxfp4", 32, True),
        ("nf4", 64, True),
        ("nf4", None, True),
    ]
]
every_scheme = pytest.mark.parametrize("format, options", SCHEMES)

# The relative error on normal weights is under this, with one group a row too.
TYPICAL_ERROR = {"int8": 0.01, "int4": 0.12, "mxfp4": 0.125, "nf4": 0.11}


def test_default_group_sizes():
    sizes = [quantize(torch.randn(2, 256), format).group_size for format in FORMATS]
    assert sizes == [None, 128, 32, 64]


@every_scheme
def test_each_weight_gets_the_nearest_code_for_the_stored_scale(format, options):
    floats = torch.randn(35, 301)
    weight = quantize(floats, format, **options)
    error = (reference.dequantize(weight) - floats).abs()
    assert error.norm() / floats.norm() < TYPICAL_ERROR[format]
    nearest = error
    for code in range(-127, 128) if format == "int8" else range(0, 256, 17):
        weight.codes.fill_(code)
        nearest = nearest.minimum((reference.dequantize(weight) - floats).abs())
    assert (error <= nearest + 1e-6).all()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", [None, 32])
def test_int8_never_clips(symmetric, group_size):
    floats = torch.randn(64, 32) + torch.linspace(-4, 4, 64)[:, None]
    weight = quantize(floats, "int8", group_size=group_size, symmetric=symmetric)
    assert ((reference.dequantize(weight) - floats).abs() <= 0.5001 * weight.scales.double()).all()


@pytest.mark.parametrize("symmetric", [True, False])
def test_int4_search_beats_plain_rounding(symmetric):
    floats = torch.randn(512, 128).double()
    if symmetric:  # as ggml's Q4_0, which is better than a grid from -7 to 7
        scales, zeros = floats.gather(1, floats.abs().argmax(1, keepdim=True)) / -8, 8
    else:
        scales = (floats.amax(1, keepdim=True) - floats.amin(1, keepdim=True)) / 15
        zeros = (-floats.amin(1, keepdim=True) / scales).round()
    plain = (((floats / scales).round() + zeros).clamp(0, 15) - zeros) * scales
    searched = reference.dequantize(quantize(floats, "int4", symmetric=symmetric))
    assert (searched - floats).square().sum() < 0.93 * (plain - floats).square().sum()


def test_mxfp4_rounds_ties_to_even_and_saturates():
    floats = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 7.9]])
    for sign in (1, -1):
        values = quantize(sign * floats, "mxfp4").dequantize()
        assert (sign * values).tolist() == [[0, 1, 1, 2, 2, 4, 4, 6]]


@every_scheme
def test_zero_rows_stay_zero(format, options):
    floats = torch.randn(3, 200)
    floats[1] = 0
    floats[2] = -0.0
    assert torch.equal(quantize(floats, format, **options).dequantize()[1:], torch.zeros(2, 200))


@every_scheme
@pytest.mark.parametrize("largest", [1e-33, 1e-8, 1e8, torch.finfo(torch.float32).max])
def test_the_whole_range_of_fp32_serves(format, options, largest):
    floats = torch.randn(8, 256).double()
    floats *= largest / floats.abs().amax(1, keepdim=True)
    values = quantize(floats.float(), format, **options).dequantize()
    assert reference.relative_error(values, floats) < 1.25 * TYPICAL_ERROR[format]


@every_scheme
def test_subnormal_weights_give_no_nan(format, options):
    assert quantize(torch.full((2, 64), 1e-44), format, **options).dequantize().abs().max() < 1e-37


@every_scheme
def test_dtypes_strides_and_threads_do_not_matter(format, options, restore_threads):
    floats = torch.randint(-99, 99, (300, 1001)) / 64  # exact in every dtype
    torch.set_num_threads(1)
    expected = quantize(floats, format, **options).dequantize()
    torch.set_num_threads(3)
    for dtype in (*FLOATS, torch.float64):
        for form in (floats.to(dtype), floats.T.to(dtype).contiguous().T):
            assert torch.equal(quantize(form, format, **options).dequantize(), expected)


@every_scheme
@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (1, 1)])
def test_empty_and_tiny_weights(format, options, shape):
    values = quantize(torch.ones(shape), format, **options).dequantize()
    torch.testing.assert_close(values, torch.ones(shape), rtol=0.01, atol=0)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value, word", [("nan", "NaN"), ("inf", "infinite"), ("-inf", "infinite")])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_first_non_finite_weight_is_named(format, value, word, dtype):
    floats = torch.zeros(600, 500, dtype=dtype)
    floats[300, 77] = floats[599, 3] = float(value)
    with pytest.raises(ValueError, match=rf"weight\[300, 77\] is {word}"):
        quantize(floats, format)
