"""Weight-only-quantized GEMM for CPUs: operators, modules and a torch.compile backend."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "PackedWeight",
    "QuantizedWeight",
    "WoqConfig",
    "WoqLinear",
    "enable",
    "explain",
    "from_pretrained",
    "quantize",
    "quantize_model",
    "report",
    "woq_linear",
]

# Names load on first use, so that the code generator and `woqgemm --help` run without torch.
_HOMES = {
    "PackedWeight": "weights",
    "QuantizedWeight": "weights",
    "WoqConfig": "hf.quantizer",
    "WoqLinear": "models",
    "enable": "inductor",
    "explain": "explaining",
    "from_pretrained": "hf.pretrained",
    "quantize": "weights",
    "quantize_model": "quantizing",
    "report": "inductor",
    "woq_linear": "linear",
}

if TYPE_CHECKING:
    from woqgemm.explaining import explain
    from woqgemm.hf.pretrained import from_pretrained
    from woqgemm.hf.quantizer import WoqConfig
    from woqgemm.inductor import enable, report
    from woqgemm.linear import woq_linear
    from woqgemm.models import WoqLinear
    from woqgemm.quantizing import quantize_model
    from woqgemm.weights import PackedWeight, QuantizedWeight, quantize


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'woqgemm' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"woqgemm.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Where torch is loaded already, register the operators now: torch.export.load looks for them.
if "torch" in sys.modules:
    importlib.import_module("woqgemm.ops")

importlib.import_module("woqgemm.migrations").find_removed_modules()
importlib.import_module("woqgemm.hf.registration").register()
