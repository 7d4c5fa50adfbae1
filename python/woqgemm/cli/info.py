"""Show the versions, the CPU, and the instruction sets in use or why they are not."""

import argparse

import woqgemm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(args: argparse.Namespace) -> int:
    import torch

    from woqgemm import ops

    machine = ops.describe_machine()
    threads = torch.get_num_threads()
    print(f"woqgemm {woqgemm.__version__}, torch {torch.__version__}, {threads} threads")
    print(machine.rstrip())
    return 0
