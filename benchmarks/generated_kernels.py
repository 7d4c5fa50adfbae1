"""Times what generating code gains a layer: a fused store, and micro-kernels of its own.

Each is `x + silu(linear(x))` on cold weights. The first contender runs it eagerly, the second
compiled around the library's micro-kernels, and the third compiled with the layer's own.
"""

import argparse
import itertools
import statistics
import time
from unittest.mock import patch

import torch
import torch.nn.functional as F

import woqgemm
from woqgemm import ops
from woqgemm.inductor import backend, source
from woqgemm.measuring.limits import copy_count, last_cache_bytes
from woqgemm.measuring.timing import Timer, interleave, repeating

LAYERS = (("int8", None), ("int4", 128), ("int4", 32), ("q4_k", "auto"), ("q6_k", "auto"))


def compile_with(function, example, *, own):
    """The compiled graph without Dynamo's guards, and the seconds that compiling took."""
    graphs = []

    def keep(graph, inputs):
        graphs.append((backend(graph, inputs, options={"fx_graph_cache": False}), graph))
        return graphs[-1][0]

    torch._dynamo.reset()
    start = time.perf_counter()
    with patch.object(source, "pays_to_specialize", lambda *_: own):
        torch.compile(function, backend=keep, dynamic=False)(*example)
    return graphs[0][0], time.perf_counter() - start


def measure(format, group_size, size, rows, seconds):
    weight = woqgemm.quantize(torch.randn(size, size), format, group_size=group_size)
    packed = weight.pack()
    count = copy_count(packed.data.nbytes, 2 * last_cache_bytes())
    copies = itertools.cycle([weight.pack().data for _ in range(count)])
    layout = (format, packed.group_size or 0, size, size)

    def layer(x, data):
        return x + F.silu(ops.linear_packed(x, data, None, *layout))

    for m in rows:
        x = torch.randn(m, size).bfloat16()
        compiled = [compile_with(layer, (x, packed.data), own=own) for own in (False, True)]
        timers = [
            Timer(repeating(lambda call=call, x=x: call(x, next(copies))))
            for call in (layer, *(graph for graph, _ in compiled))
        ]
        interleave(timers, seconds, 9)
        gains = [
            statistics.median(a / b for a, b in zip(old.samples, new.samples, strict=True))
            for old, new in itertools.pairwise(timers)
        ]
        print(
            f"| {format}, {packed.group_size or 'row'} | {m} | {gains[0]:.3f} | {gains[1]:.3f} "
            f"| {compiled[0][1]:.1f}, {compiled[1][1]:.1f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048, help="N and K")
    parser.add_argument("-m", type=int, nargs="+", default=[1, 8, 256])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each line")
    args = parser.parse_args()
    print("| weight | M | fused over eager | own over prebuilt | compiling each, s |")
    with torch.no_grad():
        for format, group_size in LAYERS:
            measure(format, group_size, args.size, args.m, args.seconds)


if __name__ == "__main__":
    main()
