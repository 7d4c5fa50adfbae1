"""The arguments that `tune` and `explain` share."""

import argparse
from collections.abc import Iterable

from woqgemm.bench import settings
from woqgemm.core.names import DEFAULT_GROUP_SIZES, DTYPES, PRECISIONS
from woqgemm.tuning.problem import Problem

SHAPES_HELP = f"NxK, such as 4096x4096, or a set: {', '.join(settings.SHAPE_SETS)}"


def add_problem_arguments(parser: argparse.ArgumentParser, default_rows: str) -> None:
    add = parser.add_argument
    add("-m", "--m", metavar="LIST", help=f"rows of x, as in 1-4,16 (default: {default_rows})")
    add("--format", choices=DEFAULT_GROUP_SIZES, help="default: int8")
    add("--group-size", type=int, metavar="N", help="0 is a whole row (default: the format's)")
    add("--dtype", choices=DTYPES, help="of x and y (default: bf16)")
    add("--precision", choices=PRECISIONS, default="auto")
    add("--batch-invariant", action="store_true", help="keep one engine for all M")
    add("--threads", type=int, metavar="N", help="default: torch's count")


def rows_of(args: argparse.Namespace, default: Iterable[int]) -> list[int]:
    return settings.parse_counts(args.m) if args.m else list(default)


def problems_of(args: argparse.Namespace, shape: settings.Shape, threads: int) -> list[Problem]:
    """One for each M. `threads` stands where the arguments give no count."""
    if args.threads is not None and args.threads < 1:
        raise ValueError(f"--threads is {args.threads}; it must be at least 1")
    format = args.format or "int8"
    usual = DEFAULT_GROUP_SIZES[format] or 0
    group_size = usual if args.group_size is None else args.group_size
    options = (args.dtype or "bf16", args.precision, args.batch_invariant, args.threads or threads)
    return [
        Problem(format, group_size, m, shape.n, shape.k, *options) for m in rows_of(args, shape.ms)
    ]
