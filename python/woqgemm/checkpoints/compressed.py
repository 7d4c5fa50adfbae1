"""compressed-tensors: integer, FP8, MXFP4 and NVFP4 weights, and writing int8, int4 and MXFP4."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from woqgemm.blocks import join_blocks
from woqgemm.checkpoints import fp8, words
from woqgemm.checkpoints.entries import (
    Entry,
    drop_activation_scales,
    layers_with,
    take,
    warn_of_activations,
)
from woqgemm.checkpoints.settings import Settings
from woqgemm.codegen.formats import FORMATS
from woqgemm.core.errors import naming
from woqgemm.core.nibbles import split_nibbles
from woqgemm.weights import QuantizedWeight

_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"),
)
_FORMATS = ("fp8", *(f"int{bits}" for bits in words.BITS))
_PARTS = ("", "_packed", "_scale", "_global_scale", "_shape", "_zero_point", "_g_idx")


@dataclass(frozen=True)
class Scheme:
    format: str
    group_size: int | None
    symmetric: bool
    per_tensor: bool = False
    tile_rows: int = 1  # that share each scale


def read_compressed(entries: dict[str, Entry], settings: Settings) -> None:
    layers = layers_with(entries, ".weight_scale")
    with naming(f"{layers[0]}.weight_scale" if layers else "config.json"):
        schemes = _schemes(settings)
        if layers and not schemes:
            raise ValueError(f"{settings.where}.config_groups does not quantize any weights")
    drop_activation_scales(entries)
    for layer in layers:
        names = [f"{layer}.weight{part}" for part in _PARTS]
        own = {name: entries.pop(name) for name in names if name in entries}
        with naming(f"{layer}.weight"):
            entries[f"{layer}.weight"] = _fitting_layer(own, f"{layer}.weight", schemes)


def _schemes(settings: Settings) -> list[Scheme]:
    if settings.values.get("transform_config"):
        raise ValueError("weights rotated by a transform_config are not supported")
    settings.refuse_other_than({"moe_sparsity_config": ({},)})
    if settings.has("kv_cache_scheme"):
        warn_of_activations()
    if settings.values.get("sparsity_config"):
        sparsity = settings.section("sparsity_config").word("format", default="dense")
        if sparsity != "dense":
            raise ValueError(f"the sparse layout {sparsity!r} is not supported")
    schemes = []
    groups = settings.section("config_groups")
    for group in map(groups.section, groups.values):
        if group.has("input_activations", "output_activations"):
            warn_of_activations()
        if not group.has("weights"):
            continue
        layout = group.word("format") if group.has("format") else settings.word("format")
        if layout not in _LAYOUTS:
            raise ValueError(f"the layout {layout!r} is not supported; {', '.join(_LAYOUTS)} are")
        schemes.append(_scheme(group.section("weights")))
    return list(dict.fromkeys(schemes))


def _scheme(weights: Settings) -> Scheme:
    kind, bits = weights.word("type", default="int"), weights.integer("num_bits", default=8)
    size = weights.integer("group_size", default=0)
    inferred = "group" if size > 0 else "channel" if size == -1 else "tensor"
    strategy = weights.word("strategy", default=inferred)
    symmetric = weights.flag("symmetric", default=True)
    weights.refuse_other_than({"sub_block_structure": (), "scale_block_structure": ()})
    if kind == "float" and not symmetric:
        raise ValueError(f"{weights.where} gives floats zero points, which is not supported")
    if (kind, bits, strategy, size) == ("float", 4, "group", 32):
        return Scheme("mxfp4", 32, symmetric=True)
    if (kind, bits, strategy, size) == ("float", 4, "tensor_group", 16):
        return Scheme("nvfp4", 16, symmetric=True)
    if (kind, bits, strategy) == ("float", 8, "block"):
        rows, columns = fp8.tile_size(weights, "block_structure")
        return Scheme("fp8", columns, symmetric=True, tile_rows=rows)
    format = "fp8" if (kind, bits) == ("float", 8) else f"{kind}{bits}"
    if format not in _FORMATS or strategy not in ("tensor", "channel", "group"):
        raise ValueError(
            f"{kind}{bits} weights with a scale a {strategy} are not supported; "
            f"{', '.join(_FORMATS)} with a scale a tensor, channel or group are, FP8 in tiles, "
            "MXFP4 and NVFP4"
        )
    if strategy == "group" and size <= 0:
        raise ValueError(f"{weights.where} has a scale a group, but no positive group_size")
    group_size = size if strategy == "group" else None
    return Scheme(format, group_size, symmetric, per_tensor=strategy == "tensor")


def _fitting_layer(own: dict[str, Entry], name: str, schemes: list[Scheme]) -> Entry:
    """A layer's tensors show which scheme is its own, without running the config's regexes."""
    fitting, errors = {}, []
    for scheme in schemes:
        try:
            rest = dict(own)
            entry = _FLOAT_READERS.get(scheme.format, _integer_layer)(rest, name, scheme)
            if unused := rest.keys() - {f"{name}_shape"}:
                raise ValueError(f"{min(unused)} has no meaning for {scheme.format}")
            # Unpacked codes fill a byte whatever their range, so their bits make no difference.
            format = "bytes" if name in own else scheme.format
            fitting[format, scheme.group_size, scheme.tile_rows] = entry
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


def _nvfp4_layer(own: dict[str, Entry], name: str, scheme: Scheme) -> Entry:
    scales = take(own, f"{name}_scale", torch.float8_e4m3fn, -1, -1)
    n, k = scales.shape[0], scales.shape[1] * 16
    codes = take(own, f"{name}_packed", torch.uint8, n, k // 2)
    divisor = fp8.take_scales(own, f"{name}_global_scale", (1, 1))

    def read() -> QuantizedWeight:
        nibbles = split_nibbles(codes.read_tensor())
        blocks = join_blocks("nvfp4", nibbles, sub_scales=scales.read_tensor())
        return QuantizedWeight(blocks, 1 / divisor().float().reshape(()), "nvfp4", in_features=k)

    return Entry((n, k), None, read)


def _fp8_layer(own: dict[str, Entry], name: str, scheme: Scheme) -> Entry:
    zeros = own.pop(f"{name}_zero_point", None)  # older releases stored their zeros
    if zeros is not None and bool(zeros.read_tensor().float().any()):
        raise ValueError(f"{name}_zero_point is not 0, which is not supported for floats")
    rows = None if scheme.per_tensor else scheme.tile_rows
    return fp8.layer(own, name, f"{name}_scale", rows, scheme.group_size)


_FLOAT_READERS = {"mxfp4": _mxfp4_layer, "nvfp4": _nvfp4_layer, "fp8": _fp8_layer}


def _integer_layer(own: dict[str, Entry], name: str, scheme: Scheme) -> Entry:
    packed = name not in own
    bits = FORMATS[scheme.format].bits if packed else 8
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
