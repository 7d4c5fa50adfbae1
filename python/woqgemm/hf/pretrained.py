"""`from_pretrained`: a transformers model whose layers are quantized as they are read."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from woqgemm.checkpoints import require_extra
from woqgemm.core.memory import SMALLER_MODEL, fitting
from woqgemm.models.options import DEFAULTS, LAYER_DEFAULTS, listing_options
from woqgemm.models.tensor_parallel import Ranks

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_AS_SAVED: dict[str, Any] = dict.fromkeys(LAYER_DEFAULTS)
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "subfolder", "token")


@listing_options(takes_others=True, **_AS_SAVED)
def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    model_class: type | None = None,
    revision: str | None = None,
    process_group: Any = None,
    compile: bool = False,
    **options: Any,
) -> Any:
    """Loads a hub name, a folder or a .gguf file as an ordinary transformers model.

    `format=None` keeps a quantized checkpoint's own weights, and makes a float one int8. Layers in
    `skip` stay as they are stored. `dtype` is that of the activations and of all that is not
    quantized, and `model_class` a transformers class; both default to the checkpoint's. With a
    `process_group`, each of its ranks holds one share of the model. `compile` makes programs for
    every shape that recurs, and not only for generating. The options from `group_size` to
    `calibration` are those of `quantize_model`, and any other goes to transformers. A saved model
    keeps its own `precision` and `batch_invariant`, unless they are given.
    """
    require_extra()
    from woqgemm.checkpoints import reader
    from woqgemm.checkpoints.source import Source
    from woqgemm.hf.accelerate import record_any_shape
    from woqgemm.hf.quantizer import Opened, WoqConfig

    own = {name: options.pop(name) for name in DEFAULTS if name in options}
    quantization = WoqConfig(format, **_AS_SAVED | own)
    dtype = _dtype(options.pop("torch_dtype", None) if dtype is None else dtype)
    ranks = None if process_group is None else Ranks.of(process_group)
    if "quantization_config" in options:
        raise TypeError("give a WoqConfig's options to woqgemm.from_pretrained itself")
    name = name_or_folder
    if (file := options.pop("gguf_file", None)) is not None:
        name = os.path.join(name, file)
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    source = Source(name, revision, variant=options.pop("variant", None), **hub)
    with fitting(f"the model {source.name}", SMALLER_MODEL), bars_on_terminals():
        with source.explaining_absence():
            checkpoint = reader.open_checkpoint(source)
        quantization._opened = Opened(checkpoint, ranks if ranks and ranks.size > 1 else None)
        result = _load(source, checkpoint, model_class, dtype, quantization, options)
    if compile:
        record_any_shape(result[0] if options.get("output_loading_info") else result)
    return result


def _dtype(dtype: Any) -> torch.dtype | None:
    """transformers takes names too."""
    found = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if found not in (None, "auto", *_DTYPES):
        raise ValueError(f"dtype is {dtype!r}; it must be torch.bfloat16, float16 or float32")
    return found if found in _DTYPES else None


def _load(
    source: Any,
    checkpoint: Any,
    model_class: Any,
    dtype: torch.dtype | None,
    quantization: Any,
    options: dict[str, Any],
) -> Any:
    from woqgemm.checkpoints import config as configs
    from woqgemm.checkpoints.tokenizer import load_tokenizer
    from woqgemm.hf.loading.calibration import encode_calibration
    from woqgemm.hf.loading.float_parts import LazyTensor

    config = configs.choose_config(checkpoint.config, options)
    dtype = dtype or configs.own_dtype(config, checkpoint.entries)
    if isinstance(text := quantization._calibration, str):
        quantization._calibration = encode_calibration(load_tokenizer(source, config), text)
    # Building it once says which class an auto class stands for, and whether the config is sound.
    empty = configs.empty_model(model_class or configs.own_class(config), config, dtype)
    generation = configs.generation_config(source, checkpoint) if empty.can_generate() else None
    options = {"use_kernels": False, "dtype": dtype, "quantization_config": quantization} | options
    options["config"] = empty.config
    if source.is_ordinary and "transformers_weights" not in checkpoint.config:
        return type(empty).from_pretrained(source.location, **source.hub_options(), **options)
    # transformers cannot read these files, so it is handed their tensors.
    state = {key: LazyTensor(key, entry) for key, entry in checkpoint.entries.items()}
    options = {"generation_config": generation, "state_dict": state} | options
    result = type(empty).from_pretrained(None, **options)
    model = result[0] if options.get("output_loading_info") else result
    model.name_or_path = model.config.name_or_path = source.name
    return result


@contextlib.contextmanager
def bars_on_terminals() -> Iterator[None]:
    """transformers draws its own into any log."""
    from transformers.utils import logging

    def create(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = {"disable": None} | kwargs
        return factory(*args, **kwargs) if previous is None else previous(factory, args, kwargs)

    previous = logging.set_tqdm_hook(create)
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
