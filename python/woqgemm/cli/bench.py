"""Time woqgemm against other libraries and the machine's limits.

Exits with 1 if a result is wrong, or if --compare finds a shape that got slower.
"""

import argparse
import ctypes
import math
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from woqgemm.bench import compare, results, settings, table
from woqgemm.bench.model.shapes import SHAPES
from woqgemm.codegen.formats import FORMATS
from woqgemm.core.names import DEFAULT_GROUP_SIZES, DTYPES, PRECISIONS


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse would hide a ValueError's message."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _list_of(choices: Collection[str], default: str) -> dict[str, Any]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(name.strip() for name in text.split(",")))
        for name in names:
            if name not in choices:
                raise ValueError(f"{name!r} is not one of {', '.join(choices)}")
        return names

    text = f"any of {','.join(choices)} (default: {default})"
    return {"type": _checked(parse), "default": default, "metavar": "LIST", "help": text}


@_checked
def _amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(f"{text} is not a finite number from 0 up")
    return float(text)


@_checked
def _group_size(text: str) -> int:
    if text != "channel" and not (text.isdecimal() and int(text) and int(text) % 16 == 0):
        raise ValueError(f"{text!r} is neither a positive multiple of 16 nor 'channel'")
    return 0 if text == "channel" else int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    counts = _checked(settings.parse_counts)
    add = parser.add_argument_group("what to time (a LIST has commas, as in 1,2)").add_argument
    add(
        "shapes",
        nargs="*",
        type=_checked(settings.parse_shapes),
        metavar="SHAPE",
        help=f"NxK, or a set: {', '.join(settings.SHAPE_SETS)} (default: 4096x4096)",
    )
    add("-m", type=counts, metavar="LIST", help="rows of x, as in 1-8,64 (default: the set's)")
    add("--format", **_list_of(DEFAULT_GROUP_SIZES, "int8"))
    add("--group-size", type=_group_size, metavar="G", help="or 'channel' (default: the format's)")
    add("--zeros", action="store_true", help="give each group of integers a zero point")
    add("--dtype", choices=DTYPES, help="of x and y (default: bf16)")
    add("--precision", **_list_of(PRECISIONS, "auto"))
    add("--layout", **_list_of(settings.LAYOUTS, "packed"))
    add("--x", **_list_of(settings.X_SOURCES, "random"))
    add(
        "--capture-from",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        metavar="MODEL",
        help="whose down_proj gives the captured x (default: %(default)s)",
    )
    add("--threads", type=counts, metavar="LIST", help="thread counts (default: torch's)")
    add("--peers", **_list_of(("all", "none", *settings.PEERS), "all"))
    add(
        "--peers-dir",
        type=Path,
        default=os.environ.get("WOQGEMM_PEERS_DIR", ".deps/peers"),
        metavar="DIR",
        help="where `make peers` left its libraries (default: $WOQGEMM_PEERS_DIR or .deps/peers)",
    )

    parser.set_defaults(format=None, precision=None)  # a whole model has defaults of its own

    add = parser.add_argument_group("torch.compile, in place of the above").add_argument
    add(
        "--decoder-layer",
        type=Path,
        metavar="DIR",
        help="compile a Llama-3.2-1B layer into DIR, and time it against stock Inductor (-m 1,128)",
    )

    add = parser.add_argument_group(
        "a whole model, in place of shapes",
        "It is loaded with only those of --format, --dtype and --precision that are given.",
    ).add_argument
    add("--model", metavar="NAME", help=f"a hub name, a folder, a GGUF, or: {', '.join(SHAPES)}")
    add("--layers", type=int, metavar="N", help="of a seeded model (default: all)")
    add("--save", type=Path, metavar="FILE", help="time nothing: write a seeded model's GGUF file")
    add("--compile", action="store_true", help="also time the model with compile=True")
    add("--prompt-tokens", type=int, metavar="N", help="default: 512, or 64 for an encoder")
    add("--clients", type=int, metavar="N", help="time `woqgemm serve` with 1 client and with N")
    add("--ranks", type=int, metavar="N", help="also time N ranks that share the model and threads")

    add = parser.add_argument_group("how long").add_argument
    add("--budget", type=_amount, metavar="SECONDS", help="for the run (default: 0.5 a case)")
    add("--min-rounds", type=int, default=3, metavar="N", help="whatever the budget (default: 3)")
    add("--keep-slow", action="store_true", help="go on timing peers that are far behind")
    add(
        "--cold-mib",
        type=_amount,
        metavar="MIB",
        help="of weight copies to rotate; 0 times a hot cache (default: twice the last cache)",
    )

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="save the samples, after every case")
    add("--plot", type=Path, metavar="DIR", help="draw speed against M, and a roofline")
    add("--compare", type=Path, metavar="OLD", help="name what got slower than in this JSON file")
    add("--load", type=Path, nargs="+", metavar="FILE", help="time nothing: read these JSON files")
    add("--summary", action="store_true", help="print no table for each case")


