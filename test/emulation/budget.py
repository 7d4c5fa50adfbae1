"""Prints the table of docs/engines.md: the AMX loops' instructions, and what they predict.

The counts are from the release object code. The cycles are a model of one Sapphire Rapids core, fed
with published throughputs, on a 4096 x 4096 layer. Nothing here is a measurement.
"""

import math
import re
from typing import NamedTuple

from builds import engine_object, x86_engines
from disassembly import MULTIPLIES, functions_of

N = K = 4096
MEMORY_BYTES = 4  # a cycle: 10 GB/s at 2.5 GHz, which is more than a core gets of a busy socket
L2_BYTES = 48
ISSUE_WIDTH = 6
OPERATIONS = {"vpermw": 2, "vpmulld": 2}  # the others are one each
ROWS = (16, 64, 256, 512)
LAYERS = {"int8": (8, 0), "int4": (4, 128), "mxfp4": (4, 32), "nf4": (4, 64)}  # bits, group size


class Counts(NamedTuple):
    instructions: int
    multiplies: int
    others: int  # operations for the vector ports
    loads: int
    stores: int
    wide: bool

    @classmethod
    def of(cls, loop):
        vectors = [i for i in loop if re.search("%[yz]mm", i.operands)]
        stores = [i for i in vectors if i.name.startswith("vmov") and i.operands.endswith(")")]
        loads = [i for i in vectors if "(" in i.operands and i not in stores]
        moves = [i for i in vectors if i.name.startswith("vmov") and "{" not in i.operands]
        moves += [i for i in loads if "broadcast" in i.name]
        operations = sum(OPERATIONS.get(i.name, 1) for i in vectors if i not in moves)
        multiplies = sum(1 for i in loop if MULTIPLIES.match(i.name))
        wide = any("zmm" in i.operands for i in vectors)
        return cls(len(loop), multiplies, operations - multiplies, len(loads), len(stores), wide)

    @property
    def ports(self):
        return 2 if self.wide else 3

    @property
    def cycles(self):
        vector = max((self.multiplies + self.others) / self.ports, self.multiplies / 2)
        return max(vector, self.loads / self.ports, self.stores, self.instructions / ISSUE_WIDTH)


def loop_of(functions, name, holding):
    function = next(f for f in functions if re.search(name, f.name) and ".cold" not in f.name)
    return Counts.of(min(function.loops_around(re.compile(holding)), key=len))


def memory_cycles(bits, group):
    """For 128 x 32 weights, with 16-bit scales. The other times are for as many."""
    return 128 * 32 * (bits / 8 + (2 / group if group else 0)) / MEMORY_BYTES


def runtime_cycles(m, segment):
    """Converting x, adding up the segments and storing y, at half a cycle for each value."""
    return 0.5 * m * 128 * 32 * (1 / N + 1 / segment)


def efficiency(m, cycles, memory, peak):
    """Of memory bandwidth up to 16 rows, and of the multiplier's peak above."""
    return f"{(memory if m <= 16 else m * 128 * 32 / peak) / max(cycles, memory):.0%}"


def overlapped(a, b):
    return max(a, b) + min(a, b) / 4


def tile_cycles(m, step, run, slice_cycles, row_cycles, value_bytes, memory):
    """Under the planner's blocking for 48 KiB of L1 and 2 MiB of L2. `run` is 0 for all of K."""
    passes, accumulators = math.ceil(m / 32), 2 * math.ceil(m / 16)
    vertical = m <= 64
    kc = (256 if vertical else 1024) // value_bytes
    stops = 128 / (run or (2048 if passes == 1 else kc))
    # At a stop the multiplier drains, and waits for the stores, and for the loads if there are any.
    idle = stops * (16 * accumulators + passes * (52 if run else 52 + 45))
    tiles = accumulators * 128 / step * 16 + idle
    streamed = (accumulators / 2 if vertical else 2 * passes) * 16 * 128 * value_bytes
    tiles = max(tiles, (streamed + 128 / kc * accumulators * 2048 * (passes > 1)) / L2_BYTES)
    scaling = m * row_cycles * 128 / (run or 2048)
    if vertical:
        return overlapped(tiles, 8 * slice_cycles + scaling)
    # The first Kc of a segment is dequantized during its first row band, and each other one during
    # the Kc before it.
    blocks, rest = 2048 // kc, (passes - 1) / passes
    first = overlapped(tiles / passes, 8 * slice_cycles + scaling / passes)
    cold = max(memory - first, 0) * kc / K  # nothing prefetches a task's first Kc
    opening = first + overlapped(tiles * rest, 8 * slice_cycles + scaling * rest)
    middle = (blocks - 2) * overlapped(tiles, 8 * slice_cycles + scaling)
    return cold + (opening + middle + overlapped(tiles, scaling)) / blocks


