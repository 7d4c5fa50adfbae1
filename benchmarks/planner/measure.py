"""Measures the planner: scaling, split-K and what planning costs."""

import argparse
import ctypes
import itertools
import statistics
from dataclasses import replace
from pathlib import Path

import torch

from woqgemm.bench.settings import SHAPE_SETS, parse_shapes
from woqgemm.core.names import DEFAULT_GROUP_SIZES
from woqgemm.measuring.limits import Probes, fresh_huge_pages, last_cache_bytes
from woqgemm.measuring.timing import Timer, interleave
from woqgemm.tuning import native
from woqgemm.tuning.problem import MACHINES, Problem
from woqgemm.tuning.trial import ColdWeights, Trial

COLD_BYTES = 2 * last_cache_bytes()
SHIM = Path(__file__).parents[2] / "build/benchmarks/planner/libwoq_planner_shim.so"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def seconds(timer):
    return statistics.median(timer.samples)


def speedup(slow, fast):
    """The median over rounds, in each of which both were timed."""
    return statistics.median(a / b for a, b in zip(slow.samples, fast.samples, strict=True))


def cases(args, default_set, default_format):
    format = args.format or default_format
    for shape in (s for text in args.shapes or [default_set] for s in parse_shapes(text)):
        first = Problem(format, DEFAULT_GROUP_SIZES[format] or 0, 1, shape.n, shape.k)
        weights = ColdWeights(first, COLD_BYTES)
        for m in args.m or shape.ms:
            yield replace(first, m=m, threads=torch.get_num_threads()), weights


def default_plan(problem):
    return native.candidates(problem)["plans"][0]


def scaling(args):
    """One thread against all, beside how the machine's own limits scale in the same rounds."""
    threads, probes = torch.get_num_threads(), Probes(COLD_BYTES)
    reads = [probes.read(1), probes.read(threads)]
    columns = ("1 thread, µs", f"{threads}, µs", "speed-up", "of the peak probe")
    header("case", *columns, "share of read bandwidth", "split-K")
    for problem, weights in cases(args, "skinny", "int8"):
        problems = [replace(problem, threads=1), problem]
        plan = default_plan(problem)
        one, all_ = (Trial(p, weights).timer(default_plan(p)) for p in problems)
        peaks = [probes.peak(plan["engine"], count) for count in (1, threads)]
        read = Timer(reads[1].run)
        interleave([one, all_, *peaks, read], 0, args.rounds)
        times = (f"{seconds(timer) * 1e6:.1f}" for timer in (one, all_))
        ratios = (f"{speedup(*pair):.2f}" for pair in ((one, all_), peaks))
        share = weights.nbytes * speedup(read, all_)
        row(problem, *times, *ratios, f"{share:.0%}", "yes" if plan["split_k"] else "no")


def split_k(args):
    """Split-K forced off, and forced on for every tile."""
    header("case", "off, TFLOP/s", "GB/s", "on, TFLOP/s", "GB/s", "on ÷ off, time", "planner")
    for problem, weights in cases(args, "wide", "mxfp4"):
        plan, trial = default_plan(problem), Trial(problem, weights)
        off = trial.timer({**plan, "split_k": False})
        on = trial.timer(plan, split_every_tile=True)
        interleave([off, on], 0, args.rounds)
        flops = 2 * problem.m * problem.n * problem.k
        moved = weights.nbytes + 2 * problem.m * (problem.n + problem.k)
        rates = [
            text
            for time in (seconds(off), seconds(on))
            for text in (f"{flops / time / 1e12:.3f}", f"{moved / time / 1e9:.2f}")
        ]
        row(problem, *rates, f"{speedup(on, off):.3f}", "last wave" if plan["split_k"] else "off")


