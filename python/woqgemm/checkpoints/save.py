"""The tensors and the quantization_config that `save_pretrained` writes for a quantized model."""

from typing import Any

import torch
from torch import Tensor, nn

from woqgemm.checkpoints import compressed, conversions, packed
from woqgemm.checkpoints.blueprint import Places
from woqgemm.checkpoints.entries import Entry
from woqgemm.checkpoints.settings import Settings
from woqgemm.models import WoqEmbedding, WoqLinear, experts
from woqgemm.models.linear import StateWithViews
from woqgemm.models.succession import original_of
from woqgemm.models.tensor_parallel import ParallelExperts, RowParallelLinear
from woqgemm.models.weight_view import WeightView
from woqgemm.weights import PackedWeight

Stored = tuple[dict[str, Tensor], dict[str, Any]]


def stored_form(model: Any) -> Stored:
    """compressed-tensors where that holds the model exactly, and otherwise our own format."""
    contents = _Contents(model)
    return _as_compressed(contents) or _as_packed(contents)


class _Contents:
    """A model's floats, weights and experts, and where a float checkpoint of it has them."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.modules = dict(model.named_modules(remove_duplicate=False))
        if any(isinstance(m, RowParallelLinear | ParallelExperts) for m in self.modules.values()):
            raise ValueError("this rank holds only its share of the model; save one loaded whole")
        self.blocks = {n: m for n, m in self.modules.items() if isinstance(m, experts.WoqExperts)}
        self.floats: dict[str, Tensor] = {}
        self.weights: dict[str, PackedWeight] = {}
        for name, tensor in model.state_dict(destination=StateWithViews()).items():
            if self._is_held_twice(name):
                continue
            if isinstance(tensor, WeightView):
                self.weights[name] = tensor.layer.packed_weight
            else:
                self.floats[name] = tensor
        self.tied = self._drop_tied_weights()
        stand_ins = {n: torch.empty(self._shape(n), device="meta") for n in self.weights}
        for name, block in self.blocks.items():
            self.floats |= {f"{name}.{k}": bias for k, bias in experts.biases_of(block).items()}
            for stack in ("gate_up_proj", "down_proj"):
                stand_ins[f"{name}.{stack}"] = getattr(original_of(block), stack).detach()
        self.floats = conversions.without_ties(model, self.floats)
        stand_ins |= {n: t.to("meta") for n, t in self.floats.items()}
        self.renamer = conversions.Renamer(model, stand_ins, conversions.rules_of(model))
        try:  # a rule may ask the model for the shape of its float experts
            for name, block in self.blocks.items():
                model.set_submodule(name, original_of(block))
            published = conversions.as_published(model, stand_ins)
        finally:
            for name, block in self.blocks.items():
                model.set_submodule(name, block)
        self.places = Places(self.renamer, stand_ins, published, set(self.blocks))

    def _is_held_twice(self, name: str) -> bool:
        """Experts are taken from their blocks, and an embedding's own table under its name."""
        parts = name.split(".")
        owners = [self.modules.get(".".join(parts[:-depth])) for depth in (1, 2, 3)]
        is_table = isinstance(owners[1], WoqEmbedding) and parts[-2] == "linear"
        return is_table or any(isinstance(owner, experts.WoqExperts) for owner in owners)

    def _drop_tied_weights(self) -> bool:
        """Whether any weight has two names. One that transformers ties is stored once."""
        tied = len({id(weight.data) for weight in self.weights.values()}) < len(self.weights)
        for target, source in self.model.all_tied_weights_keys.items():
            weight, other = self.weights.get(target), self.weights.get(source)
            if weight is not None and other is not None and weight.data is other.data:
                del self.weights[target]
        return tied

    def _shape(self, name: str) -> torch.Size:
        original = original_of(self.modules[name.rpartition(".")[0]])
        return self.weights[name].shape if original is None else original.weight.shape

    def quantized(self) -> dict[str, PackedWeight]:
        """By their keys. One that a float checkpoint would have fused keeps the model's name."""
        found = {self.places.keys.get(name, name): weight for name, weight in self.weights.items()}
        for name, block in self.blocks.items():
            keys = self.places.expert_keys.get(name, {})
            for part, weight in block.weights():
                expert, projection = part.split(".")
                found[keys.get((int(expert), projection), f"{name}.{part}.weight")] = weight
        return found

    def published_floats(self) -> dict[str, Tensor]:
        """A float weight that would be fused with a quantized one keeps the model's name too."""
        fused = {name.rsplit(".", 2)[0] for name in self.weights if name not in self.places.keys}
        kept = {
            name: tensor
            for name, tensor in self.floats.items()
            if name not in self.places.keys and name.rsplit(".", 2)[0] in fused
        }
        rest = {name: tensor for name, tensor in self.floats.items() if name not in kept}
        return conversions.as_published(self.model, rest) | kept


