"""The costs that are reported apart from the products: packing, and a call from Python."""

import ctypes
import statistics
import time

import torch

from woqgemm.bench.results import Packing
from woqgemm.linear import woq_linear
from woqgemm.measuring.layer import Layer, random_layer, random_x
from woqgemm.measuring.limits import fresh_huge_pages
from woqgemm.measuring.timing import Timer, interleave, repeating


def measure_packing(layer: Layer, threads: int, rounds: int) -> Packing:
    weight = layer.weight()
    tensors = (layer.codes, layer.scales, layer.zeros)
    sources = [t.flatten().view(torch.uint8) for t in tensors if t is not None]

    def memcpy() -> torch.Tensor:
        copy = fresh_huge_pages(layer.nbytes)
        for part, source in zip(copy.split([len(s) for s in sources]), sources, strict=True):
            part.copy_(source)
        return copy

    # The allocator must have no touched memory to hand out: drop it, and free nothing meanwhile.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    kept = [weight.pack().data]
    packing = Packing(
        layer.format,
        layer.group_size,
        layer.n,
        layer.k,
        threads,
        layer.nbytes,
        kept[0].nbytes,
        [],
        [],
        layer.zeros is not None,
    )

    def pack() -> torch.Tensor:
        return weight.pack().data

    for _ in range(rounds):
        for samples, make in ((packing.pack, pack), (packing.memcpy, memcpy)):
            start = time.perf_counter()
            kept.append(make())
            samples.append(time.perf_counter() - start)
    return packing


def measure_call_overhead(
    format: str, group_size: int | None, dtype: torch.dtype, seconds: float
) -> dict[str, float]:
    layer = random_layer(format, group_size, 64, 64)
    x, in_place = random_x(1, 64, dtype), layer.weight()
    packed, dense = in_place.pack(), layer.values(slice(None), torch.float32).to(dtype)
    timers = {
        f"woq_linear, {format} packed": Timer(repeating(lambda: woq_linear(x, packed))),
        f"woq_linear, {format} in place": Timer(repeating(lambda: woq_linear(x, in_place))),
        "F.linear": Timer(repeating(lambda: torch.nn.functional.linear(x, dense))),
    }
    interleave(list(timers.values()), seconds, 3)
    return {name: statistics.median(timer.samples) for name, timer in timers.items()}