def reduction(args):
    """The outer reduction of 2,097,152 values, against the read probe."""
    count, threads = 1 << 21, torch.get_num_threads()
    reduce = ctypes.CDLL(str(SHIM)).woq_shim_reduce
    address, size, number = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
    reduce.argtypes = [address, number, size, address, ctypes.c_bool, number]
    rows = fresh_huge_pages(4 * count * 48 + COLD_BYTES).view(torch.float32).fill_(1)
    probe = Probes(COLD_BYTES).read(threads)

    def timer(starts, extent, to_bf16):
        def run(calls):
            for start in itertools.islice(starts, calls):
                parts, out = rows[start:].data_ptr(), rows[start + extent * count :].data_ptr()
                reduce(parts, extent, count, out, to_bf16, threads)
            return calls

        return Timer(run)

    header("extent", "fp32, ms", "GB/s", "of read bandwidth", "bf16, ms", "of it", "bf16 ÷ fp32")
    for extent in args.extent or range(2, 17):
        step = (extent + 1) * count
        starts = itertools.cycle(range(0, len(rows) - step + 1, step))
        fp32, bf16 = timer(starts, extent, False), timer(starts, extent, True)
        read = Timer(probe.run)
        interleave([fp32, bf16, read], 0, args.rounds)
        moved = {fp32: count * (4 * extent + 4), bf16: count * (4 * extent + 2)}
        times = [f"{seconds(t) * 1e3:.2f}" for t in moved]
        shares = [f"{moved[t] * speedup(read, t):.0%}" for t in moved]
        rate = f"{moved[fp32] / seconds(fp32) / 1e9:.1f}"
        row(extent, times[0], rate, shares[0], times[1], shares[1], f"{speedup(bf16, fp32):.2f}")
        rows.fill_(1)


def overhead(args):
    """The time that planning adds to a call from C++."""
    shim, size = ctypes.CDLL(str(SHIM)), ctypes.c_int64

    def timer(function, *operands):
        def run(calls):
            function(*operands, size(1000 * calls))
            return 1000 * calls

        return Timer(run)

    timers = {
        "a whole call, M=1, 64x64": timer(shim.woq_shim_call, size(64)),
        "a plan that the thread remembers": timer(shim.woq_shim_plan, size(64), False),
        "a new plan, 64x64": timer(shim.woq_shim_plan, size(64), True),
        "a new plan, 576x576": timer(shim.woq_shim_plan, size(576), True),
    }
    interleave(list(timers.values()), 0, args.rounds)
    header("what", "ns")
    for name, measured in timers.items():
        row(name, f"{seconds(measured) * 1e9:.0f}")


def simulation(args):
    """A model of the schedule on described machines. Nothing is run or timed."""
    format = args.format or "int8"
    columns = ("load balance, mean", "least", "threads, mean", "bytes a domain ÷ round robin")
    header("machine", "set", *columns, "remote weights", "round robin")
    for (name, machine), (title, shapes) in itertools.product(MACHINES.items(), SHAPE_SETS.items()):
        results = [
            native.simulate(Problem(format, DEFAULT_GROUP_SIZES[format] or 0, m, s.n, s.k), machine)
            for s in shapes
            for m in s.ms
        ]
        ours, plain = ([r[way] for r in results] for way in ("remapped", "round_robin"))
        balances = [r["balance"] for r in ours]
        saved = [a["domain_bytes"] / b["domain_bytes"] for a, b in zip(ours, plain, strict=True)]
        row(
            name,
            title,
            f"{statistics.mean(balances):.1%}",
            f"{min(balances):.1%}",
            f"{statistics.mean(r['plan']['threads'] for r in results):.0f}",
            f"{statistics.geometric_mean(saved):.2f} ({min(saved):.2f} to {max(saved):.2f})",
            *(f"{statistics.mean(r['remote_share'] for r in rs):.0%}" for rs in (ours, plain)),
        )


def main():
    topics = {f.__name__: f for f in (scaling, split_k, reduction, overhead, simulation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topic", choices=topics)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help="NxK or the name of a set")
    parser.add_argument("-m", type=int, action="append", help="rows; may be repeated")
    parser.add_argument("--extent", type=int, action="append", choices=range(2, 17), metavar="N")
    parser.add_argument("--format", choices=DEFAULT_GROUP_SIZES)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    topics[args.topic](args)


if __name__ == "__main__":
    main()
