"""How a call's time and memory grow with ten times the M, N or K, and memory in a long run."""

import multiprocessing
import random
import re
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import woqgemm
from woqgemm.bench.contender import Call
from woqgemm.bench.ours import Ours
from woqgemm.bench.results import ratios
from woqgemm.inductor import backend
from woqgemm.measuring.layer import random_layer, random_x
from woqgemm.measuring.limits import last_cache_bytes
from woqgemm.measuring.timing import Timer, interleave
from woqgemm.models.heap import release_free_memory

Weight = tuple[str, int | None, str]  # format, group size, layout

SIDE = 4096
WEIGHTS = [("int8", None, "packed"), ("int4", 128, "packed"), ("int8", None, "nk")]


def mebibytes(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """This one's heap has free blocks that would hide an allocation."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def bind(weight: Weight, m: int, n: int, k: int, cold_bytes: int = 0) -> Call:
    format, group_size, layout = weight
    copies = Ours(random_layer(format, group_size, n, k), layout, cold_bytes)
    return copies.bind(random_x(m, k, torch.bfloat16), "auto")


def peak_growth(weight: Weight, m: int, n: int, k: int) -> float:
    """Of a process's first large call: y and the scratch memory."""
    bind(weight, 16, 256, 256).run(1)  # loads the code and starts the threads
    call = bind(weight, m, n, k)
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = mebibytes("VmRSS")
    call.run(1)
    return mebibytes("VmHWM") - before


def tenfold_row(weight: Weight, m: int) -> str:
    shapes = [(m, SIDE, SIDE), (10 * m, SIDE, SIDE), (m, 10 * SIDE, SIDE), (m, SIDE, 10 * SIDE)]
    timers = [Timer(bind(weight, *shape, 2 * last_cache_bytes()).run) for shape in shapes]
    interleave(timers, seconds=3, min_rounds=5)
    times = [f"{statistics.median(ratios(t.samples, timers[0].samples)):.1f}×" for t in timers[1:]]
    memory = [f"{in_a_new_process(peak_growth, weight, *shape):.1f}" for shape in shapes]
    cells = [
        f"{weight[0]}, {weight[2]}",
        str(m),
        ", ".join(times),
        memory[0],
        ", ".join(memory[1:]),
    ]
    return f"| {' | '.join(cells)} |"


def long_run(compile: bool) -> str:
    layer: Callable[[torch.Tensor], torch.Tensor]
    layer = woqgemm.WoqLinear(random_layer("int4", 128, 256, 256).weight())
    if compile:
        layer = torch.compile(layer, backend=backend, dynamic=True)
    x, rng, sizes = random_x(512, 256, torch.bfloat16), random.Random(0), []
    for _ in range(5):
        for _ in range(20_000):
            layer(x[: rng.randint(1, len(x))])
        sizes.append(f"{mebibytes('VmRSS'):.1f}")
    return ", ".join(sizes)


def main() -> None:
    print(
        "| Weight | M | Time at 10 × M, N, K | MiB | MiB at 10 × M, N, K |\n|---|---|---|---|---|"
    )
    for weight in WEIGHTS:
        for m in (1, 256):
            print(tenfold_row(weight, m), flush=True)
    print("\nResident MiB after every 20,000 calls, with M drawn from 1 to 512:")
    print("eager:", in_a_new_process(long_run, False))
    print("compiled:", in_a_new_process(long_run, True))


if __name__ == "__main__":
    main()
