"""Runs one static program on an emulated Sapphire Rapids CPU; with none, builds the emulator."""

import argparse
import sys
from pathlib import Path

from . import Program, Unavailable, install, run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bochs", description=__doc__)
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS")
    parser.add_argument("program", nargs="?", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if any("=" not in pair for pair in args.env):
        parser.error("--env takes NAME=VALUE")
    try:
        if args.program is None:
            print(install().bochs)
            return 0
        env = dict(pair.split("=", 1) for pair in args.env)
        (result,) = run([Program(args.program, args.arguments, env)], timeout=args.timeout)
    except (Unavailable, OSError, RuntimeError, ValueError) as error:
        sys.exit(str(error))
    print(result.output, end="")
    return result.status if result.status >= 0 else 128 - result.status


if __name__ == "__main__":
    sys.exit(main())
