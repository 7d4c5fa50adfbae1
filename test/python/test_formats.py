"""The rows of the table of formats, against the gguf package and torch's own FP8."""

import itertools
from pathlib import Path

import gguf
import pytest
import reference
import torch
from weights import before_a_guard_page, random_weight, replace

import woqgemm
from woqgemm import PackedWeight, QuantizedWeight, woq_linear
from woqgemm.blocks import join_blocks, split_blocks
from woqgemm.codegen import ENGINES, FORMATS
from woqgemm.core.nibbles import join_bits, split_bits
from woqgemm.models.slices import columns_per_scale, take_groups, take_rows

GGUF = list(reference.GGUF_HALVES)
BLOCKS = [*GGUF, "nvfp4"]
NEW = [name for name in FORMATS if name not in reference.FORMATS]
MULTIPLIED = [name for name in NEW if any(engine.takes(name) for engine in ENGINES)]


def assert_same_bits(actual, expected):
    assert actual.shape == expected.shape
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(*(t.nan_to_num(0).view(torch.int32) for t in (actual, expected)))


def test_the_reference_knows_every_row():
    assert set(FORMATS) == {*reference.FORMATS, *BLOCKS, "fp8", "int2", "int3"}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("format", GGUF)
def test_any_bytes_dequantize_as_in_gguf(format, prepare):
    kind = gguf.GGMLQuantizationType[format.upper()]
    size, width = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (37, 1280 // size * width), dtype=torch.uint8)
    weight = prepare(QuantizedWeight(before_a_guard_page(blocks), None, format))
    expected = torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), kind))
    assert_same_bits(weight.dequantize(), expected)


@pytest.mark.parametrize("format", BLOCKS)
def test_blocks_come_back_from_a_packed_weight_of_their_own_size(format):
    weight = random_weight(format, 48, 1024)
    packed = PackedWeight(weight.pack().data)
    assert packed.data.nbytes <= 1.08 * weight.codes.nbytes
    assert (packed.format, packed.shape) == (format, weight.shape)
    assert torch.equal(packed.unpack().codes, weight.codes)
    assert torch.equal(packed.unpack().scales, weight.scales)


