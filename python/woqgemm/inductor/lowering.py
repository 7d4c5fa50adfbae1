"""Lowers a job to a template kernel. This file and epilogue.py hold the private API of Inductor's
code generator; if either fails to load, the prebuilt operator runs in their place."""

import functools
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.codecache import CUDACodeCache, ROCmCodeCache
from torch._inductor.codegen.common import KernelArgs
from torch._inductor.codegen.cpp_template_kernel import CppTemplateKernel
from torch._inductor.codegen.cpp_utils import cexpr_index
from torch._inductor.lowering import register_lowering, view
from torch._inductor.utils import Placeholder, parallel_num_threads
from torch._inductor.virtualized import V
from torch.fx import Node

from woqgemm import ops
from woqgemm.graph.job import Job, decode, linears, look_up

from . import misfits, source
from .epilogue import generate_store
from .reporting import Entry, record

_CPU = torch.device("cpu")
_KERNEL_NAME = str(Placeholder.KERNEL_NAME)
_ROW_VECTORS = ("packed", "bias", "g_idx", "rows")


def _in_memory(tensor: Any) -> Any:
    """A buffer, or a strided view of one. Nothing that is in memory already is copied."""
    node = ir.ExternKernel.realize_input(tensor)
    ir.as_storage_and_layout(node, freeze=True)
    return ir.InputsKernel.unwrap_storage_for_input(node)


def _matrix(kernel: Any, name: str, node: Any) -> source.Matrix:
    layout = node.get_layout()
    dims = list(zip(layout.size, layout.stride, strict=True))
    padding = [(sympy.Integer(1), sympy.Integer(0))] * (2 - len(dims))
    (rows, row_stride), (cols, col_stride) = (
        padding + dims if name in _ROW_VECTORS else dims + padding
    )
    if name == "x" and rows == 1:
        row_stride = cols * col_stride  # any would do; this one is what more rows would have

    def text(expression: Any) -> str:
        expression = kernel.rename_indexing(sympy.sympify(expression))
        return str(expression) if expression.is_Atom else str(cexpr_index(expression))

    data = kernel.args.input(node.get_name())
    if layout.offset != 0:
        data = f"{data} + {text(layout.offset)}"
    # A parameter even where it is constant, so that graphs for different M share their kernels.
    if name in ("x", "rows"):
        count = V.graph.sizevars.simplify(rows if name == "x" else cols)
        if count.is_Atom:
            parameter = sympy.Symbol(kernel.args.sizevars.setdefault(count, "m"))
            rows, cols = (parameter, cols) if name == "x" else (rows, parameter)
    sizes = map(text, (rows, cols, row_stride, col_stride))
    return source.Matrix(data, node.get_dtype(), *sizes)


def _unit(kernel: Any) -> source.Unit:
    if V.graph.aot_mode:
        # Inductor links the files on this list into the package that it is building, for any
        # device, and then empties the list.
        objects = (ROCmCodeCache if torch.version.hip else CUDACodeCache).aot_kernels_o
        archive = shlex.quote(str(ops.LIBRARY_PATH.with_name("libwoq_core.a")))
        if archive not in objects:
            objects.append(archive)
    return source.Unit(_KERNEL_NAME, kernel.args.cpp_argdefs()[0], V.graph.aot_mode)


def _template_buffer(
    layout: ir.Layout, inputs: Sequence[Any], render: Callable[[Any, Sequence[Any]], str]
) -> Any:
    @misfits.noting()
    def make_kernel_render(
        _: object, flag_template_buffer_has_other_users: bool, epilogue_nodes: Sequence[Any] = ()
    ) -> tuple[Any, Callable[[], str]]:
        kernel = CppTemplateKernel(_KERNEL_NAME, parallel_num_threads())
        return kernel, functools.partial(misfits.noting()(render), kernel, epilogue_nodes)

    unused: Any = None  # the template and the choice, which only autotuning reads
    return ir.CppTemplateBuffer(layout, inputs, make_kernel_render, unused, unused)


