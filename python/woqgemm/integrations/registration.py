"""Makes `quant_method: "woqgemm"` known to transformers, whichever of the two is imported first.

transformers has no entry points for quantizers, and importing it here would take seconds.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers.auto"
_QUANTIZER = "woqgemm.integrations.quantizer"


class _AfterRegistry:
    """A finder that leaves the finding to the others, and goes away when it has served."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            importlib.import_module(_QUANTIZER)

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def register() -> None:
    if _REGISTRY in sys.modules:
        importlib.import_module(_QUANTIZER)
    else:
        sys.meta_path.insert(0, _AfterRegistry())
