"""`F.linear` on the dequantized weight: what one runs without quantization."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from woqgemm.bench.contender import Call, Rotation, torch_dtype
from woqgemm.bench.peers import Makers
from woqgemm.bench.settings import Settings
from woqgemm.measuring.layer import Layer
from woqgemm.measuring.limits import copy_count


class Dense:
    def __init__(self, dtype: torch.dtype, layer: Layer, cold_bytes: int) -> None:
        self._dtype = dtype
        weight = torch.empty(layer.n, layer.k, dtype=dtype)
        step = max(1, 2**18 // layer.k)  # so that the temporaries stay in the cache
        for rows in (slice(start, start + step) for start in range(0, layer.n, step)):
            weight[rows] = layer.values(rows, torch.float32)
        clones = (weight.clone() for _ in range(copy_count(weight.nbytes, cold_bytes) - 1))
        self._rotation = Rotation([weight, *clones])

    def bind(self, x: Tensor, threads: int) -> Call:
        return self._rotation.call(partial(linear, x.to(self._dtype)), "F.linear")


def load(settings: Settings) -> tuple[None, Makers]:
    # Without bf16 instructions, fp32 is the faster one for many rows.
    names = dict.fromkeys(("bf16", settings.dtype, "fp32"))
    return None, {f"dense-{name}": partial(Dense, torch_dtype(name)) for name in names}
