"""From files to tensors: a reader for each method lists the entries of a checkpoint."""

import importlib.util


def require_extra() -> None:
    for package in ("transformers", "safetensors", "gguf"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(
                f"checkpoints need the package {package}; install woqgemm with its [models] extra"
            )
