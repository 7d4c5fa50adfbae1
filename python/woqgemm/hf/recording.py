"""Records one call of a layer, gets its result computed, and says whether it can be replayed."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from woqgemm.hf.arguments import Arguments, NotingLayers
from woqgemm.hf.binding import Binding, SingleUse
from woqgemm.hf.replay import Replay
from woqgemm.models.weight_view import WeightView
from woqgemm.program import deferred, internals, native, reference
from woqgemm.program.graph import APPEND, Node, needed_nodes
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
_checked: set[int] = set()  # hashes of the kinds of prompt that have passed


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
        addresses = recorder.addresses()
        graph = self._make_graph(addresses, is_prompt)
        state = (self._watcher, self._scope.appends, self._cache_layers, self._before)
        binding = Binding(self._module, self._call, self._count, recorder, *state)
        replay: Replay | str
        try:
            replay = binding.make_replay(result, graph, addresses, is_prompt)
            _called_by[type(self._module)] = self._watcher.called
        except SingleUse as reason:
            replay = str(reason)
        if is_prompt or isinstance(replay, Replay):
            call = self._make_call(lower(graph), addresses, is_prompt)
            try:
                self._queue(call, addresses)
                return call.executable, replay
            except reference.Mismatch as mismatch:
                replay = f"failed its check as a program: {mismatch}"
        self._scope.settle()
        reference.run_as_recorded(recorder.nodes, addresses)
        return None, replay

    def _make_graph(self, addresses: dict[int, int], is_prompt: bool) -> Graph:
        recorder = self._recorder
        nodes = needed_nodes(recorder.nodes, addresses)
        described = _read_by_attention_alone(nodes, recorder.varying)
        growing = [varying for varying in recorder.varying.values() if varying.grows]
        if not is_prompt and any(v.used_by and not v.fixed_by for v in growing):
            sources = [varying for varying in growing if not varying.fixed_by]
            with contextlib.suppress(deferred.Undeferrable):
                kept = addresses.keys() & recorder.sizes.keys()
                nodes = needed_nodes(
                    deferred.defer(recorder.nodes, recorder.log, sources, kept), addresses
                )
                described |= {varying.whole.buffer for varying in sources}
                for varying in sources:  # what has one shape at both ends has it between them
                    varying.used_by, varying.low = None, varying.length
                    varying.high = min(varying.high, varying.length + deferred.LONGER)
        for varying in recorder.varying.values():
            if varying.used_by:
                varying.fix(varying.used_by)
        made = {view.buffer for node in nodes for view in node.writes} - addresses.keys()
        return Graph(tuple(nodes), tuple((b, recorder.sizes[b]) for b in sorted(made)), described)

    def _make_call(
        self, executable: Executable, addresses: dict[int, int], is_prompt: bool
    ) -> Call:
        scope, recorder, described = self._scope, self._recorder, executable.graph.described
        fixed = executable.slots.keys() - described
        scope.masks.write([tensor for b, tensor in recorder.external.items() if b in fixed])
        words = [0] * executable.argument_count
        for buffer, slot in executable.slots.items():
            if buffer in fixed:
                words[slot] = addresses[buffer]
            else:
                tensor = recorder.external[buffer]
                words[slot : slot + DESCRIBED_WORDS] = scope.describe(tensor, executable)
        storages = recorder.storages()
        outputs = {b: storages[b] for b in fixed if b in recorder.sizes}
        held = storages, [*scope.masks.unwritten.values()]
        return Call(executable, words, held, outputs, self._count if is_prompt else None)

    def _queue(self, call: Call, addresses: dict[int, int]) -> None:
        """The first call of an executable is checked. For prompts, one length stands for all."""
        scope, nodes, executable = self._scope, self._recorder.nodes, call.executable
        kind = hash(tuple((node.op, *[view.dtype for view in node.writes]) for node in nodes))
        if executable.is_checked or (call.tokens and kind in _checked):
            scope.queue.append(call)
            return
        is_rehearsal = bool(call.tokens) and self._make_up_inputs()
        if not is_rehearsal:
            scope.flush()
        is_large = max(self._recorder.sizes.values(), default=0) > _MOST_CHECKED_BYTES
        if call.tokens and (is_large or scope.masks.unwritten):
            nodes = list(executable.graph.nodes)
        reference.check(nodes, addresses, lambda: scope.run([call]), scope.attend)
        executable.is_checked = True
        _checked.update([kind] if call.tokens else [])
        scope.queue += [call] if is_rehearsal else []

    def _make_up_inputs(self) -> bool:
        """Fills the inputs with noise, if the queue is yet to write them all.

        A check of the head can then leave the last layer in the queue. There it is computed for
        the last token alone, in this call as in later ones, and so with the same bits.
        """
        recorder = self._recorder
        unwritten = {storage for call in self._scope.queue for storage in call.outputs.values()}
        if any(node.changed for node in recorder.nodes) or not all(
            t.untyped_storage() in unwritten and t.is_floating_point() for t in recorder.inputs
        ):
            return False
        for tensor in recorder.inputs:
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            whole.normal_(generator=torch.Generator().manual_seed(0))
        return True


def _read_by_attention_alone(nodes: list[Node], varying: dict[int, Varying]) -> frozenset[int]:
    """The varying buffers that only attention reads, and whole. Notes what uses the others."""
    found, other = set(), set()
    for node in nodes:
        places = {native.attend: slice(1, 4), APPEND: slice(1, 2)}.get(node.op, slice(0))
        wholes = [view for view in node.args[places] if view is not None]
        own = [
            varying[v.buffer]
            for v in wholes
            if v.buffer in varying and varying[v.buffer].whole == v
        ]
        rest = [*node.reads, *node.writes]
        for one in own:
            found.add(one.whole.buffer)
            rest.remove(one.whole)
            one.equals.update(own)
            if len(own) < len(wholes):
                one.use("attention with operands of a fixed length")
            elif node.op is native.attend and node.args[-1]:
                one.fix("a causal mask")
        for view in rest:
            if view.buffer in varying:
                varying[view.buffer].use(str(node.op))
                other.add(view.buffer)
    return frozenset(found - other)
