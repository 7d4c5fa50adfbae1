"""Quantize a checkpoint and save it, with its tokenizer and other side files."""

import argparse
import signal
import sys
from pathlib import Path

from woqgemm.cli._checkpoint_options import (
    add_checkpoint_arguments,
    plain_notices,
    quantization_options,
)
from woqgemm.core.names import DEFAULT_GROUP_SIZES, RECIPE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=(RECIPE, *DEFAULT_GROUP_SIZES),
        metavar="FORMAT",
        help="one of %(choices)s; by default a quantized checkpoint's own, or else int8",
    )
    parser.add_argument(
        "--export",
        type=str.lower,
        choices=("compressed-tensors",),
        help="write for other runtimes, in int8, int4 or mxfp4",
    )


def run(args: argparse.Namespace) -> int:
    from woqgemm.checkpoints import require_extra

    require_extra()
    from woqgemm.checkpoints.source import Source
    from woqgemm.hf.folders import export_folder, write_folder

    # An exception removes the partial folder; the default action would leave it.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with plain_notices():
            source = Source(args.model, args.revision)
            write = export_folder if args.export else write_folder
            written = write(source, args.out, args.format, **quantization_options(args))
    finally:
        signal.signal(signal.SIGTERM, previous)
    size = sum(path.stat().st_size for path in args.out.rglob("*") if path.is_file())
    print(f"wrote {args.out}: {written}, {size / 1e6:.1f} MB")
    return 0
