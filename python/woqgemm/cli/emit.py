"""Print the C++ source of a layer's micro-kernels."""

import argparse
import sys

from woqgemm.codegen import ENGINES, FORMATS, ISAS, KernelSpec, render_micro_kernels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, default="int8")
    parser.add_argument("--isa", choices=ISAS, default="avx2")
    parser.add_argument(
        "--arithmetic",
        choices=sorted({engine.arithmetic.name for engine in ENGINES}),
        help="default: the fastest on this ISA that does not round x to 8 bits",
    )
    parser.add_argument("-n", type=int, help="output features: tiles it never needs are left out")
    parser.add_argument("-k", type=int, help="input features")
    parser.add_argument("--group-size", type=int, default=0, help="default: one group a row")
    parser.add_argument("--zeros", action="store_true", help="the weight has zero points")
    parser.add_argument("--offsets", action="store_true", help="the weight has offsets")


def _default_arithmetic(isa: str, format: str) -> str:
    speeds = {
        engine.arithmetic.name: engine.products_per_cycle
        for engine in ENGINES
        if engine.isa.name == isa and engine.takes(format) and engine.arithmetic.file != "int8"
    }
    return max(speeds, key=speeds.__getitem__, default="fp32")


def run(args: argparse.Namespace) -> int:
    spec = KernelSpec(
        args.format,
        args.isa,
        args.arithmetic or _default_arithmetic(args.isa, args.format),
        n=args.n,
        k=args.k,
        group_size=args.group_size,
        zeros=args.zeros,
        offsets=args.offsets,
    )
    sys.stdout.write(render_micro_kernels(spec))
    return 0
