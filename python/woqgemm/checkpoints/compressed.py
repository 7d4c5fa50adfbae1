"""compressed-tensors, in both directions: int8, int4 and MXFP4 weights."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from woqgemm.checkpoints import words
from woqgemm.checkpoints.entries import Entry, layers_with, take
from woqgemm.checkpoints.settings import Settings
from woqgemm.errors import naming
from woqgemm.weights import QuantizedWeight

_LAYOUTS = ("pack-quantized", "int-quantized", "naive-quantized", "mxfp4-pack-quantized")
# Activations and the KV cache stay in floating point here, so their scales have no use.
_ACTIVATION_TENSORS = (
    ".input_scale",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    ".k_scale",
    ".v_scale",
)


@dataclass(frozen=True)
class Scheme:
    format: str
    group_size: int | None
    symmetric: bool
    per_tensor: bool = False


def read_compressed(entries: dict[str, Entry], settings: Settings) -> None:
    layers = layers_with(entries, ".weight_scale")
    with naming(f"{layers[0]}.weight_scale" if layers else "config.json"):
        schemes = _schemes(settings)
    for name in [name for name in entries if name.endswith(_ACTIVATION_TENSORS)]:
        del entries[name]
    for layer in layers:
        parts = ("", "_packed", "_scale", "_shape", "_zero_point", "_g_idx")
        names = [f"{layer}.weight{part}" for part in parts]
        own = {name: entries.pop(name) for name in names if name in entries}
        with naming(f"{layer}.weight"):
            entries[f"{layer}.weight"] = _fitting_layer(own, f"{layer}.weight", schemes)


def _schemes(settings: Settings) -> list[Scheme]:
    if settings.values.get("transform_config"):
        raise ValueError("weights rotated by a transform_config are not supported")
    if settings.values.get("sparsity_config"):
        sparsity = settings.section("sparsity_config").word("format", default="dense")
        if sparsity != "dense":
            raise ValueError(f"the sparse layout {sparsity!r} is not supported")
    schemes = []
    groups = settings.section("config_groups")
    for group in map(groups.section, groups.values):
        if group.has("input_activations", "output_activations"):
            warnings.warn(
                "this checkpoint quantizes activations too; only its weights' quantization is used",
                stacklevel=2,
            )
        if not group.has("weights"):
            continue
        layout = group.word("format") if group.has("format") else settings.word("format")
        if layout not in _LAYOUTS:
            raise ValueError(f"the layout {layout!r} is not supported; {', '.join(_LAYOUTS)} are")
        schemes.append(_scheme(group.section("weights")))
    if not schemes:
        raise ValueError(f"{groups.where} does not quantize any weights")
    return list(dict.fromkeys(schemes))


def _scheme(weights: Settings) -> Scheme:
    kind, bits = weights.word("type", default="int"), weights.integer("num_bits", default=8)
    size = weights.integer("group_size", default=0)
    inferred = "group" if size > 0 else "channel" if size == -1 else "tensor"
    strategy = weights.word("strategy", default=inferred)
    if (kind, bits, strategy, size) == ("float", 4, "group", 32):
        return Scheme("mxfp4", 32, symmetric=True)
    if kind != "int" or bits not in (4, 8) or strategy not in ("tensor", "channel", "group"):
        raise ValueError(
            f"{kind}{bits} weights with a scale a {strategy} are not supported; int8 and int4 with "
            "a scale a tensor, channel or group are, and MXFP4"
        )
    if strategy == "group" and size <= 0:
        raise ValueError(f"{weights.where} has a scale a group, but no positive group_size")
    symmetric = weights.flag("symmetric", default=True)
    group_size = size if strategy == "group" else None
    return Scheme(f"int{bits}", group_size, symmetric, per_tensor=strategy == "tensor")


def _fitting_layer(own: dict[str, Entry], name: str, schemes: list[Scheme]) -> Entry:
    """A layer's tensors show which scheme is its own, without running the config's regexes."""
    fitting, errors = {}, []
    for scheme in schemes:
        try:
            read_as = _mxfp4_layer if scheme.format == "mxfp4" else _integer_layer
            # Unpacked codes are int8 whatever their range, so their bits make no difference.
            format = "int8" if name in own else scheme.format
            fitting[format, scheme.group_size] = read_as(dict(own), name, scheme)
        except ValueError as error:
            errors.append(str(error))
    if not fitting:
        raise ValueError("; or ".join(dict.fromkeys(errors)))
    if len(fitting) > 1:
        raise ValueError(f"its tensors fit more than one config group: {list(fitting)}")
    return next(iter(fitting.values()))


def _mxfp4_layer(own: dict[str, Entry], name: str, scheme: Scheme) -> Entry:
    scales = take(own, f"{name}_scale", torch.uint8, -1, -1)
    n, k = scales.shape[0], scales.shape[1] * 32
    codes = take(own, f"{name}_packed", torch.uint8, n, k // 2)
    return Entry(
        (n, k), None, lambda: QuantizedWeight(codes.read_tensor(), scales.read_tensor(), "mxfp4")
    )


def _integer_layer(own: dict[str, Entry], name: str, scheme: Scheme) -> Entry:
    packed = name not in own
    bits = 4 if packed and scheme.format == "int4" else 8
    if packed:
        narrow = f"{name}_shape" in own and own[f"{name}_shape"].dtype == torch.int32
        shape = take(own, f"{name}_shape", torch.int32 if narrow else torch.int64, 2)
        n, k = shape.read_tensor().tolist()
        if min(n, k) <= 0:
            raise ValueError(f"{name}_shape is [{n}, {k}]; sizes must be positive")
        codes = take(own, f"{name}_packed", torch.int32, n, words.word_count(k, bits))
    else:
        codes = take(own, name, torch.int8, -1, -1)
        n, k = codes.shape
    groups = -(-k // scheme.group_size) if scheme.group_size else 1
    grid = (1,) if scheme.per_tensor else (n, groups)
    scales = take(own, f"{name}_scale", None, *grid)
    zeros = g_idx = None
    if f"{name}_zero_point" in own and own[f"{name}_zero_point"].dtype == torch.int32:
        zeros = take(own, f"{name}_zero_point", torch.int32, words.word_count(n, bits), groups)
    elif f"{name}_zero_point" in own or not scheme.symmetric:
        zeros = take(own, f"{name}_zero_point", torch.int8, *grid)
    if f"{name}_g_idx" in own:
        g_idx = take(own, f"{name}_g_idx", torch.int32, k)

    def read_zeros() -> Tensor | None:
        if zeros is None:
            return None
        if zeros.dtype == torch.int32:  # packed down the rows
            return words.unpack_words(zeros.read_tensor().T, bits)[:, :n].T
        return zeros.read_tensor().view(torch.uint8) + (1 << (bits - 1))

    def read() -> QuantizedWeight:
        stored = codes.read_tensor()
        return words.from_unsigned(
            words.as_bytes(stored) if packed else words.flip_sign_bit(stored),
            _broadcast(scales.read_tensor(), n),
            None if (unsigned := read_zeros()) is None else _broadcast(unsigned, n),
            None if g_idx is None else g_idx.read_tensor(),
            bits=bits,
            group_size=scheme.group_size,
            in_features=k,
        )

    return Entry((n, k), None, read)


def _broadcast(values: Tensor, n: int) -> Tensor:
    return values.expand(n, 1) if values.dim() == 1 else values


def encode(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    """The tensors that stand for `name`, for a weight that `quantize` made."""
    tensors = {f"{name}_scale": weight.scales}
    if weight.format == "mxfp4":
        return tensors | {f"{name}_packed": weight.codes}
    bits = 4 if weight.format == "int4" else 8

    def unsigned(values: Tensor) -> Tensor:
        return values if bits == 4 else words.flip_sign_bit(values)

    tensors[f"{name}_packed"] = words.as_words(unsigned(weight.codes))
    tensors[f"{name}_shape"] = torch.tensor(weight.shape)
    if weight.zeros is not None:
        zeros = words.pack_words(unsigned(weight.zeros).T, bits)
        tensors[f"{name}_zero_point"] = zeros.T.contiguous()
    return tensors


def describe(scheme: Scheme, ignore: list[str]) -> dict[str, Any]:
    """The quantization_config for tensors from `encode`."""
    mxfp4 = scheme.format == "mxfp4"
    layout = "mxfp4-pack-quantized" if mxfp4 else "pack-quantized"
    weights = {
        "type": "float" if mxfp4 else "int",
        "num_bits": 8 if scheme.format == "int8" else 4,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        "symmetric": scheme.symmetric,
    }
    if mxfp4:
        weights["scale_dtype"] = "torch.uint8"
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": {"targets": ["Linear"], "format": layout, "weights": weights}},
        "ignore": ignore,
    }
