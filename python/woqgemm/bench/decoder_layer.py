"""Times the backend against stock Inductor on one decoder layer: compiling it, and running it.

Each contender compiles in a process of its own, with an empty cache. This process then starts
from those caches, which shows what a warm start compiles, and times the contenders in turn.
"""

import dataclasses
import functools
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters
from torch._inductor import config

from woqgemm.bench import table
from woqgemm.bench.llama_layer import LlamaLayer, Sizes
from woqgemm.bench.results import ratios, spread
from woqgemm.inductor import backend
from woqgemm.measuring.limits import last_cache_bytes
from woqgemm.measuring.timing import Timer, interleave

# The first compilation on a machine probes the compiler and builds a precompiled header.
_START_UP = "start-up"
_STOCK = "inductor, max-autotune, frozen"
# The arguments of torch.compile, and whether weights are frozen.
_CONTENDERS: dict[str, tuple[dict[str, Any], bool]] = {
    _STOCK: ({"mode": "max-autotune"}, True),
    "woqgemm, frozen": ({"backend": backend}, True),
    "woqgemm, in place": ({"backend": backend}, False),
}
_MAX_ERROR = 1e-2  # relative L2: a few roundings to bf16


@dataclass(frozen=True)
class _Cost:
    wall: float
    cpu: float  # of this process and the compilers that it waited for


def _cost_of(action: Callable[[], object]) -> _Cost:
    def clocks() -> tuple[float, float]:
        users = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        return time.perf_counter(), sum(sum(resource.getrusage(user)[:2]) for user in users)

    before = clocks()
    action()
    return _Cost(*(end - start for start, end in zip(before, clocks(), strict=True)))


def _compiled(name: str, layer: LlamaLayer, ms: Sequence[int]) -> Callable[..., Any]:
    """With a graph for each M: a fixed M is what stock Inductor's template does best."""
    options, frozen = _CONTENDERS[name]
    function: Callable[..., Any] = torch.compile(layer, dynamic=False, fullgraph=True, **options)
    with config.patch(freezing=frozen), torch._dynamo.config.patch(recompile_limit=1024):
        for m in ms:
            function(*layer.inputs(m))
    return function


@torch.no_grad()
def _compile_cold(name: str, sizes: Sizes, ms: Sequence[int], result: Path) -> None:
    cost = _cost_of(lambda: torch.compile(lambda x: x.sin() + 1)(torch.ones(64)))
    if name != _START_UP:
        layer = LlamaLayer(sizes)
        cost = _cost_of(lambda: _compiled(name, layer, ms))
    templates = counters["inductor"]["cpp_templated_kernel_counter"]
    result.write_text(json.dumps({**vars(cost), "templates": templates}))


