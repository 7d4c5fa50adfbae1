"""A float64 reference that shares no code with woqgemm, and random operands for it."""

import gguf
import torch

FORMATS = ("int8", "int4", "mxfp4", "nf4")
FLOATS = (torch.bfloat16, torch.float16, torch.float32)

# OCP Microscaling 1.0: a sign, two bits of exponent with bias 1, and one bit of mantissa.
E2M1 = [
    sign * (m / 2 if e == 0 else (1 + m / 2) * 2.0 ** (e - 1))
    for sign in (1, -1)
    for e in range(4)
    for m in range(2)
]

# Dettmers et al., "QLoRA", appendix E.
NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]

# Where the halves are in a block of each of GGUF's types, and how large the first one may be.
GGUF_HALVES = {
    **dict.fromkeys(("q4_0", "q5_0"), ([0], 2**-4)),
    **dict.fromkeys(("q8_0", "iq4_nl"), ([0], 2**-8)),
    **dict.fromkeys(("q4_1", "q5_1"), ([0, 2], 2**-4)),
    **dict.fromkeys(("q4_k", "q5_k"), ([0, 2], 2**-10)),
    "q2_k": ([80, 82], 2**-6),
    "q3_k": ([108], 2**-7),
    "q6_k": ([208], 2**-12),
    "iq4_xs": ([0], 2**-12),
}
NARROW = {"int2": 2, "int3": 3}


def to_stream(values, bits):
    """[N, K] values as the bytes of a little-endian stream of bits."""
    stream = (values.long()[..., None] >> torch.arange(bits) & 1).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 8))
    stream = stream.unflatten(1, (stream.shape[1] // 8, 8))
    return (stream << torch.arange(8)).sum(-1).to(torch.uint8)


def from_stream(codes, bits, k):
    stream = (codes.long()[..., None] >> torch.arange(8) & 1).flatten(1)[:, : k * bits]
    return (stream.unflatten(1, (k, bits)) << torch.arange(bits)).sum(-1)


def _gguf_type(format):
    kind = gguf.GGMLQuantizationType[format.upper()]
    return kind, *gguf.GGML_QUANT_SIZES[kind]


def _block_terms(weight):
    """What the gguf package makes of the blocks without their offsets, and of the offsets alone."""
    kind, _, width = _gguf_type(weight.format)

    def values(without=None):
        blocks = weight.codes.clone(memory_format=torch.contiguous_format)
        if blocks.numel() == 0:
            return torch.zeros(weight.shape, dtype=torch.float64)
        if without is not None:
            blocks.view(-1, width)[:, without : without + 2] = 0
        decoded = torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), kind))
        return decoded[:, : weight.in_features].double()

    zero = torch.zeros((), dtype=torch.float64)
    if weight.format == "nvfp4":
        return values(), zero, weight.scales.double().reshape(-1, 1), zero
    places, _ = GGUF_HALVES[weight.format]
    if len(places) == 1:
        return values(), zero, 1, zero
    return values(without=places[1]), zero, 1, values(without=places[0])


