"""A checkpoint's model on the meta device, and the entry that each of its weights comes from."""

import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from woqgemm.checkpoints.entries import Checkpoint, Entry, is_plain_float
from woqgemm.checkpoints.settings import Settings
from woqgemm.models import experts, selection

_EXPERT_KEY = re.compile(r"(.*)\.(\d{1,9})\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Each is built before any tensor can show that the config is wrong.
_MAX_COUNTS = {"layer": 1024, "expert": 16384}
_COUNT_KEY = re.compile(r"(?:n|num|encoder|decoder)_(?:\w+_)?(layer|expert)s?", re.IGNORECASE)
_SLAB_ROWS = 1024


class Blueprint:
    """`keys` maps a parameter's name to its entry's, where transformers only renames it.

    `expert_keys[module][expert, projection]` is for experts that are stored one by one.
    """

    def __init__(self, checkpoint: Checkpoint, model_class: Any, dtype: torch.dtype | None) -> None:
        self.entries = checkpoint.entries
        self.config = _parse_config(checkpoint.config)
        self.dtype = dtype or _own_dtype(self.config, self.entries)
        self._build(model_class)
        if (
            self.config.get_text_config().to_dict().get("tie_word_embeddings")
            and self._ties_differ()
        ):
            for config in (self.config, self.config.get_text_config()):
                config.tie_word_embeddings = False
            self._build(model_class)
        self._check_entries()

    def layers(self, skip: Iterable[str] = ()) -> list[list[str]]:
        """For each weight that can be quantized, its layers and then its embeddings."""
        groups = selection.names_by_weight(nn.ModuleDict({"model": self.model}), list(skip))
        return [[name.removeprefix("model.") for name in names] for names in groups]

    def experts(self, skip: Iterable[str] = ()) -> list[str]:
        return [
            name
            for name, module in self.model.named_modules()
            if experts.is_supported(module) and not any(selection.matches(name, p) for p in skip)
        ]

    def sharers(self, layer: str) -> list[str]:
        """All names of `layer`'s weight."""
        return self._names[id(self.model.get_submodule(layer).weight)]

    def key_of(self, layer: str) -> str | None:
        return next((self.keys[name] for name in self.sharers(layer) if name in self.keys), None)

    def _build(self, model_class: Any) -> None:
        model_class = model_class or _own_class(self.config)
        build = getattr(model_class, "from_config", None) or model_class._from_config
        try:
            with torch.device("meta"):
                self.model: Any = build(self.config, dtype=self.dtype)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # a model's constructor may raise anything for a bad size
            raise ValueError(
                f"the config does not make a {model_class.__name__}: {error!r}"
            ) from error
        self.tensors = self.model.state_dict(keep_vars=True)
        self._names: dict[int, list[str]] = {}
        for name, tensor in self.tensors.items():
            self._names.setdefault(id(tensor), []).append(name)
        self._match_keys()

    def _match_keys(self) -> None:
        rules = get_model_conversion_mapping(self.model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        context = (self.model.base_model_prefix, self.tensors)
        supported = set(self.experts())
        self.keys: dict[str, str] = {}
        self.expert_keys: dict[str, dict[tuple[int, str], str]] = {}
        for key in self.entries:
            if match := _EXPERT_KEY.fullmatch(key):
                stacked, _ = rename_source_key(f"{match[1]}.down_proj", renamings, [], *context)
                if (module := stacked.removesuffix(".down_proj")) in supported:
                    place = (int(match[2]), _MIXTRAL_NAMES.get(match[3], match[3]))
                    self.expert_keys.setdefault(module, {})[place] = key
                    continue
            name, converter = rename_source_key(key, renamings, converters, *context)
            if name not in self.tensors and key in self.tensors:
                name, converter = key, None
            if name in self.tensors and converter is None:
                self.keys[name] = key

    def _ties_differ(self) -> bool:
        """Whether weights that the config ties are stored twice, with different values."""
        for names in self._names.values():
            stored = [self.entries[self.keys[name]] for name in names if name in self.keys]
            if not all(_same(stored[0], other) for other in stored[1:]):
                return True
        return False

    def _check_entries(self) -> None:
        for name, key in self.keys.items():
            self._check_entry(key, self.tensors[name])
        for name, keys in self.expert_keys.items():
            module = self.model.get_submodule(name)
            if len(keys) > len(module.down_proj) * len(experts.PROJECTIONS):
                raise ValueError(
                    f"{name} has more experts than the config's {len(module.down_proj)}"
                )
            for projection in experts.PROJECTIONS:
                stacked = getattr(module, experts.stacked_name(projection))
                wanted = experts.unstack(module, stacked, projection)
                for expert in range(len(wanted)):
                    if (expert, projection) not in keys:
                        raise ValueError(
                            f"{name}.{expert}.{projection}.weight is missing from the checkpoint"
                        )
                    self._check_entry(keys[expert, projection], wanted[0])

    def _check_entry(self, key: str, wanted: torch.Tensor) -> None:
        entry = self.entries[key]
        if entry.shape != wanted.shape and not (entry.quantized and self._is_conv1d(wanted, entry)):
            raise ValueError(
                f"{key} has shape {list(entry.shape)}; the config needs {list(wanted.shape)}"
            )
        if wanted.is_floating_point() and not entry.quantized and not is_plain_float(entry.dtype):
            raise ValueError(f"{key} has dtype {entry.dtype}, but no scales in a known scheme")

    def _is_conv1d(self, wanted: torch.Tensor, entry: Entry) -> bool:
        """A quantized weight is [N, K] even where the float one is [K, N]."""
        owners = [name.rpartition(".")[0] for name in self._names.get(id(wanted), [])]
        is_conv1d = any(selection.is_conv1d(self.model.get_submodule(owner)) for owner in owners)
        return is_conv1d and entry.shape[::-1] == wanted.shape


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


def _parse_config(values: dict[str, Any]) -> Any:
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
        return config_class.from_dict(values)
    except Exception as error:  # its validators raise classes of several libraries
        raise ValueError(f"the config is not valid for {model_type}: {error}") from error


def _own_class(config: Any) -> Any:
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


def _own_dtype(config: Any, entries: dict[str, Entry]) -> torch.dtype:
    stated = (config.dtype, *(entry.dtype for entry in entries.values()))
    usable = (torch.float32, torch.bfloat16, torch.float16)
    return next((dtype for dtype in stated if dtype in usable), torch.float32)


def _same(a: Entry, b: Entry) -> bool:
    if a.quantized or b.quantized or (a.shape, a.dtype) != (b.shape, b.dtype) or not a.shape:
        return False
    # Mapped anew for each slab, so that neither is ever resident as a whole.
    return all(
        torch.equal(a.read_tensor()[i : i + _SLAB_ROWS], b.read_tensor()[i : i + _SLAB_ROWS])
        for i in range(0, a.shape[0], _SLAB_ROWS)
    )
