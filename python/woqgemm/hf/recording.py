"""Records one call of a layer, gets its result computed, and says whether it can be replayed."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from woqgemm.hf.arguments import SCALARS, Arguments, NotingLayers
from woqgemm.hf.cache import APPENDED_STATE, GrowingLayer
from woqgemm.hf.replay import Given, Replay, layout_but_length, layout_of
from woqgemm.models.weight_view import WeightView
from woqgemm.program import internals, native, reference
from woqgemm.program.graph import APPEND, Node, needed_nodes
from woqgemm.program.guards import Guards
from woqgemm.program.lengths import Varying
from woqgemm.program.lowering import DESCRIBED_WORDS, Executable, Graph, lower
from woqgemm.program.recorder import Recorder
from woqgemm.program.scope import Call
from woqgemm.program.watcher import Called, Watcher

# Its hooks stay in a model for good, but do nothing unless a call asks for outputs of the layers.
COLLECTING_MODULE = "transformers.utils.output_capturing"
_IGNORED = (COLLECTING_MODULE, "transformers.utils.logging", WeightView.__module__, "weakref")
# A check computes attention as the model spells it out, unless its scores take more than this.
_MOST_CHECKED_BYTES = 256 << 20

_called_by: weakref.WeakKeyDictionary[type, Called] = weakref.WeakKeyDictionary()
_shared_guards: weakref.WeakValueDictionary[Any, Guards] = weakref.WeakValueDictionary()
_checked: set[int] = set()  # hashes of the kinds of prompt that have passed


class SingleUse(Exception):
    """Its text finishes the sentence "The layer ..."."""


class Recording:
    """`count` is the number of tokens in each row of the call."""

    def __init__(self, scope: Any, module: nn.Module, call: Arguments, count: int) -> None:
        self._scope, self._module, self._call, self._count = scope, module, call, count
        self._recorder = Recorder(scope.settle)
        expected = _called_by.pop(type(module), {})
        self._watcher = Watcher(module, expected, _IGNORED, self._recorder.abandon)
        self._cache_layers: dict[tuple[int, int], tuple[Any, Any]] = {}  # the layer, and its state
        self._before: list[Any] = []  # a copy of each of the call's containers
        self._note_arguments()

    def _note_arguments(self) -> None:
        """Takes in what has been described since the last time."""
        call = self._call
        for tensor in call.tensors[len(self._recorder.inputs) :]:
            is_mask = tensor.dim() == 4 and tensor.shape[2] in (1, self._count)
            self._recorder.offer(tensor, None if tensor.dim() != 4 else 3 if is_mask else 2)
        self._before += [container.copy() for container in call.containers[len(self._before) :]]
        for value in (*map(type, call.caches), *call.others):
            self._watcher.reach(value)

    def _note_layer(self, cache: int, index: int, layer: Any) -> None:
        if (cache, index) not in self._cache_layers:
            with self._scope.unwatched(), internals.without_function_modes():
                self._cache_layers[cache, index] = layer, self._call.describe_layer(layer)
                self._watcher.reach(type(layer))
                self._note_arguments()

    @contextlib.contextmanager
    def _noting_layers(self) -> Iterator[None]:
        caches = {id(c): (i, c) for i, c in enumerate(self._call.caches) if "layers" in vars(c)}
        lists = [(cache, cache.layers) for _, cache in caches.values()]
        for number, cache in caches.values():
            cache.layers = NotingLayers(cache.layers, functools.partial(self._note_layer, number))
        try:
            yield
        finally:
            for cache, layers in lists:
                is_ours = type(cache.layers) is NotingLayers
                now = cache.layers.unnoted() if is_ours else cache.layers
                if list(map(id, now)) != list(map(id, layers)):
                    self._recorder.single_use = "adds or replaces a layer of the cache"
                layers[:] = now
                cache.layers = layers

    def run_forward(self, args: Any, kwargs: dict[str, Any]) -> Any:
        scope, recorder, forward = self._scope, self._recorder, type(self._module).forward
        scope.appends = []
        try:
            with self._noting_layers(), recorder, self._watcher.watching():
                scope.recorder = recorder
                try:
                    return forward(self._module, *args, **kwargs)
                finally:
                    scope.recorder = None
        except BaseException:
            recorder.abandon("raised an error")  # its cache counts the tokens already
            raise

    def finish(self, result: Any, *, is_prompt: bool) -> tuple[Executable | None, Replay | str]:
        """Queues or computes the results. Returns the executable if that is what computes them,
        and a replay or why there is none.

        A step that cannot be replayed is computed by torch, so that it has the bits of the later
        ones, which are not recorded. A prompt is worth a program for one use.
        """
        recorder = self._recorder
        if recorder.abandoned:
            return None, recorder.abandoned
        storages, addresses = recorder.storages(), recorder.addresses()
        nodes = needed_nodes(recorder.nodes, addresses)
        described = self._describable(nodes)
        used = {view.buffer for node in nodes for view in node.writes} - addresses.keys()
        graph = Graph(tuple(nodes), tuple((b, recorder.sizes[b]) for b in sorted(used)), described)
        replay: Replay | str
        try:
            replay = self._make_replay(result, graph, addresses, is_prompt)
            _called_by[type(self._module)] = self._watcher.called
        except SingleUse as reason:
            replay = str(reason)
        if is_prompt or isinstance(replay, Replay):
            executable = lower(graph)
            self._scope.masks.write(
                [
                    t
                    for b, t in recorder.external.items()
                    if b in executable.slots.keys() - described
                ]
            )
            words = [0] * executable.argument_count
            for buffer, slot in executable.slots.items():
                own = (
                    self._scope.describe(recorder.external[buffer])
                    if buffer in described
                    else [addresses[buffer]]
                )
                words[slot : slot + (DESCRIBED_WORDS if buffer in described else 1)] = own
            try:
                self._queue(
                    Call(executable, words, (storages, [*self._scope.masks.unwritten.values()])),
                    addresses,
                    is_prompt,
                )
                return executable, replay
            except reference.Mismatch as mismatch:
                replay = f"failed its check as a program: {mismatch}"
        self._scope.settle()
        reference.run_as_recorded(recorder.nodes, addresses)
        return None, replay

    def _queue(self, call: Call, addresses: dict[int, int], is_prompt: bool) -> None:
        """The first call of an executable is checked. For prompts, one length stands for all."""
        nodes, executable = self._recorder.nodes, call.executable
        kind = hash(tuple((node.op, *[view.dtype for view in node.writes]) for node in nodes))
        if executable.is_checked or (is_prompt and kind in _checked):
            self._scope.queue.append(call)
            return
        self._scope.flush()
        is_small = max(self._recorder.sizes.values(), default=0) <= _MOST_CHECKED_BYTES
        checked = nodes if is_small and not self._scope.masks.unwritten else executable.graph.nodes
        reference.check(checked, addresses, lambda: self._scope.run([call]), self._scope.attend)
        executable.is_checked = True
        _checked.update([kind] if is_prompt else [])

    def _describable(self, nodes: list[Node]) -> frozenset[int]:
        """The varying buffers that only attention reads, and whole. Fixes the others' lengths."""
        varying = self._recorder.varying
        found, other = set(), set()
        for node in nodes:
            views = (*node.reads, *node.writes)
            places = {native.attend: slice(1, 4), APPEND: slice(1, 2)}.get(node.op, slice(0))
            wholes = [view for view in node.args[places] if view is not None]
            own = [
                varying[v.buffer]
                for v in wholes
                if v.buffer in varying and varying[v.buffer].whole == v
            ]
            for one in own:
                one.equals.update(own)
                if len(own) < len(wholes) or (node.op is native.attend and node.args[-1]):
                    one.fix("attention with operands of a fixed length")
            found |= {one.whole.buffer for one in own}
            rest = list(views)
            for one in own:
                rest.remove(one.whole)
            for view in rest:
                if view.buffer in varying:
                    varying[view.buffer].fix(str(node.op))
                    other.add(view.buffer)
        return frozenset(found - other)

    def _make_replay(
        self, result: Any, graph: Graph, addresses: dict[int, int], is_prompt: bool
    ) -> Replay:
        recorder, watcher, appends = self._recorder, self._watcher, self._scope.appends
        if reason := recorder.single_use or watcher.unwatchable:
            raise SingleUse(reason)
        for varying in [varying for append in appends for varying in append.varying]:
            is_static = varying.whole.buffer not in graph.described
            if is_static or (varying.fixed_by and varying.length > self._count and not is_prompt):
                raise SingleUse(f"depends on the cache's length, through {varying.fixed_by}")
        own = {t.untyped_storage() for t in (*watcher.own.tensors, *watcher.shared.tensors)}
        inputs = self._inputs_by_buffer()
        appended = {varying.whole.buffer for append in appends for varying in append.varying}
        constants = {
            b: t for b, t in recorder.external.items() if b not in inputs and b not in appended
        }
        watcher.own.watch_tensors(constants.values())
        if not (watcher.own.hold() and watcher.shared.hold()):
            raise SingleUse("changes Python's state, such as an attribute or a list")
        if any(recorder.external[buffer].untyped_storage() in own for buffer in inputs):
            raise SingleUse("is given one of its own tensors")
        for view in [view for node in graph.nodes for view in node.changed]:
            if view.buffer in constants and constants[view.buffer].untyped_storage() not in own:
                raise SingleUse("writes to a constant")

        executable = lower(graph)
        held = [tensor.untyped_storage() for tensor in constants.values()]
        shared = _shared_guards.setdefault(watcher.shared.identity(), watcher.shared)
        replay = Replay(
            executable,
            type(self._module),
            watcher.own,
            shared,
            [0] * executable.argument_count,
            held,
        )
        for buffer in constants.keys() & executable.slots.keys():
            replay.arguments[executable.slots[buffer]] = addresses[buffer]
        self._bind_inputs(replay, inputs)
        self._bind_results(replay, result, addresses.keys() & recorder.sizes.keys())
        return replay

    def _inputs_by_buffer(self) -> dict[int, list[int]]:
        """The numbers of the tensors in each buffer of which the layer has used any."""
        recorder, found = self._recorder, {}  # type: ignore[var-annotated]
        for number, tensor in enumerate(recorder.inputs):
            found.setdefault(recorder.view_of(tensor).buffer, []).append(number)
        read = {view.buffer for node in recorder.nodes for view in node.reads}
        used = {b for b, numbers in found.items() if b in read or recorder.used_inputs & {*numbers}}
        return {buffer: numbers if buffer in used else [] for buffer, numbers in found.items()}

    def _bind_inputs(self, replay: Replay, inputs: dict[int, list[int]]) -> None:
        recorder, slots = self._recorder, replay.executable.slots
        tensors, places = recorder.inputs, {}
        for buffer, (first, *rest) in ((b, numbers) for b, numbers in inputs.items() if numbers):
            varying = recorder.varying.get(buffer)
            is_described = buffer in replay.executable.graph.described
            if buffer in slots:
                (replay.described if is_described else replay.inputs).append((slots[buffer], first))
            start = tensors[first].data_ptr()
            replay.distances += [(first, n, tensors[n].data_ptr() - start) for n in rest]
            if varying and not rest and (is_described or not varying.fixed_by):
                places[varying] = len(replay.varying)
                replay.varying.append(
                    (first, varying.axis, layout_but_length(tensors[first], varying.axis))
                )
            else:
                replay.fixed += [first, *rest]
        replay.layouts = [layout_of(tensors[number]) for number in replay.fixed]

        layers = [layer for layer, _ in self._cache_layers.values()]
        replay.cache_layers = [(*place, state) for place, (_, state) in self._cache_layers.items()]
        for append in self._scope.appends:
            if not any(append.layer is layer for layer in layers):
                raise SingleUse("appends to a cache that it was not given")
            places |= dict.fromkeys(append.varying, len(replay.varying) + len(replay.appends))
            replay.appends.append((layers.index(append.layer), append.entry, append.count))
            replay.append_slots.append(tuple(slots[v.whole.buffer] for v in append.varying))
            for varying in append.varying:
                varying.compare(append.count)  # an empty cache may be treated otherwise
        _bind_lengths(replay, places, list(recorder.varying.values()))

    def _bind_results(self, replay: Replay, result: Any, alive: set[int]) -> None:
        recorder, call = self._recorder, self._call
        appended = [
            recorder.external[v.whole.buffer] for a in self._scope.appends for v in a.varying
        ]
        outputs: list[Tensor] = []
        known = {
            "tensors": call.tensors,
            "caches": call.caches,
            "appended": appended,
            "outputs": outputs,
        }

        def template(value: Any) -> Any:
            if type(value) in SCALARS:
                return value
            if type(value) in (tuple, list):
                return type(value)(map(template, value))
            for kind, values in known.items():
                if numbers := [i for i, other in enumerate(values) if other is value]:
                    replay.returns_appended |= kind == "appended"
                    return Given(kind, numbers[0])
            if type(value) is not Tensor or (view := recorder.view_of(value)).buffer not in alive:
                raise SingleUse(f"returns a {type(value).__name__} that a program cannot make")
            alive.remove(view.buffer)
            outputs.append(value)
            slot = replay.executable.slots.get(view.buffer)
            replay.outputs.append((slot, view, recorder.sizes[view.buffer]))
            return Given("outputs", len(outputs) - 1)

        replay.result = template(result)
        growing = [
            vars(own) for own, _ in self._cache_layers.values() if isinstance(own, GrowingLayer)
        ]
        for number, (now, before) in enumerate(zip(call.containers, self._before, strict=True)):
            if type(now) is list:
                if list(map(id, now)) != list(map(id, before)):
                    replay.changes.append((number, slice(None), template(now)))
                continue
            if before.keys() - now.keys():
                raise SingleUse("takes an item out of one of its arguments")
            apart = (
                APPENDED_STATE - {"device", "dtype"}
                if any(now is state for state in growing)
                else ()
            )
            for key, value in now.items():
                if key not in apart and (key not in before or before[key] is not value):
                    replay.changes.append((number, key, template(value)))
        if alive:
            raise SingleUse("keeps a tensor that it made")


def _bind_lengths(replay: Replay, places: dict[Varying, int], everything: list[Varying]) -> None:
    """`places` has those whose length a replay looks at. The others have exactly today's."""
    for varying in everything:
        for other in varying.equals:
            if varying in places and other in places:
                replay.equal += [(places[varying], places[other])] * (
                    places[varying] != places[other]
                )
            else:
                varying.fix("a tensor of a fixed length")
                other.fix("a tensor of a fixed length")
    replay.equal = sorted({(min(pair), max(pair)) for pair in replay.equal})
    replay.ranges = sorted({(place, v.low, v.high) for v, place in places.items()})
