"""The arguments that `generate` and `quantize` share."""

import argparse
import codecs
import contextlib
import io
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from woqgemm.core.errors import naming
from woqgemm.core.names import RECIPE


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a hub name, a folder, a .gguf file or owner/model:Q4_K_M"
    )
    parser.add_argument("--revision", help="the branch, tag or commit of a hub model")
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help=f"a page of UTF-8 text that guides {RECIPE}",
    )
    parser.add_argument(
        "--group-size", type=int, metavar="N", help="weights that share a scale; 0 is a whole row"
    )
    parser.add_argument("--asymmetric", action="store_true", help="add zero points")
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="NAME",
        help="leave these layers as they are, such as lm_head or '*.mlp'; may be repeated",
    )


def quantization_options(args: argparse.Namespace) -> dict[str, Any]:
    group_size = "auto" if args.group_size is None else args.group_size or None
    options = {"group_size": group_size, "symmetric": not args.asymmetric, "skip": args.skip}
    if args.calibration is not None:
        with naming(args.calibration):
            options["calibration"] = _read_text(args.calibration)
    return options


def _read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its mark, as Windows' shell writes it."""
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and len(data) % 2 == 0
    return io.TextIOWrapper(io.BytesIO(data), "utf-16" if is_wide else "utf-8-sig").read()


@contextlib.contextmanager
def plain_notices() -> Iterator[None]:
    """Prints a warning as one line, without Python's file name and source text."""

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        print(f"woqgemm: note: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
