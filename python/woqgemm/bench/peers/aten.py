"""ATen's `_weight_int8pack_mm` and `_weight_int4pack_mm_for_cpu`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from woqgemm.bench.contender import Call, Rotation, fit
from woqgemm.bench.peers import Makers
from woqgemm.bench.settings import Settings
from woqgemm.core.nibbles import split_nibbles
from woqgemm.measuring.layer import Layer
from woqgemm.measuring.limits import copy_count
from woqgemm.measuring.timing import Unavailable

_INT4_GROUP_SIZES = (256, 128, 64, 32)


@dataclass(frozen=True)
class Operands:
    layer: Layer
    name: str
    op: Callable[[Tensor, Tensor, Tensor], Tensor]
    codes: Tensor
    scales: Tensor


def operands(layer: Layer) -> Operands:
    if layer.is_per_row_int8:
        # The vector kernel has no tail in K.
        layer = layer.padded(1, 16)
        scales = layer.scales.flatten().bfloat16()
        return Operands(layer, "int8pack_mm", torch._weight_int8pack_mm, layer.codes, scales)
    if layer.integer_bits != 4:
        raise Unavailable("it has only symmetric per-channel int8, and int4")
    group = next((g for g in _INT4_GROUP_SIZES if (layer.group_size or g) % g == 0), None)
    if group is None:
        raise Unavailable("its groups are multiples of 32")
    layer = layer.padded(16, group)
    scales, offsets = (layer.by_block(t, group).T for t in (layer.scales, layer.offsets()))
    return Operands(
        layer,
        f"int4pack_mm group {group}",
        lambda x, codes, scales: torch._weight_int4pack_mm_for_cpu(x, codes, group, scales),
        torch._convert_weight_to_int4pack_for_cpu(split_nibbles(layer.codes).int(), 1),
        torch.stack((scales, offsets), dim=2).bfloat16().contiguous(),
    )


class Aten:
    def __init__(self, layer: Layer, cold_bytes: int) -> None:
        self._operands = o = operands(layer)
        copies = copy_count(o.codes.nbytes + o.scales.nbytes, cold_bytes)
        self._rotation = Rotation((o.codes.clone(), o.scales.clone()) for _ in range(copies))

    def bind(self, x: Tensor, threads: int) -> Call:
        # Both operators are scalar for any other dtype.
        x, op = fit(x, self._operands.layer, torch.bfloat16), self._operands.op
        kernel = f"{self._operands.name}, {torch.backends.cpu.get_cpu_capability()}"
        return self._rotation.call(lambda weight: op(x, *weight), kernel)


def load(settings: Settings) -> tuple[None, Makers]:
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        raise Unavailable("torch runs its scalar kernels here")
    return None, {"aten": Aten}
