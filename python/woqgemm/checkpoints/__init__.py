"""Checkpoints: each format's reader gives entries, which an assembly puts into a model."""

import importlib.util
from typing import Any

import woqgemm


def require_extra() -> None:
    for package in ("transformers", "safetensors", "gguf"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(
                f"checkpoints need the package {package}; install woqgemm with its [models] extra"
            )


def __getattr__(name: str) -> Any:
    if name == "from_pretrained":  # 0.1.0 had it here
        return woqgemm.from_pretrained
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