def _as_packed(contents: _Contents) -> Stored:
    tensors, seen = contents.published_floats(), set()
    for key, weight in contents.quantized().items():
        tensors[key] = weight.data.clone() if id(weight.data) in seen else weight.data
        seen.add(id(weight.data))
    for name in contents.blocks.keys() - contents.places.expert_keys.keys():
        tensors |= {f"{name}.{s}": packed.placeholder() for s in ("gate_up_proj", "down_proj")}
    return tensors, packed.describe()


def _as_compressed(contents: _Contents) -> Stored | None:
    """None unless transformers can read it back, and we get the same bytes from it."""
    places = contents.places
    layers = [contents.modules[name.rpartition(".")[0]] for name in contents.weights]
    if (
        contents.tied
        or conversions.may_be_tied(contents.model, contents.weights)
        or not all(isinstance(layer, WoqLinear) and not original_of(layer) for layer in layers)
        or not places.keys.keys() >= {*contents.weights, *contents.floats}
        or places.expert_keys.keys() != contents.blocks.keys()
    ):
        return None
    tensors, scheme = contents.published_floats(), None
    ignore = _left_in_float(contents)
    for key, weight in contents.quantized().items():
        plain = weight.unpack()
        scheme = scheme or compressed.Scheme(plain.format, plain.group_size, plain.zeros is None)
        if (
            scheme.format not in ("int8", "int4", "mxfp4")
            or (plain.format, plain.group_size) != (scheme.format, scheme.group_size)
            or (plain.zeros is None) != scheme.symmetric
            or plain.in_features % (plain.group_size or 1)
            or plain.offsets is not None
            or plain.g_idx is not None
            or (plain.zeros is not None and (contents.blocks or plain.zeros.itemsize > 1))
            or (scheme.format == "mxfp4" and contents.model.dtype != torch.bfloat16)
        ):
            return None
        parts = compressed.encode(key, plain)
        if not _reads_back(key, parts, compressed.describe(scheme, []), weight):
            return None
        tensors |= parts
    return None if scheme is None else (tensors, compressed.describe(scheme, ignore))


def _left_in_float(contents: _Contents) -> list[str]:
    """Under the model's names and the checkpoint's, since readers differ in which they match."""
    names = {
        name
        for name, module in contents.modules.items()
        if not isinstance(module, WoqLinear | nn.Embedding)
        and getattr(module._parameters.get("weight"), "ndim", 0) == 2
    }
    keys = contents.places.keys
    names |= {keys[f"{n}.weight"].removesuffix(".weight") for n in names if f"{n}.weight" in keys}
    prefix = f"{contents.model.base_model_prefix}."
    return sorted(names | {name.removeprefix(prefix) for name in names})


def _reads_back(
    key: str, parts: dict[str, Tensor], config: dict[str, Any], weight: PackedWeight
) -> bool:
    entries = {name: Entry(tuple(t.shape), t.dtype, t.detach) for name, t in parts.items()}
    try:
        compressed.read_compressed(entries, Settings("quantization_config", config))
    except ValueError:
        return False
    found: Any = entries[key].read()
    return torch.equal(found.pack().data, weight.data)
