"""Time the candidate plans for shapes or a model, and keep those that beat the default.

Weights are cold, and every candidate's result is checked. Processes that start later use the
table, through C++, eager and compiled calls alike.
"""

import argparse
import itertools
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woqgemm.bench import settings
from woqgemm.cli import _problem_options as options
from woqgemm.core.names import DTYPES
from woqgemm.tuning.problem import Problem
from woqgemm.tuning.table import Table

if TYPE_CHECKING:
    from woqgemm.tuning.search import Verdict

_ROWS = (1, 4, 16, 64)
_FEWEST_ROUNDS = 6  # in fewer, winning them all could still be luck


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shapes", nargs="*", metavar="SHAPE", help=options.SHAPES_HELP)
    add("--model", help="a hub name, a folder or a .gguf file, for the shapes of all its layers")
    options.add_problem_arguments(parser, "1,4,16,64, or the set's")
    add("--rounds", type=int, default=15, metavar="N", help="of each final (default: 15)")
    add("--probe", action="store_true", help="rank the engines by their peaks even on a known CPU")
    add("--dry-run", action="store_true", help="leave the table as it is")


def _model_problems(args: argparse.Namespace, threads: int) -> list[Problem]:
    import torch

    from woqgemm.hf.pretrained import from_pretrained
    from woqgemm.models import WoqLinear

    group_size: Any = "auto" if args.group_size is None else args.group_size or None
    model = from_pretrained(args.model, args.format, group_size=group_size)
    names = {getattr(torch, name): short for short, name in DTYPES.items()}
    return [
        replace(
            problem,
            format=layer.format,
            group_size=layer.group_size or 0,
            dtype=args.dtype or names[model.dtype],
        )
        for layer in model.modules()
        if isinstance(layer, WoqLinear)
        for problem in options.problems_of(
            args, settings.Shape(layer.out_features, layer.in_features, _ROWS), threads
        )
    ]


def _rank_engines(args: argparse.Namespace, host: dict[str, Any], table: Table) -> None:
    from woqgemm.tuning import search

    if search.is_ranked(host) and not args.probe:
        return
    peaks = search.measure_peaks(host["engines"])
    for engine, mflops in peaks.items():
        print(f"peak of {engine}: {mflops / 1000:.1f} GFLOP/s a core")
    if not peaks:
        print("no peak probes in this build (they need Xbyak): the built-in ranking stays")
    elif not args.dry_run:
        table.update(
            "peaks", [{"cpu": host["cpu"], "engine": e, "mflops": p} for e, p in peaks.items()]
        )


def _describe(problem: Problem, plans: list[dict[str, Any]], verdict: "Verdict") -> str:
    line = f"{problem!s:<30} {verdict.seconds * 1e6:>10.1f} us  {len(plans):>2} plans"
    if verdict.challenger is None:
        return line
    changes = [f"{k}={v}" for k, v in verdict.challenger.items() if v != plans[0][k]]
    outcome = "wins" if verdict.wins else "default stays"
    return f"{line}  {verdict.speedup:.3f}x with {' '.join(changes)}: {outcome}"


def run(args: argparse.Namespace) -> int:
    if not args.shapes and args.model is None:
        raise ValueError("give shapes, such as 4096x4096 or llama, or --model")
    if not _FEWEST_ROUNDS <= args.rounds <= 200:
        raise ValueError(f"--rounds is {args.rounds}; it must be from {_FEWEST_ROUNDS} to 200")
    shapes = [shape for text in args.shapes for shape in settings.parse_shapes(text)]

    import torch

    from woqgemm.measuring.limits import last_cache_bytes
    from woqgemm.tuning import native, search
    from woqgemm.tuning.trial import ColdWeights, Trial, WrongResult

    threads = torch.get_num_threads()
    problems = [p for shape in shapes for p in options.problems_of(args, shape, threads)]
    if args.model is not None:
        problems += _model_problems(args, threads)
    for problem in problems:
        native.candidates(problem)  # refuses a bad one before minutes are spent
    host = native.host()
    if not host["path"]:
        raise ValueError("there is no home folder for the table: set WOQGEMM_CACHE_DIR")
    table = Table(Path(host["path"]), host["version"])
    # torch's own operators would resize the pool of threads between the plans.
    torch.set_num_threads(args.threads or threads)
    saving = not args.dry_run and table.update("plans")
    print(f"{host['cpu']}, {min(torch.get_num_threads(), host['cpus'])} threads")
    _rank_engines(args, host, table)

    gains = []
    for shape, group in itertools.groupby(dict.fromkeys(problems), lambda p: replace(p, m=1)):
        weights = ColdWeights(shape, 2 * last_cache_bytes())
        for problem in group:
            found = native.candidates(problem)
            plans = found["plans"]
            trial = Trial(problem, weights)
            try:
                for plan in plans:
                    trial.check(plan)
            except WrongResult as error:
                print(f"woqgemm: error: {error}", file=sys.stderr)
                return 1
            verdict = search.search(trial, plans, args.rounds)
            print(_describe(problem, plans, verdict), flush=True)
            gains.append(verdict.speedup if verdict.wins else 1.0)
            entry = {
                "cpu": host["cpu"],
                "threads": found["threads"],
                "format": problem.format,
                "group_size": found["group_size"],
                "m": problem.m,
                "n": problem.n,
                "k": problem.k,
                "default_engine": plans[0]["engine"],
                "plan": verdict.challenger,
                "speedup": round(verdict.speedup, 3),
            }
            # An earlier winner that wins no more must go.
            change = {"add" if verdict.wins else "drop": [entry]}
            saving = saving and table.update("plans", **change)
        del weights

    winners = sum(gain > 1 for gain in gains)
    mean = statistics.geometric_mean(gains or [1.0])
    print(f"{winners} of {len(gains)} beat the default; tuned is {mean:.3f}x in geometric mean")
    print(f"saved in {table.path}" if saving else "the table was not saved")
    return 0
