"""The two graph passes that we give Inductor."""

import dataclasses
import functools
import hashlib
import os
import weakref
from pathlib import Path

import torch
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

import woqgemm
from woqgemm.codegen import templates_digest
from woqgemm.graph.epilogues import residual_sum
from woqgemm.graph.job import linears
from woqgemm.graph.linears import Unmatched, find_linears
from woqgemm.graph.match import Linear
from woqgemm.graph.nodes import value
from woqgemm.graph.siblings import group_siblings

from .freezing import undo_packing
from .look_ups import replace_look_ups
from .reporting import Entry, record
from .rewrite import Rewriter

# Entries that the joint pass made, for each compilation in progress. See reporting.record.
_unrecorded: weakref.WeakKeyDictionary[object, list[tuple[str, int, Entry]]]
_unrecorded = weakref.WeakKeyDictionary()


@functools.cache
def _code_digest() -> str:
    digest = hashlib.sha256(f"{woqgemm.__version__} {templates_digest()}".encode())
    package = Path(woqgemm.__file__).parent
    for path in sorted([*package.glob("graph/*.py"), *package.glob("inductor/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _graph_name(graph: Graph, matches: list[Linear], declined: dict[int, Entry]) -> str:
    shapes = [(linear.name, str(value(linear.x).shape)) for linear in matches]
    return hashlib.sha256(repr((len(graph.nodes), shapes, declined)).encode()).hexdigest()[:12]


def _has_backward(graph: Graph) -> bool:
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


@dataclasses.dataclass(frozen=True)
class TakeLinears(CustomGraphPass):
    """Runs before the joint passes. Later, freezing has made a dense weight of a grouped one."""

    generate: bool  # false calls the prebuilt operator

    def __call__(self, graph: Graph) -> None:
        found = dict(find_linears(graph))
        matches = [linear for linear in found.values() if isinstance(linear, Linear)]
        entries = {
            at: Entry(left.name, "declined", left.reason)
            for at, left in found.items()
            if isinstance(left, Unmatched)
        }
        name = _graph_name(graph, matches, entries)
        rewriter = Rewriter(graph)
        if self.generate:
            freezing = config.freezing and not _has_backward(graph)
            for siblings in group_siblings(matches):
                entries |= _take(rewriter, siblings, name, freezing)
        else:
            for linear in matches:
                entries[linear.position] = _take_without_generating(rewriter, linear)
        rewriter.finish()
        if self.generate:
            replace_look_ups(graph)
        if context := TracingContext.try_get():
            rows = [(name, position, entry) for position, entry in entries.items()]
            _unrecorded.setdefault(context, []).extend(rows)

    def uuid(self) -> str:
        features = (os.environ.get("WOQGEMM_ISA"), torch.backends.cpu.get_cpu_capability())
        return f"woqgemm {_code_digest()} {self.generate} {features}"


def _entry(linear: Linear, status: str, reason: str) -> Entry:
    return Entry(linear.name, status, reason, linear.job.format, linear.n, linear.job.k)


def _take_without_generating(rewriter: Rewriter, linear: Linear) -> Entry:
    if linear.job.aten_order:
        return _entry(linear, "declined", "only a generated kernel reads ATen's int4 order")
    rewriter.use_prebuilt_operator(linear)
    return _entry(linear, "taken", "by the prebuilt operator")


def _take(
    rewriter: Rewriter, siblings: list[Linear], graph: str, freezing: bool
) -> dict[int, Entry]:
    """Returns the entries of the linears that no kernel of ours will report."""
    job = dataclasses.replace(siblings[0].job, graph=graph)
    if config.max_autotune or config.max_autotune_gemm:
        from . import autotune

        verdict = autotune.choose(siblings, freezing=freezing)
        if verdict.winner != autotune.OURS:
            use = rewriter.use_aten if verdict.winner == autotune.ATEN else rewriter.use_onednn
            for linear in siblings:
                use(linear)
            return {s.position: _entry(s, "declined", verdict.reason) for s in siblings}
        job = dataclasses.replace(job, plan=verdict.plan)
    rewriter.use_job(siblings, job, freezing=freezing)
    return {}


def _keep_residuals_in_stores(graph: Graph) -> None:
    """Has Inductor store `residual + linear(x)`, which lets it fuse the sum into our kernel.

    Left alone, it stores the product, and adds the two again in every kernel that reads the sum.
    """
    for job in graph.find_nodes(op="call_function", target=linears):
        for total in filter(None, map(residual_sum, job.users)):
            total.meta["inductor_realize_to_strides"] = True


@dataclasses.dataclass(frozen=True)
class AfterFreezing(CustomGraphPass):
    """Runs before the post-grad passes."""

    def __call__(self, graph: Graph) -> None:
        undo_packing(graph)
        _keep_residuals_in_stores(graph)
        if context := TracingContext.try_get():
            for row in _unrecorded.pop(context, []):
                record(*row)

    def uuid(self) -> str:
        return f"woqgemm {_code_digest()}"
