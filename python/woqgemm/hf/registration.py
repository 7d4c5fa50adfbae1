"""Makes woqgemm known to transformers and PEFT, whichever is imported first.

Neither has entry points for that, and importing them here would take seconds.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterImport:
    """A finder that leaves the finding to the others, and goes away when it has served."""

    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self.name, self.then = name, then

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self.name:
            return None
        sys.meta_path.remove(self)
        if (spec := importlib.util.find_spec(name)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            self.then()

        loader.exec_module = execute_and_register
        return spec


def _after_import(name: str, then: Callable[[], object]) -> None:
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _AfterImport(name, then))


def register() -> None:
    load = importlib.import_module
    _after_import("transformers.quantizers.auto", lambda: load("woqgemm.hf.quantizer"))
    _after_import("peft.peft_model", lambda: load("woqgemm.hf.peft").install())