def _cold_cost(name: str, sizes: Sizes, ms: Sequence[int], folder: Path) -> dict[str, float]:
    """A contender's cache starts with nothing but what the start-up left, in folder 0 beside it."""
    result = folder.with_suffix(".json")
    if not result.exists():
        if folder.exists():
            raise ValueError(f"{folder} holds an unfinished compilation; delete it")
        if name == _START_UP:
            folder.mkdir(parents=True)
        else:
            shutil.copytree(folder.with_name("0"), folder)
        # Inductor keeps precompiled headers in the temporary folder, whatever its cache is.
        folders = {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TMPDIR": str(folder.parent)}
        request = json.dumps([name, dataclasses.astuple(sizes), list(ms), str(result)])
        command = [sys.executable, "-m", __name__, request]
        done = subprocess.run(command, env=os.environ | folders, capture_output=True, text=True)
        if done.returncode:
            shutil.rmtree(folder)
            raise OSError(f"{name} did not compile:\n{done.stderr[-2000:]}")
    cost: dict[str, float] = json.loads(result.read_text())
    return cost


class _ColdTimer(Timer):
    """Reads through the caches before each call, as the other layers of a model would."""

    def __init__(self, call: Callable[[], object], filler: torch.Tensor) -> None:
        super().__init__(lambda count: 0)  # the sweep is the warm-up: it leaves the threads awake
        self._call, self._filler = call, filler

    def _time(self, count: int) -> tuple[float, float]:
        seconds = 0.0
        for _ in range(count):
            self._filler.sum()
            start = time.perf_counter()
            self._call()
            seconds += time.perf_counter() - start
        return seconds, count


def _compile_table(
    start_up: float, costs: dict[str, dict[str, float]], rebuilt: dict[str, int]
) -> list[str]:
    rows: list[Sequence[str]]
    rows = [("", "wall", "CPU", "of stock's", "with start-up", "templates", "built when warm")]
    stock = costs[_STOCK]["cpu"]
    for name, cost in costs.items():
        shares = (cost["cpu"] / stock, (cost["cpu"] + start_up) / (stock + start_up))
        times = (f"{cost[clock]:.1f} s" for clock in ("wall", "cpu"))
        counts = (str(cost["templates"]), str(rebuilt[name]))
        rows.append((name, *times, *(f"{share:.2f}" for share in shares), *counts))
    title = f"Cold compilation of all the graphs, after Inductor's start-up of {start_up:.1f} s CPU"
    return [title, *table.grid(rows)]


def _race(
    layer: LlamaLayer, functions: dict[str, Callable[..., Any]], m: int, seconds: float, rounds: int
) -> bool:
    """Prints the table for one M. Returns whether every result was right."""
    inputs = layer.inputs(m)
    expected = layer(*(t.double() for t in inputs))[0]
    filler = torch.ones(2 * last_cache_bytes() // 4)
    timers = {
        name: _ColdTimer(functools.partial(f, *inputs), filler) for name, f in functions.items()
    }
    interleave(list(timers.values()), seconds, rounds)
    rows, right = [("", "time", "spread", "speed-up", "error")], True
    for name, timer in timers.items():
        error = float((functions[name](*inputs)[0] - expected).norm() / expected.norm())
        right &= error <= _MAX_ERROR
        rows.append(
            (
                name,
                table.duration(statistics.median(timer.samples)),
                f"{spread(timer.samples):.0%}",
                f"{statistics.median(ratios(timers[_STOCK].samples, timer.samples)):.2f}x",
                f"{error:.1e}" + ("" if error <= _MAX_ERROR else " WRONG"),
            )
        )
    print(f"\nM = {m}, {len(timer.samples)} rounds", *table.grid(rows), sep="\n", flush=True)
    return right


@torch.no_grad()
def run(cache: Path, sizes: Sizes, ms: Sequence[int], seconds: float, min_rounds: int) -> int:
    """`cache` keeps the compilations and their times, so that a second run only times the layer."""
    threads = torch.get_num_threads()
    print(f"One int8 decoder layer, bf16, {threads} threads, torch {torch.__version__}: {sizes}")
    case = "-".join(map(str, (*dataclasses.astuple(sizes), "m", *ms, "threads", threads)))
    folders = {name: cache.resolve() / case / str(i) for i, name in enumerate(_CONTENDERS, 1)}
    start_up = _cold_cost(_START_UP, sizes, ms, cache.resolve() / case / "0")["cpu"]
    costs = {name: _cold_cost(name, sizes, ms, folder) for name, folder in folders.items()}
    layer, functions, rebuilt = LlamaLayer(sizes), {}, {}
    for name, folder in folders.items():
        before = set(folder.rglob("*.so"))
        with patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder)):
            functions[name] = _compiled(name, layer, ms)
        rebuilt[name] = len(set(folder.rglob("*.so")) - before)
    print("", *_compile_table(start_up, costs, rebuilt), sep="\n", flush=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        results = [_race(layer, functions, m, seconds / len(ms), min_rounds) for m in ms]
    return int(not all(results))


if __name__ == "__main__":
    _name, _sizes, _ms, _result = json.loads(sys.argv[1])
    _compile_cold(_name, Sizes(*_sizes), _ms, Path(_result))