class _JobTemplate:
    """The kernel of one job, from its lowering until the scheduler asks for its source."""

    def __init__(self, job: Job, x: Any, operands: Sequence[Any]) -> None:
        self.job = job
        self.origin = V.graph.current_node
        self.x = _in_memory(view(x, [sympy.prod(x.get_size()[:-1]), job.k]))
        inputs = [_in_memory(operand) for operand in operands]
        self.operands = [nodes for _, nodes in job.split(inputs)]
        specs = source.specs_for(job, x.get_dtype())
        self.engines = ", ".join(spec.engine.name for spec in specs)
        # Contraction would change the bits, which the library's own micro-kernels then keep.
        may = config.cpp.enable_floating_point_contract_flag == "off"
        may &= all("packed" in operands for operands in self.operands)
        problem = job.problem(x.get_dtype())
        self.specs = [s for s in specs if may and source.pays_to_specialize(s, problem)]

        m, dtype = self.x.get_size()[0], getattr(torch, job.out_dtype)
        layouts = [ir.FixedLayout(_CPU, dtype, [m, sympy.Integer(layer.n)]) for layer in job.layers]
        buffer = _template_buffer(layouts[0], [self.x, *inputs], self.render)
        self.outputs = [buffer]
        if len(layouts) > 1:
            self.outputs = [ir.MultiOutput(s, buffer, [(list, i)]) for i, s in enumerate(layouts)]
            buffer.layout, buffer.outputs = ir.MultiOutputLayout(device=_CPU), self.outputs
            # An epilogue may read all the outputs of one shape, but a store gets only two tiles.
            widths = [layer.n for layer in job.layers]
            if max(map(widths.count, widths)) > 2:
                buffer.allow_epilogue_fusion = False

    def render(self, kernel: Any, epilogue: Sequence[Any]) -> str:
        x = _matrix(kernel, "x", self.x)
        weights = [
            {name: _matrix(kernel, name, node) for name, node in nodes.items()}
            for nodes in self.operands
        ]
        self._define_micro_kernels()
        layers = []
        for members, nodes in self._stores(epilogue):
            layer = functools.partial(
                source.LayerSource, self.job.layers[members[0]].n, [weights[i] for i in members]
            )
            outputs = [self.outputs[i] for i in members]
            if nodes:
                layers.append(layer(store=_fused_store(kernel, outputs, nodes)))
            else:
                layers.append(layer(y=kernel.args.output(outputs[0].get_name())))
            for index in members:
                self._report(index, nodes)
        return source.render_layers(_unit(kernel), self.job, x, layers, self.specs)

    def _stores(self, epilogue: Sequence[Any]) -> list[tuple[list[int], list[Any]]]:
        """Sorts the layers and the fused nodes into sets that need nothing from each other."""
        nodes: list[Any] = [
            V.graph.scheduler.name_to_buf[n.get_name()].defining_op for n in epilogue
        ]
        if len(self.outputs) == 1:
            return [([0], nodes)]
        names = [output.get_name() for output in self.outputs]
        sets = [{name} for name in names if name not in V.graph.removed_buffers]
        for node in nodes:
            reads = {read.name for read in node.read_writes.reads}
            joined = {node.node.get_name()}.union(*(s for s in sets if s & reads))
            sets = [s for s in sets if not s & reads] + [joined]
        return sorted(
            (
                [index for index, name in enumerate(names) if name in members],
                [node for node in nodes if node.node.get_name() in members],
            )
            for members in sets
        )

    def _define_micro_kernels(self) -> None:
        scheduling: Any = V.graph.scheduler.get_backend(_CPU)
        for spec in self.specs:
            text = source.render_stages(spec, _KERNEL_NAME, V.graph.aot_mode)
            scheduling.define_kernel(text, [], KernelArgs())

    def _report(self, index: int, nodes: Sequence[Any]) -> None:
        job, layer = self.job, self.job.layers[index]
        siblings = [other.name.rpartition(".")[2] for other in job.layers if other is not layer]
        steps = ["bias"] * ("bias" in layer.operands) + _operation_names(self.origin, nodes)
        facts = ["packed" if "packed" in layer.operands else "read in place"]
        if siblings:
            facts.append(f"shares x with {', '.join(siblings)}")
        if steps:
            facts.append(f"store does {', '.join(steps)}")
        if self.specs:
            facts.append("micro-kernels of its own")
        if job.plan:
            facts.append(job.plan.reason)
        m = V.graph.sizevars.simplify(self.x.get_size()[0])
        entry = Entry(
            layer.name,
            "fused" if siblings or nodes else "taken",
            "; ".join(facts),
            job.format,
            layer.n,
            job.k,
            str(m) if m.is_Integer else "dynamic",
            self.engines,
        )
        record(job.graph, layer.position, entry)


