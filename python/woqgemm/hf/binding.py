"""Makes a Replay of a recorded call: what a later call must be like, and where its tensors go."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from woqgemm.hf.arguments import SCALARS, Arguments
from woqgemm.hf.cache import APPENDED_STATE, Append, GrowingLayer
from woqgemm.hf.replay import Given, Output, Replay, layout_but_length, layout_of
from woqgemm.program.guards import Guards
from woqgemm.program.lengths import Varying
from woqgemm.program.lowering import Graph, lower
from woqgemm.program.recorder import Recorder
from woqgemm.program.watcher import Watcher

_shared_guards: weakref.WeakValueDictionary[Any, Guards] = weakref.WeakValueDictionary()


class SingleUse(Exception):
    """Why a recording holds for its own call alone. It finishes the sentence "The layer ..."."""


@dataclass
class Binding:
    _module: nn.Module
    _call: Arguments
    _count: int  # of tokens in each row
    _recorder: Recorder
    _watcher: Watcher
    _appends: list[Append]
    _cache_layers: dict[tuple[int, int], tuple[Any, Any]]  # by cache and index, each and its state
    _before: list[Any]  # a copy of each of the call's containers

    def make_replay(
        self, result: Any, graph: Graph, addresses: dict[int, int], is_prompt: bool
    ) -> Replay:
        recorder, watcher, appends = self._recorder, self._watcher, self._appends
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
            self._count if is_prompt else None,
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
        for append in self._appends:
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
        appended = [recorder.external[v.whole.buffer] for a in self._appends for v in a.varying]
        known = {
            "tensors": call.tensors,
            "caches": call.caches,
            "appended": appended,
            "outputs": [],
        }

        template = functools.partial(self._template, replay, known, alive)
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

    def _template(self, replay: Replay, known: dict[str, Any], alive: set[int], value: Any) -> Any:
        """`value` with a Given for each tensor and cache. A new tensor's buffer leaves `alive`."""
        if type(value) in SCALARS:
            return value
        if type(value) in (tuple, list):
            return type(value)(self._template(replay, known, alive, item) for item in value)
        for kind, values in known.items():
            if numbers := [i for i, other in enumerate(values) if other is value]:
                replay.returns_appended |= kind == "appended"
                return Given(kind, numbers[0])
        if type(value) is not Tensor or (view := self._recorder.view_of(value)).buffer not in alive:
            raise SingleUse(f"returns a {type(value).__name__} that a program cannot make")
        alive.remove(view.buffer)
        known["outputs"].append(value)
        slot = replay.executable.slots.get(view.buffer)
        replay.outputs.append(Output.of(view, self._recorder.sizes[view.buffer], slot))
        return Given("outputs", len(replay.outputs) - 1)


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