@pytest.mark.parametrize("format", NEW)
def test_layout_2_stays_as_it_was_stored(format):
    fields, data = torch.load(Path(__file__).with_name("stored") / "layout-2.pt")[format]
    weight = QuantizedWeight(**fields)
    assert data[4] == 2
    assert torch.equal(weight.pack().data, data)
    expected = reference.dequantize(weight).float()
    torch.testing.assert_close(PackedWeight(data).dequantize(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("format", ["q2_k", "q3_k", "q5_0", "q6_k"])
def test_planes_lie_where_the_layout_says(format):
    row, weight = FORMATS[format], random_weight(format, 16, 256)
    units = weight.pack().data[64:][: 512 * row.bits].view(8, row.bits, 16, 4)
    codes, low = torch.zeros(16, 8, 32, dtype=torch.uint8), 0
    for width in row.planes:
        for quad, byte in itertools.product(range(8), range(4)):
            line, shift = divmod(quad * width, 8)
            held = units[:, low + line, :, byte].T >> shift & (1 << width) - 1
            codes[..., 8 * (quad // 2) + quad % 2 + 2 * byte] |= held << low
        low += width
    assert torch.equal(codes.flatten(1), split_blocks(format, weight.codes, 256).codes)


@pytest.mark.parametrize("format", NEW)
def test_rows_and_groups_are_cut_without_changing_a_value(format):
    weight = random_weight(format, 6, 700)
    whole, block = weight.dequantize(), FORMATS[format].block
    assert torch.equal(take_rows(weight, slice(1, 4)).dequantize(), whole[1:4])
    inside = 35 if block is None else 96
    for start, stop in [(0, 96), (256, 700), (inside, 512)]:
        if start % (columns_per_scale(weight) or 1):
            with pytest.raises(ValueError, match="cannot be cut at 96"):
                take_groups(weight, start, stop)
        else:
            assert torch.equal(take_groups(weight, start, stop).dequantize(), whole[:, start:stop])


def test_a_partial_super_block_is_packed_at_its_true_size():
    packed = random_weight("q4_k", 64, 576).pack()
    assert packed.data.nbytes * 8 / (64 * 576) < 4.7


@pytest.mark.parametrize("format", NEW)
def test_any_k_and_any_strides(format):
    for k in (0, 1, 15, 33, 48, 255, 257, 576):
        weight = random_weight(format, 19, k)
        expected = reference.dequantize(weight).float()
        transposed = replace(weight, codes=weight.codes.T.contiguous().T)
        assert torch.equal(transposed.pack().data, weight.pack().data)
        for form in (weight, transposed, weight.pack(), weight.pack().unpack()):
            torch.testing.assert_close(form.dequantize(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("format", MULTIPLIED)
def test_products(format, prepare):
    shapes = [(1, 37, 2304), (3, 16, 48), (21, 70, 1411)]
    modes = [("auto", torch.float32), ("auto", torch.bfloat16), ("int8", torch.float16)]
    for (m, n, k), (precision, dtype) in itertools.product(shapes, modes):
        weight, x = random_weight(format, n, k), torch.randn(m, k).to(dtype)
        x[0, k // 2] = 300
        y = woq_linear(x, prepare(weight), precision=precision)
        reference.assert_linear_close(y, x, weight, precision=precision)


@pytest.mark.parametrize("format", [name for name in MULTIPLIED if name in BLOCKS])
def test_a_damaged_block_spoils_its_own_row_alone(format, prepare):
    weight, x = random_weight(format, 20, 512), torch.randn(2, 512).bfloat16()
    codes = weight.codes.clone()
    codes[7, : FORMATS[format].block.bytes] = 255
    y = woq_linear(x, prepare(replace(weight, codes=codes)))
    assert y[:, 7].isnan().all()
    others = torch.arange(20) != 7
    assert torch.equal(y[:, others], woq_linear(x, prepare(weight))[:, others])


@pytest.mark.parametrize("format", BLOCKS)
def test_blocks_split_into_the_parts_of_the_formula_and_join_again(format):
    row, k = FORMATS[format], 600
    weight = random_weight(format, 5, k)
    parts = split_blocks(format, weight.codes, k)

    def spread(part, size, default):
        return default if part is None else part.double().repeat_interleave(size, 1)[:, :k]

    values = torch.tensor(row.values)[parts.codes.long()] if row.values else parts.codes
    expected = (values.double() - row.default_zero) * spread(parts.sub_scales, row.group_size, 1)
    expected *= spread(parts.scales, row.block.size, weight.scales)
    sub_offsets = spread(parts.sub_offsets, row.group_size, -1)
    expected -= spread(parts.offsets, row.block.size, 0) * sub_offsets
    joined = replace(weight, codes=join_blocks(format, *parts))
    for each in (weight, joined):
        torch.testing.assert_close(reference.dequantize(each), expected, rtol=1e-6, atol=1e-6)
    assert torch.equal(joined.pack().unpack().codes, joined.codes)


def test_parts_that_do_not_fit_are_refused():
    parts = split_blocks("q4_k", random_weight("q4_k", 2, 256).codes, 256)
    for change, message in [
        ({"codes": parts.codes + 1}, "codes go from 1 to 16; they must be 0 to 15"),
        ({"sub_scales": torch.full((2, 8), 64)}, "sub_scales go from 64 to 64"),
        ({"sub_offsets": None}, r"sub_offsets is None; .* needs \[2, 8\]"),
        ({"scales": torch.ones(2, 8)}, r"scales is \[2, 8\]; .* needs \[2, 1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            join_blocks("q4_k", *parts._replace(**change))


def test_blocks_take_nothing_beside_them():
    weight, ones = random_weight("q4_k", 2, 512), torch.ones(2, 16)
    for change, message in [
        ({"codes": weight.codes[:, 1:]}, "whole blocks of 144 bytes"),
        ({"in_features": 256}, "hold K=512 or down to 257"),
        ({"group_size": 64}, "q4_k has groups of 32"),
        ({"scales": ones}, "scales were given"),
        ({"offsets": ones}, "offsets were given"),
        ({"zeros": ones}, "q4_k has no zero points"),
        ({"g_idx": torch.arange(512) // 32}, "g_idx was given"),
    ]:
        with pytest.raises(ValueError, match=message):
            replace(weight, **change)
    with pytest.raises(ValueError, match=r"nvfp4 needs one for the tensor, or \[2, 1\]"):
        replace(random_weight("nvfp4", 2, 256), scales=ones)


def test_every_e4m3_code(prepare):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    assert_same_bits(prepare(QuantizedWeight(codes, 1.0, "fp8")).dequantize(), codes.float())
    blocks = join_blocks("nvfp4", torch.full((256, 1), 2), sub_scales=codes)  # code 2 is 1.0
    weight = prepare(QuantizedWeight(blocks, 1.0, "nvfp4", in_features=1))
    assert_same_bits(weight.dequantize(), codes.float())
    y = woq_linear(torch.ones(1), weight)
    torch.testing.assert_close(y, codes.float()[:, 0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("n", "k"), [(300, 260), (100, 256), (256, 64)])
def test_fp8_scales_may_be_of_tiles(n, k, prepare):
    codes, scales = (
        torch.randn(n, k).to(torch.float8_e4m3fn),
        torch.rand(-(-n // 128), -(-k // 128)),
    )
    expected = codes.float() * scales[torch.arange(n) // 128][:, torch.arange(k) // 128]
    assert torch.equal(prepare(QuantizedWeight(codes, scales, "fp8")).dequantize(), expected)


@pytest.mark.parametrize("format", ["int2", "int3"])
@pytest.mark.parametrize("options", [{"zeros": "int", "g_idx": True}, {"offsets": True}])
def test_narrow_integers_take_what_int4_does(format, options, prepare):
    weight = QuantizedWeight(**reference.random_fields(format, 21, 205, group_size=16, **options))
    expected = reference.dequantize(weight)
    torch.testing.assert_close(prepare(weight).dequantize(), expected.float())
    assert torch.equal(reference.dequantize(weight.pack().unpack()), expected)
    if format in MULTIPLIED:
        for x in (torch.randn(2, 205), torch.randn(19, 205).bfloat16()):
            reference.assert_linear_close(woq_linear(x, prepare(weight)), x, weight)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_streams_of_bits(bits):
    codes = torch.randint(1 << bits, (3, 45), dtype=torch.uint8)
    assert torch.equal(join_bits(codes, bits), reference.to_stream(codes, bits))
    assert torch.equal(split_bits(join_bits(codes, bits), bits, 45), codes)


@pytest.mark.parametrize("format", NEW)
def test_quantize_loses_what_the_bits_allow(format):
    floats = torch.randn(20, 600) * torch.logspace(-2, 1, 20)[:, None]
    floats[3] = 0
    weight = woqgemm.quantize(floats, format)
    errors = (reference.dequantize(weight) - floats).norm(dim=1)
    # A uniform grid over 5 standard deviations loses 1.44 / 2^bits. E4M3 has 4 significant bits.
    allowed = 0.03 if format == "fp8" else 1.9 / 2 ** FORMATS[format].bits
    assert (errors <= allowed * floats.norm(dim=1)).all()
    assert torch.equal(weight.pack().unpack().dequantize(), weight.dequantize())
    torch.library.opcheck(
        woqgemm.ops.quantize, (floats, format, 0, True), test_utils="test_faketensor"
    )


def test_quantize_rounds_to_e4m3_as_torch_does():
    floats = torch.arange(0x5F01, dtype=torch.int16).view(torch.float16).float()  # 0 to 448
    floats = torch.stack((floats, -floats))
    expected = floats.to(torch.float8_e4m3fn).view(torch.uint8)
    assert torch.equal(woqgemm.quantize(floats, "fp8").codes, expected)


def test_quantize_refuses_what_a_half_cannot_scale():
    with pytest.raises(ValueError, match="too large for the float16 scales of q4_0"):
        woqgemm.quantize(torch.full((1, 32), 1e6), "q4_0")