def _fused_store(kernel: Any, outputs: Sequence[Any], nodes: Sequence[Any]) -> str:
    readers: Any = {node.get_name() for node in nodes}
    kept = []
    for output in outputs:
        if V.graph.scheduler.can_buffer_be_removed_through_fusion(output.get_name(), readers):
            V.graph.removed_buffers.add(output.get_name())
        else:
            kept.append(output)
    return generate_store(kernel, outputs, kept, nodes)


def _operation_names(linears_node: Node, nodes: Sequence[Any]) -> list[str]:
    """The user's elementwise operations that lead from the job to these scheduler nodes."""
    origins = {origin for node in nodes for origin in node.node.origins}
    names, reached = [], {linears_node}
    step, last = linears_node, max(origins, default=linears_node)
    while step < last:
        step = step.next
        if not reached.isdisjoint(step.all_input_nodes):
            reached.add(step)
            if step in origins and torch.Tag.pointwise in getattr(step.target, "tags", ()):
                names.append(str(step.meta.get("original_aten") or step.target).split(".")[1])
    return list(dict.fromkeys(names)) or ["a conversion"] * bool(nodes)


@misfits.noting()
def _lower_linears(x: Any, operands: Sequence[Any], spec: str) -> list[Any]:
    template = _JobTemplate(decode(spec), x, operands)
    return [
        view(ir.TensorBox.create(output), [*x.get_size()[:-1], output.get_size()[-1]])
        for output in template.outputs
    ]


@misfits.noting()
def _lower_look_up(operands: Sequence[Any], rows: Any, spec: str) -> Any:
    job = decode(spec)
    [(layer, nodes)] = job.split([_in_memory(operand) for operand in operands])
    leading = [sympy.Integer(layer.n)] if rows is None else rows.get_size()
    indices = [] if rows is None else [_in_memory(view(rows, [rows.get_numel()]))]
    dtype = getattr(torch, job.out_dtype)

    def render(kernel: Any, _: object) -> str:
        index = _matrix(kernel, "rows", indices[0]) if indices else None
        weight = {name: _matrix(kernel, name, node) for name, node in nodes.items()}
        y = kernel.args.output(buffer.get_name())
        out = source.Matrix(
            y, dtype, index.cols if index else str(layer.n), str(job.k), str(job.k), "1"
        )
        return source.render_look_up(_unit(kernel), job, weight, index, out)

    layout = ir.FixedLayout(_CPU, dtype, [sympy.prod(leading), sympy.Integer(job.k)])
    buffer = _template_buffer(layout, [*indices, *nodes.values()], render)
    buffer.allow_epilogue_fusion = False
    return view(ir.TensorBox.create(buffer), [*leading, job.k])


def register() -> None:
    register_lowering(linears, type_promotion_kind=None)(_lower_linears)
    register_lowering(look_up, type_promotion_kind=None)(_lower_look_up)