def _random_blocks(format, n, k):
    _, size, width = _gguf_type(format)
    blocks = torch.randint(256, (n, -(-k // size), width), dtype=torch.uint8)
    fields = {"format": format, "in_features": k, "codes": blocks.flatten(1), "scales": None}
    if format == "nvfp4":
        blocks[..., :4] %= 0x7F
        return fields | {"scales": (torch.rand(n, 1) + 0.5) / 1024}
    places, largest = GGUF_HALVES[format]
    for place, factor in zip(places, (1, 8), strict=False):
        halves = (2 * torch.rand(*blocks.shape[:2], 1) - 1) * largest * factor
        blocks[..., place : place + 2] = halves.half().view(torch.uint8)
    return fields


def to_nibbles(values):
    """[N, K] values from 0 to 15 as uint8 [N, ceil(K / 2)], with even k in the low nibble."""
    values = torch.nn.functional.pad(values.to(torch.uint8), (0, values.shape[1] % 2))
    return values[:, 0::2] + 16 * values[:, 1::2]


def from_nibbles(codes, k):
    return torch.stack((codes % 16, codes // 16), dim=-1).flatten(1)[:, :k].long()


def _terms(weight):
    """The value, zero, scale and offset of each weight. It reads a QuantizedWeight's fields."""
    k, format = weight.in_features, weight.format
    if format in GGUF_HALVES or format == "nvfp4":
        return _block_terms(weight)
    if format == "int8":
        values = weight.codes.double()
    elif format == "fp8":
        values = weight.codes.view(torch.float8_e4m3fn).double()
    elif format in NARROW:
        values = from_stream(weight.codes, NARROW[format], k).double()
    else:
        table = {"int4": range(16), "mxfp4": E2M1, "nf4": NF4}[format]
        values = torch.tensor(list(table), dtype=torch.float64)[from_nibbles(weight.codes, k)]
    size = weight.group_size or (32 if format == "mxfp4" else max(k, 1))
    groups = torch.arange(k) // size if weight.g_idx is None else weight.g_idx.long()

    def spread(tensor, default):
        if tensor is None:
            return torch.tensor(default, dtype=torch.float64)
        tensor = tensor.detach().double()
        if tensor.dim() == 2 and tensor.shape[1] != 1:
            return tensor[:, groups]
        return tensor.reshape(-1, 1)

    scales = spread(weight.scales, 1)
    if format == "mxfp4":
        scales = torch.where(scales == 255, torch.nan, torch.exp2(scales - 127))
    zeros = spread(weight.zeros, {"int2": 2, "int3": 4, "int4": 8}.get(format, 0))
    return values, zeros, scales, spread(weight.offsets, 0)


def dequantize(weight):
    values, zeros, scales, offsets = _terms(weight)
    return (values - zeros) * scales + offsets


def linear(x, weight, bias=None):
    y = x.detach().double() @ dequantize(weight).T
    return y if bias is None else y + bias.detach().double()


def rounding(dtype):
    """The largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2


def assert_linear_close(y, x, weight, bias=None, *, precision="auto"):
    """Bounds each element by what `precision` may round, against the sum of |x||w|."""
    expected = linear(x, weight, bias)
    assert y.shape == expected.shape
    values, zeros, scales, offsets = _terms(weight)
    size = ((values - zeros) * scales).abs() + offsets.abs()
    x_size = x.detach().double().abs()
    magnitude = x_size @ size.T + (0 if bias is None else bias.detach().double().abs())

    bound = 2e-6 * magnitude  # fp32 sums, of up to a few thousand terms
    if precision == "bf16":  # x and the weight
        bound += (1 if x.dtype == torch.bfloat16 else 2) * rounding(torch.bfloat16) * magnitude
    elif precision != "exact":
        bound += min(rounding(x.dtype), rounding(y.dtype)) * magnitude
    if precision in ("int16", "int8") and x.numel():
        # Half a step of the row's largest value. int16 may keep spare bits against overflow.
        step = x_size.amax(-1, keepdim=True) / {"int16": 4095, "int8": 127}[precision]
        bound += step / 2 * size.sum(-1)
    bound += rounding(y.dtype) * (expected.abs() + bound + torch.finfo(y.dtype).tiny)
    error = (y.detach().double() - expected).abs()
    wrong = ~(error <= bound)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {y.numel()} elements are wrong; at {wrong.nonzero()[0].tolist()}, "
        f"{y[wrong][0].item()} should be {expected[wrong][0].item()} ± {bound[wrong][0].item()}"
    )


def relative_error(actual, expected):
    return float((actual.detach().double() - expected).norm() / expected.norm())


def random_fields(format, n, k, *, group_size=None, zeros=None, offsets=False, g_idx=False):
    """Keyword arguments of a random QuantizedWeight. `zeros` is None, "int" or "float"."""
    if format in GGUF_HALVES or format == "nvfp4":
        return _random_blocks(format, n, k)
    group_size = 32 if format == "mxfp4" else group_size
    shape = (n, -(-k // group_size) if group_size else 1)
    bits = 8 if format in ("int8", "fp8") else NARROW.get(format, 4)
    low, high = (-128, 128) if format == "int8" else (0, 1 << bits)
    codes = torch.randint(low, high, (n, k))
    fields = {"format": format, "group_size": group_size, "in_features": k}
    if format == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    stored = to_nibbles(codes) if bits == 4 else to_stream(codes, bits) if bits < 4 else codes
    fields["codes"] = stored.to(torch.int8 if format == "int8" else torch.uint8)
    if format == "mxfp4":
        fields["scales"] = torch.randint(120, 128, shape, dtype=torch.uint8)
    else:
        fields["scales"] = (torch.rand(shape) + 0.5) / (high - low)
    if zeros is not None:
        points = torch.randint(low, high, shape, dtype=torch.int32)
        fields["zeros"] = points if zeros == "int" else points + torch.rand(shape)
    if offsets:
        fields["offsets"] = torch.randn(shape) / 4
    if g_idx:
        fields["g_idx"] = (torch.randperm(k) // group_size).int()
    return fields
