"""What a checkpoint's config says of its model: the sizes, the class and the dtype."""

import copy
import re
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from woqgemm.checkpoints.entries import Checkpoint, Entry
from woqgemm.checkpoints.gguf.file import read_header
from woqgemm.checkpoints.gguf.sampling import sampling_settings
from woqgemm.checkpoints.settings import Settings
from woqgemm.checkpoints.source import Source

# Each is built before any tensor can show that the config is wrong.
_MAX_COUNTS = {"layer": 1024, "expert": 16384}
_COUNT_KEY = re.compile(r"(?:n|num|encoder|decoder)_(?:\w+_)?(layer|expert)s?", re.IGNORECASE)


def _check_counts(config: dict[str, Any]) -> None:
    sections = [config]  # a model of several parts has a config for each
    while sections:
        for key, value in sections.pop().items():
            if isinstance(value, dict):
                sections.append(value)
            elif isinstance(value, int) and (match := _COUNT_KEY.fullmatch(key)):
                most = _MAX_COUNTS[match[1].lower()]
                if value > most:
                    raise ValueError(f"{key} is {value}; the limit is {most}")


def parse_config(values: dict[str, Any], **overrides: Any) -> Any:
    settings = Settings("config.json", values)
    model_type = settings.word("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} has no model_type {model_type!r}, and a "
            "checkpoint's own code is never run"
        )
    layers = settings.values.get("num_hidden_layers")
    if isinstance(layers, int) and layers < 1:
        raise ValueError(f"num_hidden_layers is {layers}; it must be 1 or more")
    _check_counts(values)
    config_class = transformers.CONFIG_MAPPING[model_type]
    # Some models have capitals in their keys, so a key is lowered only to one that is known.
    known = {"model_type", "architectures", "torch_dtype", "rope_theta", "rope_scaling"}
    known |= set(getattr(config_class, "__dataclass_fields__", ()))
    values = {key.lower() if key.lower() in known else key: value for key, value in values.items()}
    try:
        values = config_class._decode_special_floats(values | {"model_type": model_type})
        return config_class.from_dict(values, **overrides)
    except Exception as error:  # its validators raise classes of several libraries
        raise ValueError(f"the config is not valid for {model_type}: {error}") from error


def choose_config(values: dict[str, Any], options: dict[str, Any]) -> Any:
    """Takes out of `options` those that transformers would apply to the config."""
    config = options.pop("config", None)
    if config is None:
        config = parse_config(values)
        own = [k for k in options if hasattr(config, k) and k != "generation_config"]
        return parse_config(values, **{k: options.pop(k) for k in own}) if own else config
    if not isinstance(config, transformers.PreTrainedConfig):
        raise TypeError(f"config has type {type(config).__name__}; it must be PreTrainedConfig")
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    return config


def generation_config(source: Source, checkpoint: Checkpoint) -> Any:
    name = "generation_config.json"
    values = None if source.gguf_name else source.read_json(name)
    sampling = {}
    if source.gguf_name and (path := source.find(source.gguf_name)):
        sampling = sampling_settings(Settings("the GGUF metadata", read_header(path)[0]))
    try:
        if values is None:
            name = "config.json"
            config = transformers.GenerationConfig.from_model_config(dict(checkpoint.config))
            if not sampling:
                return config
            name = "general.sampling"
            values = config.to_diff_dict() | sampling | {"_from_model_config": False}
        return transformers.GenerationConfig.from_dict(values)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{name} is not valid: {error}") from error


def own_class(config: Any) -> Any:
    names = config.architectures
    for name in names if isinstance(names, list) else ():
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(
        config, "is_decoder"
    ):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


def own_dtype(config: Any, entries: dict[str, Entry]) -> torch.dtype:
    stated = (config.dtype, *(entry.dtype for entry in entries.values()))
    usable = (torch.float32, torch.bfloat16, torch.float16)
    return next((dtype for dtype in stated if dtype in usable), torch.float32)


def empty_model(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """On the meta device, and not yet tied."""
    is_auto = hasattr(model_class, "from_config")
    build = model_class.from_config if is_auto else model_class._from_config
    try:
        with torch.device("meta"), no_init_weights():
            return build(config, dtype=dtype, **({"trust_remote_code": False} if is_auto else {}))
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # a model's constructor may raise anything for a bad size
        raise ValueError(f"the config does not make a {model_class.__name__}: {error!r}") from error
