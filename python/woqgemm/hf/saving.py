"""`save_pretrained` for a quantized model, which `woqgemm quantize` also writes through."""

import os
import shutil
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from woqgemm.checkpoints import packed, staging
from woqgemm.core.memory import fitting, is_out_of_memory
from woqgemm.hf.loading import conversions
from woqgemm.hf.loading.blueprint import Places
from woqgemm.models import WoqEmbedding, WoqLinear, experts
from woqgemm.models.linear import StateWithViews
from woqgemm.models.options import LAYER_DEFAULTS
from woqgemm.models.replacement import original_of
from woqgemm.models.tensor_parallel import ParallelExperts, RowParallelLinear
from woqgemm.models.weight_view import WeightView
from woqgemm.weights import PackedWeight


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> None:
    """transformers' own writes over an earlier model a file at a time, and leaves some of it."""
    out = Path(save_directory)
    if kwargs.get("push_to_hub"):
        kwargs.setdefault("repo_id", out.name)
    with staging.replacing(out) as folder:
        write(model, folder, *args, **kwargs)


def write(model: Any, folder: Path, *args: Any, **kwargs: Any) -> None:
    """Into a folder that holds no model. transformers takes the tensors from `stored_form`."""
    with fitting("a shard to save", "a lower max_shard_size needs less"):
        try:
            type(model).save_pretrained(model, folder, *args, **kwargs)
        except safetensors.SafetensorError as error:
            if is_out_of_memory(error):
                raise
            raise OSError(f"cannot write in {folder.parent}: {error}") from error
    for config in list(folder.glob("*config.json"))[:1]:
        for path in folder.glob("*.safetensors"):
            shutil.copymode(config, path)  # safetensors ignores the umask


def formats_of(model: Any) -> list[str]:
    formats = {layer.format for layer in model.modules() if isinstance(layer, WoqLinear)}
    moes = [moe for moe in model.modules() if isinstance(moe, experts.WoqExperts)]
    return sorted(formats | {weight.format for moe in moes for _, weight in moe.weights()})


def stored_form(model: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to save, and their quantization_config."""
    contents = _Contents(model)
    tensors, options, seen = contents.published_floats(), {}, set()
    for key, (weight, module) in contents.quantized().items():
        tensors[key] = weight.data.clone() if id(weight.data) in seen else weight.data
        seen.add(id(weight.data))
        options[key] = {name: getattr(module, name) for name in LAYER_DEFAULTS}
    for name in contents.moes.keys() - contents.places.expert_keys.keys():
        tensors |= {f"{name}.{s}": packed.placeholder() for s in experts.STACKS}
    return tensors, packed.describe(options)


class _Contents:
    """A model's floats, weights and experts, and where a float checkpoint of it has them."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.modules = dict(model.named_modules(remove_duplicate=False))
        if any(isinstance(m, RowParallelLinear | ParallelExperts) for m in self.modules.values()):
            raise ValueError("this rank holds only its share of the model; save one loaded whole")
        self.moes = {n: m for n, m in self.modules.items() if isinstance(m, experts.WoqExperts)}
        self.floats: dict[str, Tensor] = {}
        self.layers: dict[str, WoqLinear] = {}  # by the name of the weight
        for name, tensor in model.state_dict(destination=StateWithViews()).items():
            if self._is_held_twice(name):
                continue
            if isinstance(tensor, WeightView):
                self.layers[name] = tensor.layer
            else:
                self.floats[name] = tensor
        self._drop_tied_weights()
        stand_ins = {n: torch.empty(self._shape(n), device="meta") for n in self.layers}
        for name, moe in self.moes.items():
            self.floats |= {f"{name}.{k}": bias for k, bias in experts.biases_of(moe).items()}
            for stack in experts.STACKS:
                stand_ins[f"{name}.{stack}"] = getattr(original_of(moe), stack).detach()
        self.floats = conversions.without_ties(model, self.floats)
        stand_ins |= {n: t.to("meta") for n, t in self.floats.items()}
        self.renamer = conversions.Renamer(model, stand_ins, conversions.rules_of(model))
        try:  # a rule may ask the model for the shape of its float experts
            for name, moe in self.moes.items():
                model.set_submodule(name, original_of(moe))
            published = conversions.as_published(model, stand_ins)
        finally:
            for name, moe in self.moes.items():
                model.set_submodule(name, moe)
        self.places = Places(self.renamer, stand_ins, published, set(self.moes))

    def _is_held_twice(self, name: str) -> bool:
        """Experts are taken from their modules, and an embedding's own table under its name."""
        parts = name.split(".")
        owners = [self.modules.get(".".join(parts[:-depth])) for depth in (1, 2, 3)]
        is_table = isinstance(owners[1], WoqEmbedding) and parts[-2] == "linear"
        return is_table or any(isinstance(owner, experts.WoqExperts) for owner in owners)

    def _drop_tied_weights(self) -> None:
        """One that transformers ties is stored once."""
        for target, source in self.model.all_tied_weights_keys.items():
            layer, other = self.layers.get(target), self.layers.get(source)
            if layer is not None and other is not None and layer.packed is other.packed:
                del self.layers[target]

    def _shape(self, name: str) -> torch.Size:
        original = original_of(self.modules[name.rpartition(".")[0]])
        return self.layers[name].packed_weight.shape if original is None else original.weight.shape

    def quantized(self) -> dict[str, tuple[PackedWeight, Any]]:
        """Each weight and its module, by its key.

        One that a float checkpoint would have fused keeps the model's name.
        """
        found: dict[str, tuple[PackedWeight, Any]] = {
            self.places.keys.get(name, name): (layer.packed_weight, layer)
            for name, layer in self.layers.items()
        }
        for name, moe in self.moes.items():
            keys = self.places.expert_keys.get(name, {})
            for part, weight in moe.weights():
                expert, projection = part.split(".")
                found[keys.get((int(expert), projection), f"{name}.{part}.weight")] = weight, moe
        return found

    def published_floats(self) -> dict[str, Tensor]:
        """A float weight that would be fused with a quantized one keeps the model's name too."""
        fused = {name.rsplit(".", 2)[0] for name in self.layers if name not in self.places.keys}
        kept = {
            name: tensor
            for name, tensor in self.floats.items()
            if name not in self.places.keys and name.rsplit(".", 2)[0] in fused
        }
        rest = {name: tensor for name, tensor in self.floats.items() if name not in kept}
        return conversions.as_published(self.model, rest) | kept
