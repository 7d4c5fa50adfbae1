"""Show the plan for a shape and the reason for each choice, on this or a described machine."""

import argparse
from dataclasses import replace
from typing import Any

from woqgemm.bench import settings
from woqgemm.cli import _problem_options as options
from woqgemm.tuning.problem import MACHINES, load_machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="+", metavar="SHAPE", help=options.SHAPES_HELP)
    options.add_problem_arguments(parser, "1, or the set's")
    parser.add_argument(
        "--machine",
        metavar="NAME",
        help=f"{', '.join(MACHINES)} or a JSON file; it gets a thread a core by default",
    )
    parser.add_argument(
        "--simulate", action="store_true", help="add a model of the schedule; nothing is timed"
    )


def _describe(simulation: dict[str, Any]) -> str:
    ours, plain = simulation["remapped"], simulation["round_robin"]
    return (
        f"simulation: load balance {ours['balance']:.0%}, "
        f"{ours['domain_bytes'] / 1024:.0f} KiB read by each domain, "
        f"{ours['remote_share']:.0%} of the weights from another node\n"
        f"  modelled, not measured; with tiles dealt to domains one by one, "
        f"{plain['domain_bytes'] / 1024:.0f} KiB and {plain['remote_share']:.0%}\n"
    )


def run(args: argparse.Namespace) -> int:
    machine = None if args.machine is None else load_machine(args.machine)
    shapes = [
        shape if text in settings.SHAPE_SETS else replace(shape, ms=(1,))
        for text in args.shapes
        for shape in settings.parse_shapes(text)
    ]

    import torch

    from woqgemm.tuning import native

    threads = torch.get_num_threads() if machine is None else 0
    problems = [p for shape in shapes for p in options.problems_of(args, shape, threads)]
    reports = []
    for problem in problems:
        report = f"== {problem}\n" if len(problems) > 1 else ""
        report += native.explain(problem, machine)
        if args.simulate:
            report += _describe(native.simulate(problem, machine))
        reports.append(report)
    print("\n".join(reports), end="")
    return 0
