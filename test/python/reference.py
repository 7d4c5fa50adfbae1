"""A float64 reference that shares no code with woqgemm, and random operands for it."""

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


def to_nibbles(values):
    """[N, K] values from 0 to 15 as uint8 [N, ceil(K / 2)], with even k in the low nibble."""
    values = torch.nn.functional.pad(values.to(torch.uint8), (0, values.shape[1] % 2))
    return values[:, 0::2] + 16 * values[:, 1::2]


def from_nibbles(codes, k):
    return torch.stack((codes % 16, codes // 16), dim=-1).flatten(1)[:, :k].long()


def _terms(weight):
    """The value, zero, scale and offset of each weight. It reads a QuantizedWeight's fields."""
    k, format = weight.in_features, weight.format
    if format == "int8":
        values = weight.codes.double()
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
    zeros = spread(weight.zeros, 8 if format == "int4" else 0)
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
    group_size = 32 if format == "mxfp4" else group_size
    shape = (n, -(-k // group_size) if group_size else 1)
    low, high = (-128, 128) if format == "int8" else (0, 16)
    codes = torch.randint(low, high, (n, k))
    fields = {"format": format, "group_size": group_size, "in_features": k}
    fields["codes"] = codes.to(torch.int8) if format == "int8" else to_nibbles(codes)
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
