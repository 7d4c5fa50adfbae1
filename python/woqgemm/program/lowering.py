"""From recorded nodes to something that runs: native programs, and torch's operators between."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from woqgemm.program import epilogue, loops, native, passes, reference
from woqgemm.program.graph import Node, View
from woqgemm.program.loops import Loop
from woqgemm.program.operators import Translator, Unsupported
from woqgemm.program.steps import Instruction, dtype_name, number_words

_ALIGNMENT = 64
DESCRIBED_WORDS = 9  # an address, four sizes, three strides, and a mask's ranges


@dataclass(frozen=True)
class Graph:
    """All that lowering depends on. Layers that compute alike have equal ones."""

    nodes: tuple[Node, ...]
    temporary: tuple[tuple[int, int], ...]  # each buffer that only the nodes use, and its bytes
    described: frozenset[int]  # buffers whose sizes and strides each call gives


class LastToken(NamedTuple):
    """Results of which only the last of a prompt's tokens is read."""

    tokens: int
    token_bytes: tuple[tuple[int, int], ...]  # for each such buffer


class Executable:
    """Its arguments are the workspace's address, and then each other buffer's, at its slot."""

    def __init__(self, graph: Graph, last_of: LastToken | None = None) -> None:
        self.graph = graph
        self.is_checked = False
        self.slots: dict[int, int] = {}
        self.argument_count = 1
        for buffer in sorted(_buffers_of(graph.nodes) - dict(graph.temporary).keys()):
            self.slots[buffer] = self.argument_count
            self.argument_count += DESCRIBED_WORDS if buffer in graph.described else 1
        self.left_to_torch: dict[str, str] = {}  # operators, and why
        self._sizes = dict(graph.temporary)

        items = self._translate(graph.nodes)
        items = passes.combine_instructions(passes.drop_unread(items, self._sizes), self._sizes)
        items = passes.drop_unread_columns(passes.skip_copies(items, self._sizes), self._sizes)
        if last_of is not None:
            items = passes.keep_last_token(
                items, last_of.tokens, self.slots, dict(last_of.token_bytes)
            )
        self.first_read = dict.fromkeys(self.slots, math.inf)  # the least offset in each buffer
        for view in [view for item in items for view in item.reads if view.buffer in self.slots]:
            self.first_read[view.buffer] = min(self.first_read[view.buffer], view.offset)
        self.has_deferred = any(node.is_deferred for node in graph.nodes)
        steps = loops.group(epilogue.fuse(passes.join_siblings(items), self._sizes))
        self.step_counts = Counter(_kind_of(step) for step in steps)
        users = Counter(buffer for step in steps for buffer in _buffers_of([step]))
        own = {buffer: size for buffer, size in self._sizes.items() if users[buffer] == 1}
        local = [
            loops.local_steps(step, own) if isinstance(step, Loop) and step.parts > 1 else {}
            for step in steps
        ]
        shared = self._sizes.keys() - {buffer for found in local for buffer in found}
        self._offsets, self.workspace_bytes = _place(steps, {b: self._sizes[b] for b in shared})

        self.segments: list[native.Program | Node] = []
        lines: list[str] = []
        for step, found in zip([*steps, None], [*local, {}], strict=True):
            if isinstance(step, Loop):
                lines += self._write_loop(step, found.keys())
            elif step is not None and not isinstance(step, Node):
                lines.append(" ".join([step.kind, *map(self._write, step.words)]))
            else:
                self.segments += [native.Program("\n".join(lines))] if lines else []
                self.segments += [step] if step else []
                lines = []

    def _translate(self, nodes: Sequence[Node]) -> list[Any]:
        translator = Translator(self._sizes, max(_buffers_of(nodes), default=0) + 1)
        items: list[Any] = []
        for node in nodes:
            try:
                items += translator.translate(node)
            except Unsupported as lack:
                self.left_to_torch[str(node.op)] = str(lack)
                items.append(node)
        return items

    def call_torch(
        self, node: Node, arguments: Sequence[int], values: dict[int, Any], attend: Any
    ) -> None:
        """`values` and `attend` are for `Deferred.call`."""

        def address_of(buffer: int) -> int:
            slot = self.slots.get(buffer)
            return arguments[0] + self._offsets[buffer] if slot is None else arguments[slot]

        def described(buffer: int, dtype: Any) -> Any:
            address, *layout = arguments[self.slots[buffer] :][:8]
            return View(buffer, 0, dtype, (*layout[:4],), (*layout[4:], 1)).tensor(address)

        if node.is_deferred:
            node.op.call(
                lambda view: view.tensor(address_of(view.buffer)), described, values, attend
            )
        else:
            reference.call(node, address_of)

    def _write(self, word: Any, local: Mapping[int, int] | None = None) -> str:
        if not isinstance(word, View):
            return "none" if word is None else str(int(word) if type(word) is bool else word)
        buffer, dtype = word.buffer, dtype_name(word.dtype)
        if buffer in self.graph.described:
            return f"described {self.slots[buffer]} {dtype}"
        if local and buffer in local:
            place = f"local {local[buffer] + word.offset}"
        else:
            place = f"at {self.slots.get(buffer, 0)} {self._offsets.get(buffer, 0) + word.offset}"
        return " ".join(map(str, (place, dtype, len(word.sizes), *word.sizes, *word.strides)))

    def _write_loop(self, loop: Loop, local: Iterable[int]) -> list[str]:
        chunk = loops.chunk_of(loop)
        sizes = {buffer: self._sizes[buffer] // loop.parts * chunk for buffer in local}
        offsets, local_bytes = _place(loop.instructions, sizes)
        is_divided = chunk < loop.parts
        counts = (loop.parts, chunk) if is_divided else (1, 1)
        lines = [f"loop {counts[0]} {counts[1]} {local_bytes} {len(loop.instructions)}"]
        for whole in loop.instructions:
            views = (whole.out, *whole.reads)
            own = whole.with_views(
                loops.in_chunk(v, chunk) if v.buffer in sizes else v for v in views
            )
            own, dimension = loops.arranged(
                own if is_divided else own.merged(), has_parts=is_divided
            )
            operands = [
                self._write(o, offsets) if isinstance(o, View) else number_words(o)
                for o in (own.out, *own.operands)
            ]
            lines.append(f"  {own.operation} {dimension} {len(own.operands)} {'  '.join(operands)}")
        return lines


@functools.lru_cache(maxsize=256)
def lower(graph: Graph, last_of: LastToken | None = None) -> Executable:
    return Executable(graph, last_of)


def _kind_of(step: Any) -> str:
    return "loop" if isinstance(step, Loop) else "torch" if isinstance(step, Node) else step.kind


def _buffers_of(items: Iterable[Any]) -> set[int]:
    return {view.buffer for item in items for view in (*item.reads, *item.writes)}


def _place(
    items: Sequence[Loop | Instruction | Any], sizes: Mapping[int, int]
) -> tuple[dict[int, int], int]:
    """Gives each buffer the first gap that is free from its first use to its last.

    Returns their offsets, and the bytes that they take together.
    """
    uses = [sorted(_buffers_of([item]) & sizes.keys()) for item in items]
    last_use = {buffer: i for i, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[int, int] = {}
    taken: dict[int, tuple[int, int]] = {}
    total = 0
    for i, buffers in enumerate(uses):
        for buffer in (b for b in buffers if b not in offsets):
            size, start = sizes[buffer] + -sizes[buffer] % _ALIGNMENT, 0
            for begin, end in sorted(taken.values()):
                if begin - start >= size:
                    break
                start = end
            offsets[buffer], taken[buffer] = start, (start, start + size)
            total = max(total, start + size)
        taken = {buffer: span for buffer, span in taken.items() if last_use[buffer] > i}
    return offsets, total
