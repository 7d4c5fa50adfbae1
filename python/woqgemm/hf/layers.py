"""Decides for each call of a layer whether to replay it, to record it, or to leave it to torch."""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers.utils.output_capturing import _active_collector

from woqgemm.hf.arguments import Arguments
from woqgemm.hf.cache import Append, grow_in_place
from woqgemm.hf.recording import COLLECTING_MODULE, Recording
from woqgemm.hf.replay import MISS, Replay
from woqgemm.program import internals, scope
from woqgemm.program.lowering import Executable

# A call of up to this many tokens a row is a step, of which there are few shapes.
MOST_STEP_TOKENS = 16
# Each new length of prompt is recorded, which takes milliseconds a layer. Joining its operations
# saves as much from about this many values in the hidden state.
LEAST_PROMPT_VALUES = 1 << 18
# A smaller call without a cache loses more to the scope's Python than native attention saves.
LEAST_WATCHED_VALUES = 1 << 15
# With `compile=True`, any other shape is recorded once it has come this often.
RECURRENCES = 7

_CALL_WITHOUT_HOOKS = nn.Module._call_impl.__code__  # with hooks, a function in it calls `forward`

_SMALL = object()  # a MISS that needs no watching

_MOST_KINDS = 48  # of call that a layer remembers
_MOST_REPLAYS = 4  # for each kind, which differ in their tensors' layouts or in a length's range
# After this many recordings in a row that are never replayed, a layer waits longer and longer
# between tries. One that could have been replayed is more hopeful: the model may just have changed.
_FREE_TRIES = 3
_FREE_REPLAYABLE_TRIES = 16


class ModelCall(scope.Scope):
    def __init__(self, generates: bool) -> None:
        super().__init__()
        self.generates = generates
        self.appends: list[Append] = []  # of the recording that is under way
        self.caches: list[Any] = []  # that have our layers already
        self.caller: int | None = None  # see _stock_caller
        self.follows_program: bool | None = None  # if the last layer ran as one: whether a prompt's


@dataclass
class _Kind:
    """Calls with one description."""

    replays: list[Replay] = field(default_factory=list)
    wasted: int = 0  # recordings since one was last replayed
    waiting: int = 0  # calls that go to torch before the next recording
    reason: str = "has not had this shape often yet"


