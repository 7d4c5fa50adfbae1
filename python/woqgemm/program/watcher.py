"""Finds all that a module's Python could have read, so that a change to any of it is noticed.

While the module runs, a profile hook sees each function that it calls. The names in those functions
say which attributes and globals they can read, and these are followed from the module.
"""

import contextlib
import dis
import functools
import gc
import importlib.util
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from woqgemm.program.guards import ABSENT, Guards

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, slice, frozenset)
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C
_WRAPPERS = (types.MethodType, staticmethod, classmethod, property, functools.partial)
_MOST_FOLLOWED = 512  # of a container's items; a larger one is a registry, and is read by name
_IMPORT = dis.opmap["IMPORT_NAME"]
# Functions in C whose results depend only on their arguments, by their module or their object's.
_PURE_MODULES = {"builtins", "torch", "math", "_operator", "_functools", "itertools", "_abc"}
_PURE_MODULES |= {"collections", "_collections", "re", "_warnings", "_weakref"}
_PURE_FUNCTIONS = (sys.getrecursionlimit,)  # inspect.signature calls it
_IMPURE_BUILTINS = {"print", "input", "open", "exec", "eval", "breakpoint"}
# The recording itself; and a layer that logs is still recorded, though its program says nothing.
_UNWATCHED = (
    "woqgemm.program",
    "woqgemm.hf",
    "torch.overrides",
    "torch._ops",
    "logging",
    "warnings",
)
# These matter only to gradients, or beside a forward hook.
_IDLE_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name) - {
    "_forward_hooks",
    "_forward_pre_hooks",
}

Called = dict[int, tuple[types.CodeType, dict[str, Any]]]  # by its id, a code and its globals


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """Strings count, since `getattr` may get them."""
    strings = [c for c in code.co_consts if type(c) is str and c.isidentifier()]
    return frozenset((*code.co_names, *strings)) - _IDLE_HOOKS


@functools.lru_cache(maxsize=4096)
def _imports_in(code: types.CodeType, package: str | None) -> list[str]:
    """The modules that a function imports for itself."""
    if _IMPORT not in code.co_code[::2]:
        return []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # The count of leading dots is pushed two instructions before.
    return [
        importlib.util.resolve_name("." * steps[i - 2].argval + step.argval, package)
        for i, step in enumerate(steps)
        if step.opcode == _IMPORT and (package or not steps[i - 2].argval)
    ]


