"""Runs a module's Python and notes its operations, without computing them.

Each result is a real tensor of the right shape, whose memory is written when the recording is run.
If the module wants a value before that, the operations so far are run by torch, and so is the rest
of the call.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from woqgemm import ops
from woqgemm.models.weight_view import WeightView
from woqgemm.program import attention, internals, lengths, native, reference
from woqgemm.program.deferred import Logged, Seen, map_leaves
from woqgemm.program.graph import APPEND, Node, View, plain_strides, substitute
from woqgemm.program.lengths import Length, Varying

aten = torch.ops.aten

# torch's functions and attributes, by name. These tell nothing that differs between two steps.
CONSTANT_FACTS = frozenset(
    {"dtype", "device", "layout", "ndim", "dim", "is_floating_point", "element_size"}
    | {"is_cpu", "is_cuda", "is_meta", "is_nested", "requires_grad"}
)
# These keep every element of a tensor.
WHOLE_VIEWS = frozenset(
    {"view", "expand", "unsqueeze", "squeeze", "transpose", "permute", "mT", "detach"}
)
_REARRANGEMENTS = WHOLE_VIEWS | {"reshape", "contiguous", "repeat_interleave"}
_CONVERSIONS = frozenset({"to", "type", "type_as", "float"})
# These reach a tensor's memory without an operator.
_MEMORY_ACCESSES = frozenset(
    {
        "tolist",
        "numpy",
        "data_ptr",
        "const_data_ptr",
        "storage",
        "untyped_storage",
        "apply_",
        "map_",
    }
    | {"__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}
    | {"__set__", "share_memory_", "set_", "resize_", "resize_as_"}
)
_UNPREDICTABLE = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
_OUR_OPERATORS = (ops.linear_packed, ops.linear, ops.experts, ops.dequantize_packed)
_LITERALS = (aten.arange, aten.scalar_tensor)  # computed once, when they are recorded
_UNMARKED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


class _Unrecordable(Exception):
    """Its text finishes the sentence "The module ..."."""


class Recorder(internals.DispatchMode):
    """`before_reading` makes the memory of all earlier results valid."""

    def __init__(self, before_reading: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self.sizes: dict[int, int] = {}  # the bytes of each buffer that a node made
        self.external: dict[int, Tensor] = {}  # for each other buffer, the tensor at its address
        self.inputs: list[Tensor] = []
        self.used_inputs: set[int] = set()
        self.varying: dict[int, Varying] = {}  # by buffer
        self.log: list[Logged] = []  # the calls on what may vary
        self.abandoned: str | None = None  # why torch has run this call
        self.single_use: str | None = None  # why the nodes hold for this call alone
        self._before_reading = before_reading
        self._buffers: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._input_numbers: dict[int, list[int]] = {}  # by a tensor's id
        self._derived: dict[int, set[Varying]] = {}  # what each buffer's shape may depend on
        self._serials, self._serial = WeakIdKeyDictionary(), itertools.count()
        self._copies: dict[int, View] = {}
        self._recognizer = attention.Recognizer()

    def offer(self, tensor: Tensor, axis: int | None = None) -> None:
        """Makes it the next input. Along `axis`, its length may be another in the next call."""
        self._input_numbers.setdefault(id(tensor), []).append(len(self.inputs))
        self.inputs.append(tensor)
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested:
            view = self.view_of(tensor)
            if known := self.varying.get(view.buffer):
                if known.whole != view:
                    known.fix("another view of it")
            elif axis is not None and self.external[view.buffer] is tensor:
                self._add_varying(view, axis).grows = tensor.dtype == torch.bool

    def append(self, added: Tensor, whole: Tensor) -> Varying:
        """Notes that `added` goes to the last positions of a cache's `whole`."""
        source, target = self.view_of(added), self.view_of(whole)
        self._add(Node(APPEND, (source, target), (), (source,), changed=(target,)))
        for varying in self._derived.get(source.buffer, ()):
            varying.fix("a copy into a cache")
        added_to = self._add_varying(target, 2)
        for varying in self.varying.values():  # a mask of floats is known by its length
            varying.grows |= varying.length == added_to.length
        return added_to

    def _add_varying(self, view: View, axis: int) -> Varying:
        varying = self.varying[view.buffer] = Varying(view, axis)
        self._derived[view.buffer] = {varying}
        if varying.length <= 1:  # it could not be told from a dimension that broadcasts
            varying.fix("a length of 1")
        return varying

    def view_of(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        start = int(tensor.storage_offset()) * tensor.element_size()
        if storage not in self._buffers:
            self._buffers[storage] = self._next_buffer(), start
            self.external[self._next_buffer()] = tensor
        (buffer, origin), sizes = self._buffers[storage], tuple(tensor.shape)
        strides = plain_strides(sizes, tensor.stride())
        return View(buffer, start - origin, tensor.dtype, sizes, strides)

    def _next_buffer(self) -> int:
        return len(self.sizes) + len(self.external)

    def addresses(self) -> dict[int, int]:
        """Of the buffers that were there before, and of the new ones that are still in use."""
        held = {b: s.data_ptr() for s, (b, _) in self._buffers.items() if b in self.sizes}
        return held | {buffer: tensor.data_ptr() for buffer, tensor in self.external.items()}

    def storages(self) -> dict[int, torch.UntypedStorage]:
        return {buffer: storage for storage, (buffer, _) in self._buffers.items()}

    def abandon(self, reason: str) -> None:
        """Has torch compute the nodes so far. Later operations run as they come."""
        if self.abandoned is None:
            self.abandoned = reason
            with (
                internals.without_dispatch_modes(),
                torch.no_grad(),
                torch.autocast("cpu", enabled=False),
            ):
                self._before_reading()
                with internals.without_function_modes():
                    reference.run_as_recorded(self.nodes, self.addresses())

    # What a model calls. Each of these makes any number of calls of operators.

    def on_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, tensors, given = name_of(function), [], []  # type: ignore[var-annotated]
        original = args, tuple(kwargs.items())
        whole = name != "__getitem__" or lengths.keeps_all(args[1])
        args = _collect(args, tensors, given)
        kwargs = {key: _collect(value, tensors, given) for key, value in kwargs.items()}
        if self.abandoned is not None:
            return function(*args, **kwargs)
        for tensor in tensors:
            self.used_inputs.update(self._input_numbers.get(id(tensor), ()))
        if name in CONSTANT_FACTS:
            return function(*args, **kwargs)
        if name in _MEMORY_ACCESSES or (name == "tensor_split" and len(tensors) > 1):
            self.abandon(f"reads a tensor's memory with {name}")
        elif tensors and (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")):
            self.abandon("turns on gradients or autocast")
        elif (odd := next((t for t in tensors if not _is_plain(t)), None)) is not None:
            if not isinstance(odd, WeightView):
                self.abandon(f"uses a tensor that is a {type(odd).__name__} on {odd.device}")
            # A quantized layer's `weight` turns some functions into our operators.
            for varying in (*self._sources_of(t for t in tensors if _is_plain(t)), *given):
                varying.fix(name)
            return function(*args, **kwargs)
        if self.abandoned is not None:
            return function(*args, **kwargs)

        sources = self._sources_of(tensors)
        if not sources and not given:
            return self._call(name, function, args, kwargs)[0]
        if name in ("shape", "size"):
            shape = self._read_shape(args[0], sources)
            return shape[dims[0]] if (dims := (*args[1:], *kwargs.values())) else shape
        arguments, first = map_leaves(original, self._seen), len(self.nodes)
        result, is_step = self._call(name, function, args, kwargs)
        self.log.append(
            Logged(
                function, arguments, map_leaves(result, self._seen), range(first, len(self.nodes))
            )
        )
        rearranges = name in _REARRANGEMENTS or (name == "__getitem__" and whole)
        if rearranges and sources:
            for varying in given:
                varying.equals.update(sources)
        elif not is_step and not (name in _CONVERSIONS and result is args[0]):
            for varying in (*sources, *given):
                varying.use(name)
            if given and isinstance(result, Tensor):
                self._derived.setdefault(self.view_of(result).buffer, set()).update(given)
        return result

    def _read_shape(self, tensor: Tensor, sources: set[Varying]) -> Any:
        first, *others = sorted(sources, key=lambda varying: varying.whole.buffer)
        for other in others:
            if other.length == first.length:
                other.equals.add(first)
            else:
                other.fix("a shape that depends on two lengths")
        shape = lengths.shape_of(self.view_of(tensor), first)
        self.log.append(Logged(None, self._seen(tensor), map_leaves(shape, self._seen), range(0)))
        return shape

    def _seen(self, value: Any) -> Any:
        if type(value) is slice:
            return slice(*map(self._seen, (value.start, value.stop, value.step)))
        if isinstance(value, Tensor):
            return Seen(self._serials.setdefault(value, next(self._serial)), self.view_of(value))
        return value.varying if type(value) is Length else value

    def _sources_of(self, tensors: Iterable[Tensor]) -> set[Varying]:
        known = [self._buffers.get(tensor.untyped_storage()) for tensor in tensors]
        found = [self._derived.get(buffer[0], ()) for buffer in known if buffer]
        return {varying for each in found for varying in each if varying.fixed_by is None}

    def _call(self, name: str, function: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        """Also returns whether the call is attention, or a step of it."""
        if name == "scaled_dot_product_attention" and (found := attention.fused(*args, **kwargs)):
            self._attend(attention.Call(*substitute(found[1], Tensor, self.view_of)))
            return found[0], True
        result = function(*args, **kwargs)
        if self.abandoned is not None or not self._recognizer.wants(name):
            return result, False
        views = substitute((result, args, tuple(kwargs.items())), Tensor, self.view_of)
        meaning = self._recognizer.follow(name, views[0], views[1], dict(views[2]))
        if isinstance(meaning, attention.Call):
            self._attend(meaning, recognized=True)
        return result, bool(meaning)

    def _attend(self, call: attention.Call, *, recognized: bool = False) -> None:
        call = attention.without_repeats(
            call, lambda v: None if v.offset else self._copies.get(v.buffer)
        )
        reads = tuple(view for view in call[:5] if view is not None)
        self._add(Node(native.attend, tuple(call), (), reads, (), (call.out,), recognized))
        self._derived.pop(call.out.buffer, None)

    # What reaches the dispatcher.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _kind_of(op)
        if kind == "reshaping" and any(args[0] is t for t in self.external.values()):
            self.single_use = "changes the shape of a tensor that it was given"
        if self.abandoned is not None or kind in ("view", "reshaping", "literal"):
            return op(*args, **kwargs)
        if kind == "composite":
            with self:
                return internals.run_composite(op, *args, **kwargs)
        with internals.without_function_modes():
            try:
                if any(issubclass(own, Tensor) and own not in _PLAIN_TENSORS for own in types):
                    raise _Unrecordable("reads a quantized layer's weight as floats")
                if kind != "operation":
                    raise _Unrecordable(kind)
                return self._record(op, args, kwargs)
            except _Unrecordable as reason:
                self.abandon(str(reason))
            return op(*args, **kwargs)

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        reads: list[View] = []

        def read(tensor: Tensor) -> View:
            reads.append(self.view_of(tensor))
            return reads[-1]

        views, named = substitute((args, tuple(kwargs.items())), Tensor, read)
        anywhere = substitute((views, named), View, lambda v: View(0, 0, *v[2:]))
        layouts = _layouts_of(op, anywhere, tuple(map(type, args)), torch.get_default_dtype())
        if op._schema.is_mutable:
            self._add(Node(op, views, named, tuple(reads), changed=views[:1]))
            return args[0]
        results = [torch.empty_strided(sizes, strides, dtype=t) for t, sizes, strides in layouts]
        for result in results:
            buffer, storage = self._next_buffer(), result.untyped_storage()
            self._buffers[storage], self.sizes[buffer] = (buffer, 0), storage.nbytes()
        self._add(Node(op, views, named, tuple(reads), made=tuple(map(self.view_of, results))))
        if op is aten.clone.default and results[0].is_contiguous():
            self._copies[self.nodes[-1].made[0].buffer] = reads[0]
        returned = op._schema.returns
        is_list = len(returned) == 1 and isinstance(returned[0].type, torch.ListType)
        return results if is_list else results[0] if len(returned) == 1 else tuple(results)

    def _add(self, node: Node) -> None:
        self.nodes.append(node)
        sources = {varying for view in node.reads for varying in self._derived.get(view.buffer, ())}
        for view in node.writes if sources else ():
            self._derived.setdefault(view.buffer, set()).update(sources)
        for view in node.changed:
            self._recognizer.forget(view.buffer)
            self._copies = {
                b: v for b, v in self._copies.items() if view.buffer not in (b, v.buffer)
            }


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in _PLAIN_TENSORS
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def _collect(value: Any, tensors: list[Tensor], given: list[Varying]) -> Any:
    """Finds the tensors and the Lengths in a function's argument, and makes the latter integers."""
    kind = type(value)
    if kind is Length:
        given.append(value.varying)
        return value.varying.length
    if kind in (tuple, list, lengths.Shape):
        return (list if kind is list else tuple)([_collect(v, tensors, given) for v in value])
    if kind is slice:
        return slice(*_collect((value.start, value.stop, value.step), tensors, given))
    if isinstance(value, Tensor):
        tensors.append(value)
    return value


@functools.cache
def _kind_of(op: Any) -> str:
    """One of five words, or else why it cannot be recorded."""
    if op.namespace != "aten":
        return "operation" if op in _OUR_OPERATORS else f"calls {op}"
    if internals.is_composite(op):
        return "composite"
    if op.is_view or op.overloadpacket in _UNMARKED_VIEWS:
        return "view"
    if torch.Tag.inplace_view in op.tags:
        return "reshaping"
    if op.overloadpacket in _LITERALS:
        return "literal"
    # The fused attention of torch is marked as random, whatever its dropout.
    if _UNPREDICTABLE & {*op.tags} and "attention" not in op.name():
        random = torch.Tag.nondeterministic_seeded in op.tags
        return f"draws random numbers with {op}" if random else "reads a value out of a tensor"
    changed = [i for i, a in enumerate(op._schema.arguments) if a.alias_info and a.is_write]
    in_place = changed == [0] and isinstance(op._schema.arguments[0].type, torch.TensorType)
    return "operation" if in_place or not changed else f"gives {op} a tensor to write to"


@functools.lru_cache(maxsize=4096)
def _cached_layouts(op: Any, arguments: Any, *_: Any) -> Any:
    def on_meta(view: View) -> Tensor:
        return torch.empty_strided(view.sizes, view.full_strides, dtype=view.dtype, device="meta")

    args, named = substitute(arguments, View, on_meta)
    kwargs = dict(named)
    if str(kwargs.get("device") or "cpu") != "cpu" or kwargs.get("dropout_p"):
        raise _Unrecordable(f"calls {op} for another device, or with dropout")
    if (
        op.overloadpacket is aten._grouped_mm
    ):  # whose meta kernel takes bf16 alone, unlike the CPU's
        shape = op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).shape
        return [(args[0].dtype, shape, torch.empty(shape, device="meta").stride())]
    if any(argument.name == "device" for argument in op._schema.arguments):
        kwargs["device"] = "meta"
    return [(t.dtype, t.shape, t.stride()) for t in reference.tensors_in(op(*args, **kwargs))]


def _layouts_of(op: Any, *key: Any) -> Any:
    """The dtype, sizes and strides of each result, as torch's meta kernel gives them."""
    try:
        return _cached_layouts(op, *key)
    except _Unrecordable:
        raise
    except Exception as error:  # if the call itself is wrong, torch's own kernel will say why
        raise _Unrecordable(f"calls {op}, whose result's shape is not known ahead") from error