def _settings(args: argparse.Namespace, default_threads: int) -> settings.Settings:
    shapes = [s for group in args.shapes or [settings.parse_shapes("4096x4096")] for s in group]
    if args.m:
        shapes = [replace(shape, ms=tuple(args.m)) for shape in shapes]
    formats = {name: DEFAULT_GROUP_SIZES[name] for name in args.format or ["int8"]}
    for name, row in ((name, FORMATS[name]) for name in formats):
        if row.group_size and args.group_size not in (None, row.group_size):
            raise ValueError(
                f"{name} has groups of {row.group_size}: leave out --group-size, or time it apart"
            )
        if args.zeros and not row.takes_zeros:
            raise ValueError(f"{name} has no zero points: leave out --zeros, or time it apart")
    if args.group_size is not None:
        formats = dict.fromkeys(formats, args.group_size or None)
    return settings.Settings(
        shapes=list(dict.fromkeys(shapes)),
        formats=formats,
        zeros=args.zeros,
        dtype=args.dtype or "bf16",
        precisions=args.precision or ["auto"],
        layouts=args.layout,
        x_sources=args.x,
        threads=args.threads or [default_threads],
        peers=[peer for peer in settings.PEERS if {peer, "all"} & set(args.peers)],
        peers_dir=args.peers_dir,
        capture_model=args.capture_from,
        budget=args.budget,
        min_rounds=args.min_rounds,
        keep_slow=args.keep_slow,
        cold_bytes=None if args.cold_mib is None else int(args.cold_mib * 2**20),
    )


def _prefer_the_peers_cpp_library(args: argparse.Namespace) -> None:
    """oneDNN may need a newer one than numpy and torch would load, and a process gets only one."""
    newer = args.peers_dir / "libstdc++.so.6"
    if {"all", "onednn"} & set(args.peers) and newer.exists() and "numpy" not in sys.modules:
        ctypes.CDLL(str(newer.resolve()))


def _measure(args: argparse.Namespace) -> results.Report:
    try:
        from tqdm import tqdm
    except ImportError as error:
        raise ImportError(f"{error}; install woqgemm with its `bench` extra") from None
    import torch

    from woqgemm.bench.session import Session

    chosen = _settings(args, torch.get_num_threads())
    session = Session(chosen)
    print(table.header(session.report), flush=True)
    with tqdm(total=session.case_count, unit="case", leave=False, disable=None) as bar:
        for case in session.run():
            if not args.summary:
                bar.write(table.case_table(case))
                sys.stdout.flush()
            bar.set_description(case.label, refresh=False)
            bar.update()
            if args.json:
                results.save(session.report, args.json)
    return session.report


def _load(args: argparse.Namespace) -> results.Report:
    report = results.merge([results.load(path) for path in args.load])
    print(table.header(report))
    for case in [] if args.summary else report.cases:
        print(table.case_table(case))
    return report


def _time_decoder_layer(args: argparse.Namespace) -> int:
    if args.shapes or args.threads or args.json or args.plot or args.compare or args.load:
        raise ValueError("--decoder-layer takes only -m, --budget and --min-rounds")
    from woqgemm.bench import decoder_layer, llama_layer

    seconds = 12 if args.budget is None else args.budget
    sizes, ms = llama_layer.Sizes(), args.m or [1, 128]
    return decoder_layer.run(args.decoder_layer, sizes, ms, seconds, args.min_rounds)


def _time_model(args: argparse.Namespace) -> int:
    for name in (
        "shapes",
        "m",
        "zeros",
        "budget",
        "json",
        "plot",
        "compare",
        "load",
        "decoder_layer",
    ):
        if getattr(args, name):
            raise ValueError(f"--model cannot be combined with {name.replace('_', '-')}")
    from woqgemm.bench.model import command

    return command.run(args)


def run(args: argparse.Namespace) -> int:
    _prefer_the_peers_cpp_library(args)
    # Whatever can be refused is refused before minutes are spent.
    if args.min_rounds < 1:
        raise ValueError(f"--min-rounds is {args.min_rounds}; it must be 1 or more")
    if args.model is not None:
        return _time_model(args)
    if args.compile or {args.layers, args.save, args.prompt_tokens, args.clients, args.ranks} - {
        None
    }:
        raise ValueError(
            "--layers, --save, --compile, --prompt-tokens, --clients and --ranks need --model"
        )
    if args.decoder_layer:
        return _time_decoder_layer(args)
    old = results.load(args.compare) if args.compare else None
    if args.json:
        if args.json.is_dir():
            raise ValueError(f"--json {args.json} is a folder; it must name a file")
        args.json.parent.mkdir(parents=True, exist_ok=True)
    if args.plot:
        from woqgemm.bench import plots

        args.plot.mkdir(parents=True, exist_ok=True)

    report = _load(args) if args.load else _measure(args)
    if args.json:
        results.save(report, args.json)
    print(table.summary(report))
    if args.plot:
        print("", *(f"Drew {path}" for path in plots.draw(report, args.plot)), sep="\n")
    failed = any(case.wrong for case in report.cases)
    if old is not None:
        changes = compare.changes(old, report)
        print("\n" + compare.describe(changes))
        failed |= any(change.is_regression for change in changes)
    return int(failed)