def tile_row(engine, functions, format, group, operands):
    value_bytes = 1 if engine == "amx_int8" else 2
    name = rf"dequantize_b_tile<\S*{operands}Operands<\S*::{format}::Codes(, false)?>"
    piece = loop_of(functions, name, "vmovdqa")
    row_cycles = 3 if value_bytes == 1 else 2  # (convert,) multiply and add, for two panels
    run = 0 if "folded" in engine else group or (128 if value_bytes == 1 else 0)
    step = min(group or 128, 64 // value_bytes)
    memory = memory_cycles(LAYERS[format][0], group)
    cells = []
    for m in ROWS:
        cycles = tile_cycles(m, step, run, piece.cycles, row_cycles, value_bytes, memory)
        cells.append(efficiency(m, cycles + runtime_cycles(m, 2048), memory, 1024 / value_bytes))
    layer = format + (f", groups of {group}" if group else "")
    layer += ", zeros" * (operands == "LookedUp")
    per_tile = 16 / piece.stores
    budget = f"{(piece.multiplies + piece.others) * per_tile:.0f}: {piece.cycles * per_tile:.0f}"
    return [engine, layer, budget, *cells]


def folded_bytes_row(functions, format, group):
    """A strip of 512 is folded, and then stays in L1 while A and C pass from L2."""
    name = rf"::{format}::fold_panel"
    lines = loop_of(functions, name, "vpmulhrsw")
    # A group is visited twice: for its top, and in the loop around that of its lines.
    visits = (
        loop_of(functions, name, "vfmadd").cycles + loop_of(functions, name, "vcvtps2dq").cycles
    )
    fold = 64 / lines.stores * lines.cycles + 2 * 128 / (group or 128) * (visits - lines.cycles)
    step = loop_of(functions, r"::multiply_pass\(", "tdpbssd")
    memory = memory_cycles(LAYERS[format][0], group)
    cells = []
    for m in ROWS:
        passes, accumulators = math.ceil(m / 32), 2 * math.ceil(m / 16)
        tiles = accumulators * 2 * 16 + 128 / 512 * (16 * accumulators + 52 * passes)
        tiles = max(tiles, accumulators * (1024 + 128 / 512 * 2048) / L2_BYTES)
        clearing = 2 * m * 128 / K
        cycles = fold + overlapped(tiles, 2 * passes * step.cycles) + clearing
        cells.append(efficiency(m, cycles + runtime_cycles(m, 4096), memory, 1024))
    layer = format + (f", groups of {group}" if group else "")
    operations = (lines.multiplies + lines.others) * 16 / lines.stores
    return ["amx_folded_int8", layer, f"{operations:.0f}: {fold / 4:.0f}", *cells]


FOLDED_BYTES_LAYERS = (("int8", 0), ("int4", 128), ("int4", 32), ("nf4", 64), ("mxfp4", 32))
TILE_LAYERS = (
    ("amx_bf16", "int8", 0, "Plain"),
    ("amx_bf16", "int8", 128, "Plain"),
    ("amx_bf16", "int4", 128, "Plain"),
    ("amx_bf16", "int4", 128, "LookedUp"),
    ("amx_bf16", "int4", 32, "Plain"),
    ("amx_bf16", "nf4", 64, "Plain"),
    ("amx_folded_bf16", "int4", 128, "Folded"),
    ("amx_folded_bf16", "int4", 32, "Folded"),
    ("amx_folded_bf16", "nf4", 64, "Folded"),
    ("amx_folded_bf16", "mxfp4", 32, "Shifted"),
    ("amx_int8", "int8", 0, "Plain"),
    ("amx_int8", "int4", 128, "Plain"),
    ("amx_int8", "mxfp4", 32, "Plain"),
)


def print_table(head, rows):
    for cells in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def main():
    engines = [name for name, isa in x86_engines().items() if isa == "amx"]
    code = {engine: functions_of(engine_object(engine)) for engine in engines}
    print_table(
        ["Engine", "Weight", "Dequantize", *(f"M = {m}" for m in ROWS)],
        [tile_row(engine, code[engine], *layer) for engine, *layer in TILE_LAYERS]
        + [folded_bytes_row(code["amx_folded_int8"], *layer) for layer in FOLDED_BYTES_LAYERS],
    )


if __name__ == "__main__":
    main()
