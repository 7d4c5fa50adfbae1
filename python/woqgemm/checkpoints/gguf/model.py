"""A GGUF model under transformers' names, with llama.cpp's rearrangements undone."""

import collections
import dataclasses
import functools
import math
import re
import warnings
from typing import Any

import torch
from torch import Tensor

from woqgemm.checkpoints.entries import Checkpoint, Entry, take, warn_of_activations
from woqgemm.checkpoints.gguf import blocks
from woqgemm.checkpoints.gguf.architectures import architecture_of
from woqgemm.checkpoints.gguf.config import BIASES, build_config
from woqgemm.checkpoints.gguf.file import StoredTensor, read_header
from woqgemm.checkpoints.gguf.layout import Layout, Place
from woqgemm.checkpoints.gguf.metadata import Metadata
from woqgemm.checkpoints.gguf.rope import rope_tensors
from woqgemm.checkpoints.settings import Settings
from woqgemm.checkpoints.source import Source
from woqgemm.core.errors import naming
from woqgemm.weights import QuantizedWeight

# A file may hold several projections of one input in one tensor, one below the other.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
# What a file may leave out in all blocks, and the value that then stands for it.
_OPTIONAL = {f".{kind}.bias": 0.0 for kinds in BIASES.values() for kind in kinds}
_OPTIONAL |= {".layer_output_scale.weight": 1.0, ".ffn_down_exps.scale": 1.0}


@dataclasses.dataclass(frozen=True)
class _Weight:
    tensor: StoredTensor
    scale: StoredTensor | None = None  # a float for the tensor, or for each expert
    rows: slice | None = None  # of a fused tensor


def read_gguf(source: Source, file: str) -> Checkpoint:
    metadata, tensors = _read_parts(source, file)
    config, own = build_config(metadata, tensors), Metadata(metadata, tensors)
    layout = Layout(architecture_of(own), config)
    guessing = range(own.blocks, own.integer("block_count"))
    tensors = {
        name: tensor
        for name, tensor in tensors.items()
        if name not in rope_tensors(own) and _block_of(name) not in guessing
    }
    _give_notices(tensors)
    weights: dict[str, _Weight] = {}
    for name, weight in _with_scales(tensors, layout).items():
        with naming(name):
            parts = _parts(name, weight, layout)
            if twice := parts.keys() & weights.keys():
                raise ValueError(f"the file holds {min(twice)} twice, once in a fused tensor")
        weights |= parts
    entries = _absent(layout, weights)
    for name, weight in weights.items():
        entries |= _entries(layout.places[name], weight)
    _interleave_expert_biases(entries)
    return Checkpoint(config, entries)


def _block_of(name: str) -> int:
    match = re.match(r"blk\.(\d{1,9})\.", name)
    return int(match[1]) if match else -1


def _read_parts(source: Source, file: str) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """A large model comes as NAME-00001-of-00003.gguf and so on, with the metadata in the first."""

    def read(name: str) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        path = source.find(name)
        if path is None:
            raise FileNotFoundError(f"{name} is missing from {source.folder or source.name}")
        return read_header(path)

    metadata, tensors = read(file)
    count = Settings(file, metadata).integer("split.count", default=1)
    if count > 1 and "-00001-of-" not in file:
        raise ValueError(f"{file} is one of {count} parts; give the one named -00001-of-")
    for part in range(2, count + 1):
        more = read(file.replace("-00001-of-", f"-{part:05}-of-"))[1]
        if twice := tensors.keys() & more.keys():
            raise ValueError(f"{min(twice)}: two parts of {file} hold it")
        tensors |= more
    return metadata, tensors


def _give_notices(tensors: dict[str, StoredTensor]) -> None:
    widened = [
        tensor
        for tensor in tensors.values()
        if len(tensor.shape) > 1 and not blocks.is_held_as_stored(tensor.type)
    ]
    if widened:
        counts = collections.Counter(tensor.type.name for tensor in widened)
        listed = ", ".join(f"{count} of type {name}" for name, count in counts.items())
        stored = sum(math.prod(tensor.byte_shape) for tensor in widened)
        held = sum(math.prod(tensor.shape) for tensor in widened) * blocks.WIDENED_BYTES
        warnings.warn(
            f"some GGUF tensors are dequantized and held as int8, which rounds them again and "
            f"takes {held / stored:.1f} times their {stored / 1e6:.1f} MB: {listed}",
            stacklevel=2,
        )
    if any(name.endswith(".input_scale") for name in tensors):
        warn_of_activations()


def _with_scales(tensors: dict[str, StoredTensor], layout: Layout) -> dict[str, _Weight]:
    weights = {n: _Weight(t) for n, t in tensors.items() if not n.endswith(".input_scale")}
    for name in [n for n in weights if n.endswith(".scale") and n not in layout.places]:
        scale, owner = weights.pop(name).tensor, name.removesuffix("scale") + "weight"
        tensor = tensors.get(owner)
        if tensor is None or not blocks.takes_scale(tensor.type):
            raise ValueError(f"{name}: only a weight of floats or of NVFP4 can have a scale")
        if scale.shape != (wanted := tensor.shape[:-2] or (1,)):
            raise ValueError(f"{name} has shape {list(scale.shape)}; it must be {list(wanted)}")
        weights[owner] = _Weight(tensor, scale)
    return weights


