"""Rewrites of a list of instructions, steps and nodes that keep what it computes."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch

from woqgemm.graph.sharing import Product, may_share_step
from woqgemm.program import loops, native
from woqgemm.program.graph import View
from woqgemm.program.steps import Instruction, Step, conflict


def drop_unread(items: Sequence[Any], temporary: Collection[int]) -> list[Any]:
    read: set[int] = set()
    kept = []
    for item in reversed(items):
        is_needed = any(v.buffer in read or v.buffer not in temporary for v in item.writes)
        if is_needed or getattr(item, "is_deferred", False):
            kept.append(item)
            read.update(view.buffer for view in item.reads)
    return kept[::-1]


def drop_unread_columns(items: Sequence[Any], temporary: Collection[int]) -> list[Any]:
    """Computes only that place along a result's last dimension which its one reader takes.

    A step of a causal convolution makes two outputs for each channel, and keeps the last.
    """
    uses = Counter(view.buffer for item in items for view in (*item.reads, *item.writes))
    result = list(items)
    made_at: dict[int, int] = {}
    for i, item in enumerate(items):
        if not isinstance(item, Instruction) or item.takes_matrices:
            continue
        for view in item.reads:
            if (at := made_at.get(view.buffer)) is None:
                continue
            first = result[at]
            out, size = first.out, view.dtype.itemsize
            dims = [d for d, n in enumerate(out.sizes) if n > 1 and out.strides[d] == 1]
            if len(dims) != 1 or out.offset or out.dtype != view.dtype or view.offset % size:
                continue
            count = out.sizes[dims[0]]
            row, column = divmod(view.offset // size, count)
            old = [v.narrowed(dims[0], column, 1) for v in (out, *first.reads)]
            new = [_every(count, old[0], 0), _every(count, view, row * size)]
            if new[0] and new[1]:
                result[at] = first.with_views((new[0], *old[1:]))
                views = (result[i].out, *result[i].reads)
                result[i] = result[i].with_views(new[1] if v == view else v for v in views)
        if item.out.buffer in temporary and uses[item.out.buffer] == 2:
            made_at[item.out.buffer] = i
    return result


def _every(count: int, view: View, offset: int) -> View | None:
    """The same view of a buffer that keeps one element in `count`, if it reads no other."""
    if any(stride % count for stride in view.strides):
        return None
    return view._replace(offset=offset, strides=tuple(stride // count for stride in view.strides))


def keep_last_token(
    items: Sequence[Any], tokens: int, results: Collection[int], wanted: dict[int, int]
) -> list[Any]:
    """Leaves out the other tokens' work, where only the last token's part of a result is read.

    `wanted` has the bytes of one token in each such result. The other `results` are wanted whole.
    """
    last, kept = dict(wanted), []
    whole = set(results) - wanted.keys()
    for item in reversed(items):
        is_partial = all(view.buffer in last and view.buffer not in whole for view in item.writes)
        found = _last_token_of(item, tokens, last) if is_partial else None
        narrowed, by_token, others = found or (item, (), item.reads)
        whole.update(view.buffer for view in others)
        for view in by_token:
            step = loops.part_bytes(view)
            if not step or last.setdefault(view.buffer, step) != step:
                whole.add(view.buffer)
        kept.append(narrowed)
    return kept[::-1]


def _last_token_of(item: Any, tokens: int, steps: dict[int, int]) -> tuple[Any, Any, Any] | None:
    """The item for one token; what it reads a token at a time; and what else it reads."""

    def last(view: View) -> View:
        return view.narrowed(0, tokens - 1, 1)

    def is_by_token(view: View) -> bool:
        return view.sizes[0] == tokens and loops.part_bytes(view) == steps[view.buffer]

    if isinstance(item, Instruction):
        for split in loops.splits(item.merged(), tokens):
            if is_by_token(split.out):
                return split.with_views(map(last, (split.out, *split.reads))), split.reads, ()
    elif isinstance(item, Step) and item.by_row and all(map(is_by_token, item.writes)):
        rows = [item.words[i] for i in item.by_row]
        words = [last(word) if i in item.by_row else word for i, word in enumerate(item.words)]
        narrowed = Step(item.kind, (*words,), (*map(last, item.writes),))
        return (
            narrowed,
            [v for v in item.reads if v in rows],
            [v for v in item.reads if v not in rows],
        )
    return None


def join_siblings(items: Sequence[Any]) -> list[Any]:
    """Products of one x become one step, at the place of the first."""
    result: list[Any] = []
    for item in items:
        place = None
        if isinstance(item, Step) and item.kind == "product":
            for i in reversed(range(len(result))):
                if conflict(result[i], item):
                    break
                if _are_siblings(result[i], item):
                    place = i
        if place is None:
            result.append(item)
            continue
        first = result[place]
        words = (*first.words[:3], first.words[3] + 1, *first.words[4:], *item.words[4:])
        result[place] = Step("product", words, first.writes + item.writes)
    return result


def _are_siblings(first: Any, second: Step) -> bool:
    return (
        isinstance(first, Step)
        and first.kind == "product"
        and may_share_step(_product(first), len(first.writes), _product(second))
    )


def _product(step: Step) -> Product:
    precision, batch_invariant, x = step.words[:3]
    return Product(x, precision, batch_invariant, step.writes[0].dtype)


def skip_copies(items: Sequence[Any], temporary: Collection[int]) -> list[Any]:
    """Instructions read a copy's source, or write its target, where the two are laid out alike."""
    result = list(items)
    for i, copy in enumerate(items):
        if not (isinstance(copy, Instruction) and copy.operation == "copy" and copy.reads):
            continue
        copy = result[i]
        target, source = copy.out, copy.reads[0]
        if target.strides != source.strides or target.buffer == source.buffer:
            continue
        widens = target.dtype == torch.float32 and source.dtype in native.FLOATS
        for old, new in ((target, source), (source, target)):
            suits = old.dtype == new.dtype or (widens and old is target)
            if suits and old.buffer in temporary and _rename(result, i, old, new):
                result[i] = None
                break
    return [item for item in result if item is not None]


