"""A checkpoint's model on the meta device, and the entry that each of its weights comes from."""

import inspect
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import nn

from woqgemm.checkpoints.entries import Entry, is_plain_float
from woqgemm.hf.loading import conversions, stacks
from woqgemm.models import experts, selection

_EXPERT_KEY = re.compile(r"(.*)\.(\d{1,9})\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_SLAB_ROWS = 1024


class Places:
    """`keys` maps a tensor's name to its key in a checkpoint, where transformers only renames it.

    `expert_keys[module][expert, projection]` is for experts that are stored one by one, and
    `unused` gives the name that each key would have, if the model had a place for it.
    """

    def __init__(
        self,
        renamer: conversions.Renamer,
        names: Any,
        keys: Iterable[str],
        moes: set[str],
        quantized: Container[str] = (),
    ) -> None:
        self.keys: dict[str, str] = {}
        self.expert_keys: dict[str, dict[tuple[int, str], str]] = {}
        self.unused: dict[str, str] = {}
        self.rearranges = False
        for key in conversions.in_loading_order(keys):
            if match := _EXPERT_KEY.fullmatch(key):
                module = renamer.renamed(f"{match[1]}.down_proj").removesuffix(".down_proj")
                if module in moes:
                    place = (int(match[2]), _MIXTRAL_NAMES.get(match[3], match[3]))
                    self.expert_keys.setdefault(module, {})[place] = key
                    continue
            name, rearranged = renamer.name_of(key)
            if name not in names:
                self.unused[key] = name
            elif rearranged and not (key == name and key in quantized):  # saved as the model has it
                self.rearranges = True
            else:
                self.keys[name] = key


class Blueprint(Places):
    """Checks all that can be checked without values, and ties what the checkpoint ties."""

    def __init__(self, model: Any, entries: dict[str, Entry], rules: list[Any]) -> None:
        self.model = model
        names = model.state_dict().keys()
        moes = {name for names in selection.names_of_experts(model, set()) for name in names}
        self.renamer = renamer = conversions.Renamer(model, names, rules)
        self.entries = entries = stacks.split(model, entries, renamer, moes)
        quantized = {key for key, entry in entries.items() if entry.quantized}
        super().__init__(renamer, names, entries, moes, quantized)
        self.untied: list[str] = []
        self._drop_absent_pooler()
        self._tie()
        self.tensors = model.state_dict(keep_vars=True)
        self._names: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self.tensors.items():
            self._names[id(tensor)].append(name)
        self._check_entries()
        if not self.rearranges:  # otherwise only loading shows what is missing
            refuse_missing(model, [name for name in self.tensors if not self._is_stored(name)])
        self.zero_biases = {key for key in self.unused if self._is_spare_bias(key)}
        if not getattr(model.config, "num_nextn_predict_layers", 0):  # those are to be left out
            for name in self.unused.values():
                _refuse_extra_layer(model, name)

    def sharers(self, layer: str) -> list[str]:
        """All names of `layer`'s weight."""
        return self._names[id(self.tensors[f"{layer}.weight"])]

    def key_of(self, layer: str) -> str | None:
        return next((self.keys[name] for name in self.sharers(layer) if name in self.keys), None)

    def read(self, name: str) -> torch.Tensor:
        """The float values of a parameter, which may be a view of a mapped file."""
        wanted = self.tensors[name]
        owner, _, leaf = name.rpartition(".")
        if owner not in self.expert_keys:
            key = next(self.keys[n] for n in self._names[id(wanted)] if n in self.keys)
            values = self.entries[key].read_tensor()
            return values.T if self.entries[key].quantized and self._is_conv1d(wanted) else values
        module, stacked = self.model.get_submodule(owner), torch.empty_like(wanted, device="cpu")
        for (expert, projection), key in self.expert_keys[owner].items():
            if experts.stacked_name(projection) == leaf:
                parts = experts.unstack(module, stacked, projection)
                parts[expert] = self.entries[key].read_tensor()
        return stacked

    def _is_stored(self, name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        if module in self.expert_keys and leaf in experts.STACKS:
            return True
        return any(sharer in self.keys for sharer in self._names[id(self.tensors[name])])

    def _drop_absent_pooler(self) -> None:
        """AutoModel gives an encoder a pooler, which one that was saved with a head may lack."""
        is_optional = "add_pooling_layer" in inspect.signature(type(self.model)).parameters
        if is_optional and not any(name.startswith("pooler.") for name in self.keys):
            pooler = self.model._modules.get("pooler")
            if pooler is not None and list(pooler.parameters()):
                self.model.pooler = None

    def _tie(self) -> None:
        """As in transformers, a weight that is stored with values of its own is not tied."""
        ties, groups = self.model.all_tied_weights_keys, defaultdict(list)
        for target, source in ties.items():
            groups[source].append(target)
        for source, targets in groups.items():
            stored = {n: self.entries[self.keys[n]] for n in (source, *targets) if n in self.keys}
            first = next(iter(stored.values()), None)
            for target in targets:
                owner, _, leaf = target.rpartition(".")
                entry = stored.get(target)
                if entry is None or first is None or entry is first or _same(first, entry):
                    shared = self.model.get_parameter_or_buffer(source)
                else:
                    del ties[target]
                    self.untied.append(target)
                    shared = nn.Parameter(self.model.get_parameter_or_buffer(target).detach())
                setattr(self.model.get_submodule(owner), leaf, shared)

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
                for expert, part in enumerate(wanted):
                    if (expert, projection) not in keys:
                        raise ValueError(
                            f"{name}.{expert}.{projection}.weight is missing from the checkpoint"
                        )
                    self._check_entry(keys[expert, projection], part)

    def _check_entry(self, key: str, wanted: torch.Tensor) -> None:
        entry = self.entries[key]
        # A quantized weight is [N, K] even where the float one is [K, N].
        shape = wanted.shape[:: -1 if entry.quantized and self._is_conv1d(wanted) else 1]
        if entry.shape != shape:
            raise ValueError(f"{key} has shape {list(entry.shape)}; the config needs {list(shape)}")
        if wanted.is_floating_point() and not entry.quantized and not is_plain_float(entry.dtype):
            raise ValueError(f"{key} has dtype {entry.dtype}, but no scales in a known scheme")

    def _is_conv1d(self, wanted: torch.Tensor) -> bool:
        owners = [name.rpartition(".")[0] for name in self._names.get(id(wanted), [])]
        return any(selection.is_conv1d(self.model.get_submodule(owner)) for owner in owners)

    def _is_spare_bias(self, key: str) -> bool:
        """AutoGPTQ gives every layer a bias, of zeros where the model has none."""
        weight = f"{key.removesuffix('.bias')}.weight"
        if not key.endswith(".bias") or weight not in self.entries or weight in self.unused:
            return False
        if self.entries[key].read_tensor().any():
            raise ValueError(f"{key} is not zero, but the config gives its layer no bias")
        return True


def refuse_missing(model: Any, names: list[str]) -> None:
    optional = model._keys_to_ignore_on_load_missing or ()
    if missing := [n for n in names if not any(re.search(pattern, n) for pattern in optional)]:
        more = f" and {len(missing) - 1} more that are missing" if missing[1:] else ""
        raise ValueError(
            f"{missing[0]} is missing from the checkpoint; {type(model).__name__} needs it{more}"
        )


def _refuse_extra_layer(model: Any, name: str) -> None:
    """An unused head is harmless, but a model that lacks layers of its stack answers wrongly."""
    module, prefix = model, model.base_model_prefix
    parts = name.removeprefix(f"{prefix}.").split(".")
    if prefix in model._modules and parts[0] not in model._modules:
        module = model._modules[prefix]
    for part in parts:
        child = module._modules.get(part)
        if child is None:
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            is_meant = any(re.search(pattern, name) for pattern in ignored)
            if isinstance(module, nn.ModuleList) and part.isdigit() and not is_meant:
                raise ValueError(f"{name}: the config has only {len(module)} such layers")
            return
        module = child


def _same(a: Entry, b: Entry) -> bool:
    if a.quantized or b.quantized or a.shape != b.shape or not a.shape:
        return False
    # Mapped anew for each slab, so that neither is ever resident as a whole.
    return all(
        torch.equal(a.read_tensor()[i : i + _SLAB_ROWS], b.read_tensor()[i : i + _SLAB_ROWS])
        for i in range(0, a.shape[0], _SLAB_ROWS)
    )