def _parts(name: str, weight: _Weight, layout: Layout) -> dict[str, _Weight]:
    """Refuses what the model has no place for, which transformers would pass over."""
    stored = weight.tensor.shape
    if place := layout.places.get(name):
        if [n for n in stored if n != 1] != [n for n in place.shape if n != 1]:
            raise ValueError(f"it has shape {list(stored)}; the config needs {list(place.shape)}")
        if stored[-1] != place.shape[-1] and weight.tensor.type.name not in blocks.FLOATS:
            raise ValueError(f"it has type {weight.tensor.type.name}; it must be a float")
        tensor = dataclasses.replace(weight.tensor, shape=place.shape)
        return {name: _Weight(tensor, weight.scale)}
    if name in layout.unused:
        return {}
    kind = name.split(".")[2] if _block_of(name) >= 0 else ""
    names = [name.replace(kind, part) for part in _FUSED.get(kind, ())]
    used = [part for part in names if part in layout.places]
    if not used or not layout.unused.issuperset(names[len(used) :]):
        raise ValueError(f"a {layout.row.model_type} model has no place for this tensor")
    shapes = [layout.places[part].shape for part in used]
    axis = len(shapes[0]) // 3  # experts come before rows
    count = sum(shape[axis] for shape in shapes)
    if used != names and len(stored) > axis:
        count = max(count, stored[axis])
    if stored != (needed := (*shapes[0][:axis], count, *shapes[0][axis + 1 :])):
        raise ValueError(f"it has shape {list(stored)}; the config needs {list(needed)}")
    parts, start = {}, 0
    for part, shape in zip(used, shapes, strict=True):
        parts[part] = dataclasses.replace(weight, rows=slice(start, start + shape[axis]))
        start += shape[axis]
    return parts


def _entries(place: Place, weight: _Weight) -> dict[str, Entry]:
    if len(place.shape) < 3:
        return {place.name: _entry(place, weight, None)}
    return {place.name.format(i): _entry(place, weight, i) for i in range(place.shape[0])}


def _entry(place: Place, weight: _Weight, expert: int | None) -> Entry:
    tensor, kind = weight.tensor, weight.tensor.type

    def in_order(data: Tensor) -> Tensor:
        data = data if weight.rows is None else data[weight.rows]
        return data if place.rows is None else data.index_select(0, place.rows())

    def read() -> Tensor | QuantizedWeight:
        data = tensor.map_bytes() if expert is None else tensor.map_bytes()[expert]
        scale = None
        if weight.scale is not None:
            scales = blocks.dequantize(weight.scale.map_bytes(), weight.scale.type)
            scale = float(scales[expert or 0])
        if place.columns is not None:
            return blocks.decode_in_order(data, kind, scale, place.columns())
        if is_matrix:
            return blocks.decode(in_order(data), kind, scale)
        values = in_order(blocks.dequantize(data, kind)).float().reshape(place.own_shape)
        values = values if scale is None else values * scale
        return values if place.restore is None else place.restore(values)

    is_matrix = len(place.own_shape) == 2
    dtype = blocks.FLOATS.get(kind.name) if is_matrix else torch.float32
    return Entry(place.own_shape, dtype and (torch.float32 if weight.scale else dtype), read)


def _absent(layout: Layout, weights: dict[str, _Weight]) -> dict[str, Entry]:
    """A file may give q a bias and o none, where transformers has one switch for both.

    What only some blocks lack stays missing.
    """
    entries = {}
    for suffix, value in _OPTIONAL.items():
        if not any(name.endswith(suffix) for name in weights):
            for place in (p for name, p in layout.places.items() if name.endswith(suffix)):
                options: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
                fill = functools.partial(torch.full, place.own_shape, value, **options)
                entries[place.name] = Entry(place.own_shape, torch.float32, fill)
    return entries


def _interleave_expert_biases(entries: dict[str, Entry]) -> None:
    """gpt-oss keeps gate's and up's biases in alternate columns of one parameter."""

    def interleave(gate: Entry, up: Entry) -> Tensor:
        return torch.stack((gate.read_tensor(), up.read_tensor()), dim=-1).flatten(1)

    for name in [name for name in entries if name.endswith(".experts.gate_proj.bias")]:
        module = name.removesuffix(".gate_proj.bias")
        gate = take(entries, name, None, -1, -1)
        up = take(entries, f"{module}.up_proj.bias", None, *gate.shape)
        down = take(entries, f"{module}.down_proj.bias", None, -1, -1)
        both = functools.partial(interleave, gate, up)
        shape = (gate.shape[0], 2 * gate.shape[1])
        entries[f"{module}.gate_up_proj_bias"] = Entry(shape, gate.dtype, both)
        entries[f"{module}.down_proj_bias"] = down