def _rename(items: list[Any], copy: int, old: View, new: View) -> bool:
    """Puts `new` in the place of `old`, which is all of its buffer, unless that could be told."""
    users = [i for i, item in enumerate(items) if item and i != copy and _uses(item, old.buffer)]
    if not users or old.offset or old.span != old.numel * old.dtype.itemsize:
        return False
    for i in users:
        views = [view for view in (*items[i].reads, *items[i].writes) if view.buffer == old.buffer]
        is_inside = all(v.dtype == old.dtype and v.offset + v.span <= old.span for v in views)
        if not isinstance(items[i], Instruction) or not is_inside:
            return False
        if items[i].takes_matrices and old.dtype != new.dtype:
            return False
        if items[i].out.buffer == old.buffer and (i > copy or items[copy].out == old):
            return False
    # Before the copy, the two differ. After it, they are the same until one is written.
    for i in range(min(users[0], copy), max(users[-1], copy) + 1):
        if items[i] and i != copy:
            used = (*items[i].reads, *items[i].writes) if i < copy else items[i].writes
            if any(view.buffer == new.buffer for view in used):
                return False

    def renamed(view: View) -> View:
        offset = new.offset + view.offset // old.dtype.itemsize * new.dtype.itemsize
        return View(new.buffer, offset, new.dtype, *view[3:]) if view.buffer == old.buffer else view

    for i in users:
        items[i] = items[i].with_views(map(renamed, (items[i].out, *items[i].reads)))
    return True


def _uses(item: Any, buffer: int) -> bool:
    return any(view.buffer == buffer for view in (*item.reads, *item.writes))


def combine_instructions(items: Sequence[Any], temporary: Collection[int]) -> list[Any]:
    """Moves an instruction into the only one that reads its result, where one can do both."""
    writers = Counter(view.buffer for item in items for view in item.writes)
    readers = Counter(buffer for item in items for buffer in {view.buffer for view in item.reads})
    result: list[Any] = []
    made_at: dict[int, int] = {}
    for item in items:
        for view in item.reads if isinstance(item, Instruction) else ():
            buffer = view.buffer
            if (
                buffer in temporary
                and writers[buffer] == readers[buffer] == 1
                and buffer in made_at
            ):
                first = result[made_at[buffer]]
                if first is None or not (both := _combined(first, item, view)):
                    continue
                read = {view.buffer for view in first.reads}
                between = (other for other in result[made_at[buffer] + 1 :] if other is not None)
                if not any(v.buffer in read for other in (*between, item) for v in other.writes):
                    result[made_at[buffer]], item = None, both
        if isinstance(item, Instruction):
            made_at[item.out.buffer] = len(result)
        result.append(item)
    return [item for item in result if item is not None]


def _combined(first: Instruction, second: Instruction, view: View) -> Instruction | None:
    """`view` is how the second reads the first's result."""
    if first.takes_matrices or second.takes_matrices:
        return None
    others = [o for o in second.operands if o != view]
    if first.reduced is not None or any(getattr(o, "buffer", None) == view.buffer for o in others):
        return None
    if (order := _order_of(first.out, view)) is None or "add_integers" in (first[0], second[0]):
        return None
    operands = tuple(
        o.shaped(view.sizes, [0 if d is None else o.strides[d] for d in order])
        if isinstance(o, View)
        else o
        for o in first.operands
    )
    source = operands[0]
    unrounded = view.dtype == torch.float32
    if first.operation == "copy" and isinstance(source, View):
        if source.dtype == view.dtype or (unrounded and source.dtype in native.FLOATS):
            return second._replace(
                operands=tuple(source if o == view else o for o in second.operands)
            )
    elif second.operation == "copy" and (unrounded or second.out.dtype == view.dtype):
        return Instruction(first.operation, second.out, operands)
    elif first.operation == "multiply" and unrounded and len(others) == len(second.operands) - 1:
        if second.operation == "add":
            return Instruction("multiply_add", second.out, (*operands, *others))
        if second.operation == "sum" and not others:
            return Instruction("sum", second.out, operands)
    return None


def _order_of(written: View, read: View) -> list[int | None] | None:
    """For each dimension of `read`, that of `written`, if the two have the same elements."""
    if (written.offset, written.dtype, written.numel) != (read.offset, read.dtype, read.numel):
        return None
    dims = {pair: d for d, pair in enumerate(zip(written.sizes, written.strides, strict=True))}
    pairs = list(zip(read.sizes, read.strides, strict=True))
    if any(pair[0] > 1 and pair not in dims for pair in pairs):
        return None
    return [dims[pair] if pair[0] > 1 else None for pair in pairs]
