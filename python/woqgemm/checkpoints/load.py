"""`from_pretrained`: a transformers model whose layers are quantized as they are read."""

import functools
import importlib.util
import os
from collections.abc import Iterable
from typing import Any

import torch

from woqgemm.errors import require_type
from woqgemm.models import WoqLinear
from woqgemm.models.tensor_parallel import Ranks
from woqgemm.weights import GroupSize, quantize


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    skip: str | Iterable[str] = (),
    precision: str = "auto",
    batch_invariant: bool = False,
    dtype: torch.dtype | None = None,
    model_class: type | None = None,
    revision: str | None = None,
    process_group: Any = None,
) -> Any:
    """Loads a hub name, a folder or a .gguf file as an ordinary transformers model.

    `format=None` keeps a quantized checkpoint's own weights, and makes a float one int8. Layers in
    `skip` stay as they are stored. `dtype` is that of the activations and of all that is not
    quantized, and `model_class` a transformers class; both default to the checkpoint's. With a
    `process_group`, each of its ranks holds one share of the model. The other options are those
    of `quantize_model`.
    """
    require_extra()
    from woqgemm.checkpoints import assembly, reader
    from woqgemm.checkpoints.blueprint import Blueprint
    from woqgemm.checkpoints.source import Source

    require_type("format", format, str, optional=True)
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype is {dtype!r}; it must be torch.bfloat16, float16 or float32")
    quantizer = functools.partial(
        quantize, format=format or "int8", group_size=group_size, symmetric=symmetric
    )
    options: dict[str, Any] = {"precision": precision, "batch_invariant": batch_invariant}
    WoqLinear(quantizer(torch.zeros(1, 32)), **options)  # refuses a bad option before a download
    ranks = None if process_group is None else Ranks.of(process_group)

    source = Source(name_or_folder, revision)
    checkpoint = reader.open_checkpoint(source)
    request = assembly.Request(
        format=format or (None if checkpoint.quantized else "int8"),
        quantizer=quantizer,
        skip=[skip] if isinstance(skip, str) else list(skip),
        options=options,
        ranks=ranks if ranks is not None and ranks.size > 1 else None,
    )
    model = assembly.assemble(Blueprint(checkpoint, model_class, dtype), request)
    assembly.finish(model, source, checkpoint)
    return model


def require_extra() -> None:
    for package in ("transformers", "safetensors", "gguf"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(
                f"checkpoints need the package {package}; install woqgemm with its [models] extra"
            )
