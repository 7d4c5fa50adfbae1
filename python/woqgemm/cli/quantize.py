"""Quantize a float checkpoint to a compressed-tensors folder that transformers can open."""

import argparse
import signal
import sys
from pathlib import Path

from woqgemm.cli._checkpoint_options import (
    add_checkpoint_arguments,
    plain_notices,
    quantization_options,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("int8", "int4", "mxfp4"),
        default="int8",
        help="default: int8",
    )


def run(args: argparse.Namespace) -> int:
    from woqgemm.checkpoints.load import require_extra

    require_extra()
    from woqgemm.checkpoints.source import Source
    from woqgemm.checkpoints.write import write_quantized

    # An exception removes the partial folder; the default action would leave it.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with plain_notices():
            source = Source(args.model, args.revision)
            scheme = write_quantized(source, args.out, args.format, **quantization_options(args))
    finally:
        signal.signal(signal.SIGTERM, previous)
    size = sum(path.stat().st_size for path in args.out.resolve().iterdir())
    groups = f"groups of {scheme.group_size}" if scheme.group_size else "a scale a row"
    print(f"wrote {args.out}: {scheme.format} with {groups}, {size / 1e6:.1f} MB")
    return 0