class LayerRunner:
    """A layer's `forward`. A `follower`, such as the head, joins the layers' programs or none."""

    def __init__(self, follower: bool, any_shape: bool) -> None:
        self.follower = follower
        self.any_shape = any_shape
        self.last: Executable | str | None = None  # what ran its last call, or why torch did
        self._kinds: dict[Any, Any] = {}  # each a _Kind, the latest last

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call: Any = None if torch.compiler.is_compiling() else scope.current()
        if call is not None and call.recorder is None and call.is_undisturbed():
            caller = _stock_caller(sys._getframe(2))
            if caller is None or caller != call.caller:
                call.verified.clear()
            call.caller = caller
            result = self._run(call, module, args, kwargs)
            if result is not MISS and result is not _SMALL:
                return result
            call.follows_program = call.caller = None
            if result is _SMALL and not call.masks.unwritten:
                call.flush()
                with internals.without_top_function_mode():
                    return type(module).forward(module, *args, **kwargs)
        return type(module).forward(module, *args, **kwargs)

    def _leave(self, reason: str) -> Any:
        self.last = reason
        return MISS

    def _run(self, call: ModelCall, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        with internals.without_function_modes():
            given = Arguments(args, kwargs)
            for cache in given.caches[:1]:
                if not any(cache is known for known in call.caches):
                    call.caches.append(cache)
                    grow_in_place(cache)
            shape = given.tensors[0].shape if given.tensors else torch.Size()
            is_prompt = self._is_prompt(call, shape, bool(given.caches))
            if is_prompt is None and self.follower:
                return self._leave("follows a layer that is no program")
            if is_prompt is None and not (self.any_shape and len(shape) > 1 and shape.numel()):
                self.last = "is no step, and too short a prompt to gain from a program"
                return MISS if given.caches or shape.numel() >= LEAST_WATCHED_VALUES else _SMALL
            if _active_collector.get():
                return self._leave("is asked for the outputs of its parts")
            key = shape, given.key, torch.get_default_dtype()
            kind = self._kinds.pop(key, None) or _Kind(waiting=RECURRENCES * (is_prompt is None))
            self._kinds[key] = kind
            if is_prompt is None:
                is_prompt = shape.numel() >= LEAST_PROMPT_VALUES
            if len(self._kinds) > _MOST_KINDS:
                self._kinds.pop(next(iter(self._kinds)), None)
            result = self._replay(kind, call, module, given)
            if result is MISS:
                if hooked := _hooked_part(module):
                    return self._leave(f"has a hook on {hooked}")
                if kind.waiting:
                    kind.waiting -= 1
                    return self._leave(kind.reason)
                recording = Recording(call, module, given, shape[-2])
        if result is MISS:
            call.caller = None
            result = recording.run_forward(args, kwargs)
            with internals.without_function_modes():
                self._keep(kind, *recording.finish(result, is_prompt=is_prompt), is_prompt)
        call.follows_program = is_prompt if isinstance(self.last, Executable) else None
        if is_prompt and not self.follower:
            call.flush(keeping=1)  # or the queue would hold every layer's output
        return result

    def _is_prompt(self, call: ModelCall, shape: Any, has_cache: bool) -> bool | None:
        """False for a step, and None for a call that is neither."""
        if len(shape) < 2 or not shape.numel():
            return None
        if self.follower:
            return call.follows_program
        if shape[-2] <= (MOST_STEP_TOKENS if has_cache else int(call.generates)):
            return False
        return ((has_cache or call.generates) and shape.numel() >= LEAST_PROMPT_VALUES) or None

    def _replay(self, kind: _Kind, call: ModelCall, module: nn.Module, given: Arguments) -> Any:
        counts = given.counts()
        for replay in kind.replays:
            if (result := replay.run(call, module, given)) is not MISS:
                kind.wasted, self.last = 0, replay.executable
                return result
            given.shorten_to(counts)
        # Those of a module that has changed would keep its old weights alive.
        for other in list(self._kinds.values()) if kind.replays else ():
            other.replays = [replay for replay in other.replays if replay.holds(module, set())]
        return MISS

    def _keep(
        self, kind: _Kind, executable: Executable | None, replay: Replay | str, is_prompt: bool
    ) -> None:
        kind.wasted += 1
        if isinstance(replay, Replay):
            kind.replays = [replay, *kind.replays[: _MOST_REPLAYS - 1]]
            kind.reason = "gets arguments of another shape or value in each step"
        else:
            kind.reason = replay
        self.last = executable or kind.reason
        beyond = kind.wasted - (_FREE_REPLAYABLE_TRIES if executable else _FREE_TRIES)
        if beyond >= 0 and not (is_prompt and executable):
            kind.waiting = 8 ** (beyond + 2)


def _stock_caller(frame: Any) -> int | None:
    """The id of the frame in transformers that called a layer, if no hook or wrapper came between.

    Between two calls from one such frame, nothing patches a class or a global. So what the layers
    share is checked once for all of them.
    """
    if frame.f_code is not _CALL_WITHOUT_HOOKS:
        return None
    frame = frame.f_back.f_back  # beyond Module.__call__
    return id(frame) if frame.f_globals.get("__name__", "").startswith("transformers.") else None


def _hooked_part(module: nn.Module) -> str | None:
    """The layer's own hooks run around its `forward`, so only those inside it count."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return "every module"
    for name, part in module.named_modules():
        hooks = (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
        if name and any(getattr(hook, "__module__", None) != COLLECTING_MODULE for hook in hooks):
            return name  # type: ignore[no-any-return]
    return None
