"""Finds the subcommands, runs one, and turns a user's mistake into one line and status 2."""

import argparse
import importlib
import mmap
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

import woqgemm
from woqgemm import cli
from woqgemm.core.memory import fitting

_RESERVE = 8 << 20
_SIZES = ("format", "dtype", "max_new_tokens", "context", "slots", "threads")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="woqgemm", description=woqgemm.__doc__)
    parser.add_argument("--version", action="version", version=f"woqgemm {woqgemm.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(cli.__path__):
        if found.name == "main" or found.name.startswith("_"):
            continue
        module = importlib.import_module(f"{cli.__name__}.{found.name}")
        text = module.__doc__ or ""
        command = commands.add_parser(found.name, help=text.partition("\n")[0], description=text)
        module.add_arguments(command)
        command.set_defaults(_run=module.run)
    return parser


def _more_memory(args: argparse.Namespace) -> str:
    flags = ", ".join(f"--{name.replace('_', '-')}" for name in _SIZES if name in args)
    return "allow it more (ulimit -v)" + (f", or see {flags}" if flags else "")


def main(argv: Sequence[str] | None = None) -> int:
    args = _build_parser().parse_args(argv)
    try:
        # The reserve is freed first, since reporting that memory ran out takes some.
        with fitting("the command", _more_memory(args)), mmap.mmap(-1, _RESERVE):
            status: int = args._run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, ImportError, MemoryError) as error:
        if os.environ.get("WOQGEMM_VERBOSE", "") not in ("", "0"):
            raise
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"woqgemm: error: {message}", file=sys.stderr)
        return 2