class Watcher:
    """Makes the guards for one run of `module`. Each thing is noted before code can change it.

    `own` guards the module's tree, and `shared` what a model's layers have in common: classes,
    functions, globals and a config. Neither keeps `module` itself alive, or guards its type.

    `expected` is what a similar module has called: starting from that is quicker. Functions of the
    Python modules in `ignored` are taken to do nothing. `on_foreign` is told of a function in C
    that may do anything, before that runs.
    """

    def __init__(
        self,
        module: nn.Module,
        expected: Called,
        ignored: tuple[str, ...],
        on_foreign: Callable[[str], None],
    ) -> None:
        self.own, self.shared = Guards(), Guards()
        self.called: Called = {}
        self.unwatchable: str | None = None  # what the module can read, though no guard can
        self._module, self._on_foreign = module, on_foreign
        self._ignored = tuple(f"{name}." for name in _UNWATCHED + ignored)
        self._reached: dict[int, Any] = {}
        self._watched_code: dict[int, types.CodeType] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}  # what is watched in each, by its id
        # What to follow further once more names, or a function's own code, have been seen.
        self._attributes: list[tuple[dict[str, Any], Guards]] = []
        self._uncalled: dict[int, list[types.FunctionType]] = {}

        watched = [
            (code, own) for code, own in expected.values() if self._is_watched(own.get("__name__"))
        ]
        self._names: set[str] = set().union(*[_names_in(code) for code, _ in watched])
        self._reach(module, self.own)
        for code, namespace in watched:
            self._note_code(code, namespace)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        was_collecting = gc.isenabled()
        gc.disable()  # or any object's finalizer could run, and count as the module's code
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            if was_collecting:
                gc.enable()
            # cProfile's hook is no callable, and cannot be given back.
            previous.enable() if hasattr(previous, "enable") else sys.setprofile(previous)

    def _on_event(self, frame: types.FrameType, event: str, called: Any) -> None:
        if event == "call":
            if (key := id(frame.f_code)) not in self.called:
                self.called[key] = frame.f_code, frame.f_globals
                self._note_code(frame.f_code, frame.f_globals)
        elif (
            event == "c_call"
            and id(frame.f_code) in self._watched_code
            and not self._is_pure(called)
        ):
            self._on_foreign(f"calls {called.__qualname__}")

    def _is_pure(self, function: Any) -> bool:
        owner, name = function.__self__, function.__name__
        if type(owner) is ContextVar:
            return id(owner) in self._reached
        if function.__module__ or name == "__new__":
            home = function.__module__ or owner.__module__
        else:  # the class that defines the method, and not one that inherits it
            kinds = (*getattr(owner, "__mro__", ()), *type(owner).__mro__)
            found = [vars(kind)[name] for kind in kinds if name in vars(kind)]
            home = next(
                (m.__objclass__.__module__ for m in found if hasattr(m, "__objclass__")), ""
            )
        is_pure = home.partition(".")[0] in _PURE_MODULES or function in _PURE_FUNCTIONS
        return is_pure and function.__qualname__ not in _IMPURE_BUILTINS

    def _is_watched(self, home: Any) -> bool:
        return not f"{home}.".startswith(self._ignored)

    def _note_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        if id(code) in self._watched_code or not self._is_watched(namespace.get("__name__")):
            return
        self._watched_code[id(code)] = code
        names = _names_in(code)
        if new := names - self._names:
            self._names |= new
            for attributes, guards in list(self._attributes):
                self._follow(attributes, new, guards)
        imported = _imports_in(code, namespace.get("__package__"))
        for own in (namespace, *[vars(sys.modules[n]) for n in imported if n in sys.modules]):
            self._reach_globals(own, names, set())
        for function in self._uncalled.pop(id(code), ()):
            self._reach_function(function)

    def _reach_globals(self, namespace: dict[str, Any], names: Any, visited: set[int]) -> None:
        """A Python module is followed only by the names of the function that uses it."""
        visited.add(id(namespace))
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = self.shared.watch_names(namespace)
        watched = self._namespaces[id(namespace)]
        new = names.difference(watched)
        watched.update(dict.fromkeys(new, ABSENT))
        for name in namespace.keys() & names:
            value = namespace[name]
            if name in new:
                watched[name] = value
            if not isinstance(value, types.ModuleType):
                self._reach(value, self.shared)
            elif id(vars(value)) not in visited:
                self._reach_globals(vars(value), names, visited)

    def _follow(self, attributes: dict[str, Any], names: Any, guards: Guards) -> None:
        for name in attributes.keys() & names:
            self._reach(attributes[name], guards)

    def _reach_attributes(self, attributes: dict[str, Any], guards: Guards) -> None:
        guards.watch_container(attributes)
        self._attributes.append((attributes, guards))
        self._follow(attributes, self._names, guards)

    def reach(self, value: Any) -> None:
        """Watches something more that the module is given."""
        self._reach(value, self.shared)

    def _reach(self, value: Any, guards: Guards) -> None:
        if value is ABSENT or isinstance(value, _IMMUTABLE) or id(value) in self._reached:
            return
        self._reached[id(value)] = value
        if isinstance(value, dict | list | set | tuple):
            self._reach_container(value, guards)
        elif isinstance(value, Tensor):
            if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
                guards.watch_tensors([value])
        elif isinstance(value, type):
            for kind in value.__mro__[1:]:
                self.reach(kind)
            if not value.__flags__ & _IMMUTABLE_TYPE and self._is_watched(value.__module__):
                # The dict that is behind the proxy.
                self._reach_attributes(gc.get_referents(vars(value))[0], self.shared)
        elif isinstance(value, types.FunctionType):
            self._reach_function(value)
        elif isinstance(value, types.ModuleType):
            self._reach_attributes(vars(value), self.shared)
        elif self._is_watched(type(value).__module__):
            self._reach_object(value, guards)

    def _reach_function(self, function: types.FunctionType) -> None:
        if vars(function).keys() - {"__wrapped__"}:
            self.shared.watch_container(vars(function))
        if id(function.__code__) not in self._watched_code:
            self._uncalled.setdefault(id(function.__code__), []).append(function)
            return
        self.shared.watch_code(function)
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.reach(value)
        for cell in function.__closure__ or ():
            self.reach(self.shared.watch_value(functools.partial(_content_of, cell)))

    def _reach_container(self, container: Any, guards: Guards) -> None:
        is_dict, is_small = isinstance(container, dict), len(container) <= _MOST_FOLLOWED
        if is_dict and not is_small:
            return self._reach_attributes(container, guards)
        if not isinstance(container, tuple):
            guards.watch_container(container)
        for item in list(container.values() if is_dict else container) if is_small else ():
            self._reach(item, guards)

    def _reach_object(self, value: Any, guards: Guards) -> None:
        kind = type(value)
        if isinstance(value, _WRAPPERS):
            for name in ("__func__", "__self__", "fget", "func", "args", "keywords"):
                self._reach(getattr(value, name, None), guards)
        elif isinstance(value, weakref.ref):
            self._reach(value(), guards)
        elif isinstance(value, ContextVar):
            self._reach(
                guards.watch_value(functools.partial(ContextVar.get, value, ABSENT)), guards
            )
        elif isinstance(value, threading.local):
            self._reach_by_getters(value, {*vars(value), *vars(kind)} & self._names, guards)
        elif hasattr(kind, "__next__") or (
            hasattr(kind, "__setitem__") and not kind.__dictoffset__
        ):
            self.unwatchable = f"can read a {kind.__name__}, whose changes do not show"
        elif not kind.__flags__ & _IMMUTABLE_TYPE or kind is types.SimpleNamespace:
            self._reach_instance(value, guards if isinstance(value, nn.Module) else self.shared)

    def _reach_by_getters(self, value: Any, names: Any, guards: Guards) -> None:
        for name in names:
            self._reach(guards.watch_value(functools.partial(getattr, value, name, ABSENT)), guards)

    def _reach_instance(self, value: Any, guards: Guards) -> None:
        if value is not self._module:
            guards.watch_type(value)
        self.reach(type(value))
        self._reach_by_getters(value, getattr(type(value), "__slots__", ()), guards)
        if type(value).__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            self._reach_attributes(attributes, guards)
            if isinstance(value, nn.Module):  # whose code may compute the name of an attribute
                public = {name for name in attributes if name[0] != "_"}
                self._follow(attributes, public | {"_modules", "_parameters", "_buffers"}, guards)


def _content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return ABSENT
