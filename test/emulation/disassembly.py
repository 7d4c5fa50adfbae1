"""Finds the loops in x86-64 object code."""

import re
import subprocess
from dataclasses import dataclass
from typing import NamedTuple

MULTIPLIES = re.compile(r"tdp|vfmadd|vpmadd|vpdp|vdpbf16ps")


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str

    def __str__(self):
        return f"{self.address:x}: {self.name} {self.operands}"


@dataclass
class Function:
    name: str
    code: list

    def successors(self):
        """For each instruction, the indices of those that can follow it."""
        index = {instruction.address: i for i, instruction in enumerate(self.code)}
        edges = []
        for i, (_, name, operands) in enumerate(self.code):
            goes_on = name not in ("jmp", "ret", "ud2") and i + 1 < len(self.code)
            target = re.match(r"[0-9a-f]+\b", operands) if name.startswith("j") else None
            jump = index.get(int(target[0], 16)) if target else None
            edges.append(([i + 1] if goes_on else []) + ([] if jump is None else [jump]))
        return edges

    def loops(self):
        """Each loop, as a set of indices: an edge back up the search, and all that leads to it."""
        edges = self.successors()
        before = [[] for _ in edges]
        latches = {}
        seen, on_path, stack = {0}, {0}, [(0, iter(edges[0]))]
        while stack:
            node, rest = stack[-1]
            after = next(rest, None)
            if after is None:
                on_path.remove(stack.pop()[0])
                continue
            before[after].append(node)
            if after in on_path:
                latches.setdefault(after, []).append(node)
            elif after not in seen:
                seen.add(after)
                on_path.add(after)
                stack.append((after, iter(edges[after])))
        return [
            _reach(ends, before, head) & _reach([head], edges, None)
            for head, ends in latches.items()
        ]

    def loops_around(self, pattern):
        """The instructions of each innermost loop that holds one whose name matches."""
        wanted = {i for i, instruction in enumerate(self.code) if pattern.match(instruction.name)}
        loops = [loop for loop in self.loops() if loop & wanted]
        inner = [loop for loop in loops if not any(other < loop for other in loops)]
        return [[self.code[i] for i in sorted(loop)] for loop in inner]

    def spills_in(self, loop):
        """The stores of vectors to the stack. A constant that is only read from there is none."""
        has_frame = any(i.name == "mov" and i.operands == "%rsp,%rbp" for i in self.code)
        stack = "%r[sb]p" if has_frame else "%rsp"
        return [i for i in loop if re.search(rf"%[yz]mm\d+,[^%]*\({stack}[,)]", i.operands)]


def _reach(starts, edges, stop):
    reached, stack = {stop, *starts} - {None}, [start for start in starts if start != stop]
    while stack:
        for node in edges[stack.pop()]:
            if node not in reached:
                reached.add(node)
                stack.append(node)
    return reached


def functions_of(path):
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", path]
    functions = []
    for line in subprocess.check_output(command, text=True).splitlines():
        if label := re.fullmatch(r"[0-9a-f]+ <(.*)>:", line):
            functions.append(Function(label[1].replace("(anonymous namespace)::", ""), []))
        elif code := re.match(r" *([0-9a-f]+):\t(?:\{e?vex\} )?(\S+) *([^<#]*)", line):
            functions[-1].code.append(Instruction(int(code[1], 16), code[2], code[3].strip()))
    return [function for function in functions if function.code]
