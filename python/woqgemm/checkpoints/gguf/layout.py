"""The tensors of a model's GGUF file, and how llama.cpp's converter has changed each."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gguf
import torch
import transformers
from torch import Tensor

from woqgemm.checkpoints.config import empty_model, parse_config
from woqgemm.checkpoints.gguf.architectures import Architecture, Config
from woqgemm.models import experts

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
# The converter renames these before it looks in the package's table.
_RENAMED = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


@dataclass(frozen=True)
class Place:
    """Where a tensor of the file goes. Orders are made late, when the file has borne them out."""

    name: str  # transformers'; for the weights of experts, with {} for the expert
    shape: tuple[int, ...]  # in the file
    own_shape: tuple[int, ...]  # in transformers, for one expert
    rows: Callable[[], Tensor] | None = None  # the file's row for each of transformers'
    columns: Callable[[], Tensor] | None = None  # the same, for each head's columns
    restore: Callable[[Tensor], Tensor] | None = None  # a vector's values from the file's


class Layout:
    """`places` goes by the file's names. A file may also have the `unused` tensors."""

    def __init__(self, row: Architecture, values: Config) -> None:
        self.row = row
        self.config = config = parse_config(values)
        self.model = empty_model(transformers.AutoModelForCausalLM, config, torch.float32)
        known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        self._table = gguf.get_tensor_name_map(known[row.name], 1)
        self.places: dict[str, Place] = {}
        for name, tensor in self.model.state_dict().items():
            if ".experts." in name:
                self._add_experts(name, tensor)
            elif name != "lm_head.weight" or not config.tie_word_embeddings:
                shape = tuple(tensor.shape)
                stored = shape[::2] if len(shape) == 3 else shape  # a convolution: [C, 1, taps]
                self.places[self._name_in_file(name)] = self._arranged(Place(name, stored, shape))
        # Gemma 4's last blocks use the keys and values of earlier ones, yet files hold theirs.
        count = config.num_hidden_layers
        self.unused = {
            f"blk.{block}.{kind}.weight"
            for block in range(count - values.get("num_kv_shared_layers", 0), count)
            for kind in ("attn_k", "attn_v", "attn_k_norm")
        }

    def _name_in_file(self, name: str) -> str:
        match = _LAYER.fullmatch(name)
        if match and match[2] in _RENAMED:
            return f"blk.{match[1]}.{_RENAMED[match[2]]}"
        key = f"model.layers.0.{match[2]}" if match else name
        key += "" if key.endswith((".weight", ".bias")) else ".weight"
        found: str | None = self._table.get_name(key, try_suffixes=(".weight", ".bias"))
        if found is None:
            raise ValueError(f"the `gguf` package has no name for {name}; a newer one may")
        return found.replace("blk.0.", f"blk.{match[1]}.") if match else found

    def _add_experts(self, name: str, stacked: Tensor) -> None:
        """A file has gate and up apart, each as [E, N, K], however the model stacks them."""
        path, _, leaf = name.rpartition(".")
        module, block = self.model.get_submodule(path), name.split(".")[2]
        for projection in experts.PROJECTIONS:
            stem = f"blk.{block}.ffn_{projection.removesuffix('_proj')}_exps"
            if leaf == experts.stacked_name(projection):
                shape = tuple(experts.unstack(module, stacked, projection).shape)
                place = Place(f"{path}.{{}}.{projection}.weight", shape, shape[1:])
                self.places[f"{stem}.weight"] = place
            elif leaf == f"{experts.stacked_name(projection)}_bias":
                shape = (len(stacked), stacked.shape[1] // (1 if projection == "down_proj" else 2))
                self.places[f"{stem}.bias"] = Place(f"{path}.{projection}.bias", shape, shape)

    def _arranged(self, place: Place) -> Place:
        if ".linear_attn." in place.name:
            return _with_grouped_values(place, self.config)
        if self.row.adds_one_to_norms and place.name.endswith("norm.weight"):
            return replace(place, restore=lambda values: values - 1)
        if self.row.permutes_heads and re.search(r"\.[qk]_proj\.", place.name):
            # llama.cpp puts each RoPE pair in neighbouring rows; transformers, half a head apart.
            half = self.model.get_submodule(place.name.rsplit(".", 2)[0]).head_dim // 2
            return replace(place, rows=functools.partial(_swapped, place.shape[0], 0, half, 2, 1))
        return place


def _swapped(count: int, start: int, outer: int, inner: int, run: int) -> Tensor:
    """The order in which the items from `start` on, seen as [-1, outer, inner, run], transpose."""
    order = torch.arange(count, device="cpu")
    swapped = order[start:].view(-1, outer, inner, run).transpose(1, 2)
    return torch.cat((order[:start], swapped.flatten()))


def _with_grouped_values(place: Place, config: Any) -> Place:
    """transformers keeps a key head's value heads together. In a file, the key heads take turns."""
    part = place.name.partition(".linear_attn.")[2].removesuffix(".weight")
    if part == "A_log":
        place = replace(place, restore=lambda values: values.neg().log())
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    if keys == values or part == "norm":
        return place
    if part == "out_proj":
        return replace(
            place, columns=functools.partial(_swapped, values, 0, values // keys, keys, 1)
        )
    count = place.shape[0]
    run = config.linear_value_head_dim if part in ("in_proj_qkv", "in_proj_z", "conv1d") else 1
    rows = functools.partial(_swapped, count, count - values * run, values // keys, keys, run)
    return replace(place, rows=rows)
