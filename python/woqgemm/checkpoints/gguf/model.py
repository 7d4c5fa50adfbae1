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

from woqgemm.checkpoints.entries import Checkpoint, Entry, layers_with, take, warn_of_activations
from woqgemm.checkpoints.gguf import blocks
from woqgemm.checkpoints.gguf.config import build_config
from woqgemm.checkpoints.gguf.file import StoredTensor, read_header
from woqgemm.checkpoints.gguf.rope import rope_tensors
from woqgemm.checkpoints.settings import Settings
from woqgemm.checkpoints.source import Source
from woqgemm.core.errors import naming
from woqgemm.weights import QuantizedWeight

_TOP_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_BLOCK_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
_MLP = ("ffn_gate", "ffn_up", "ffn_down")
_EXPERTS = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_SHARED_EXPERT = ("ffn_gate_inp_shexp", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")
_HEAD_NORMS = ("attn_q_norm", "attn_k_norm")
# What a block has beside attention and its two norms.
_BLOCKS = {
    "llama": _MLP,
    "mixtral": _EXPERTS,
    "qwen2": _MLP,
    "qwen3": _MLP + _HEAD_NORMS,
    "qwen2_moe": _EXPERTS + _SHARED_EXPERT,
    "qwen3_moe": _EXPERTS + _HEAD_NORMS,
    "gpt_oss": (*_EXPERTS, "attn_sinks"),
}


@dataclasses.dataclass(frozen=True)
class _Weight:
    tensor: StoredTensor
    scale: StoredTensor | None = None  # a float for the tensor, or for each expert


def read_gguf(source: Source, file: str) -> Checkpoint:
    metadata, tensors = _read_parts(source, file)
    config = build_config(metadata, tensors)
    scaling = metadata.get(f"{metadata['general.architecture']}.rope.scaling.type", "")
    for name in rope_tensors(scaling):
        tensors.pop(name, None)
    _give_notices(tensors)
    weights = _with_scales(tensors)
    _split_fused_attention(weights, config)
    entries: dict[str, Entry] = {}
    for name, weight in weights.items():
        with naming(name):
            entries |= _entries(_rename(name, config), weight, config)
    _add_absent_biases(entries, config)
    _interleave_expert_biases(entries)
    return Checkpoint(config, entries)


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


def _with_scales(tensors: dict[str, StoredTensor]) -> dict[str, _Weight]:
    weights = {n: _Weight(t) for n, t in tensors.items() if not n.endswith(".input_scale")}
    for name in [name for name in weights if name.endswith(".scale")]:
        scale, owner = weights.pop(name).tensor, name.removesuffix("scale") + "weight"
        tensor = tensors.get(owner)
        if tensor is None or not blocks.takes_scale(tensor.type):
            raise ValueError(f"{name}: only a weight of floats or of NVFP4 can have a scale")
        if scale.shape != (wanted := tensor.shape[:-2] or (1,)):
            raise ValueError(f"{name} has shape {list(scale.shape)}; it must be {list(wanted)}")
        weights[owner] = _Weight(tensor, scale)
    return weights


def _split_fused_attention(weights: dict[str, _Weight], config: dict[str, Any]) -> None:
    heads = (config["num_attention_heads"], *[config["num_key_value_heads"]] * 2)
    sizes = [count * config["head_dim"] for count in heads]
    for name in [name for name in weights if ".attn_qkv." in name]:
        fused = weights.pop(name)
        tensor, offset = fused.tensor, fused.tensor.offset
        if tensor.shape[0] != sum(sizes):
            raise ValueError(f"{name} has {tensor.shape[0]} rows; the heads need {sum(sizes)}")
        if len(tensor.shape) == 1 and tensor.type.name not in blocks.FLOATS:
            raise ValueError(f"{name} has type {tensor.type.name}; it must be a float")
        for letter, size in zip("qkv", sizes, strict=True):
            part = dataclasses.replace(tensor, shape=(size, *tensor.shape[1:]), offset=offset)
            offset += math.prod(part.byte_shape)
            if (own := name.replace("attn_qkv", f"attn_{letter}")) in weights:
                raise ValueError(f"{name}: the file holds {own} too")
            weights[own] = _Weight(part, fused.scale)


def _biased(config: dict[str, Any]) -> tuple[str, ...]:
    """The parts of a block that have a bias in transformers' model."""
    if config["model_type"] in ("qwen2", "qwen2_moe"):
        return _ATTENTION[:3]
    return (
        *(_ATTENTION if config.get("attention_bias") else ()),
        *(_MLP if config.get("mlp_bias") else ()),
        *(_EXPERTS if config["model_type"] == "gpt_oss" else ()),
    )


def _rename(name: str, config: dict[str, Any]) -> str:
    """Refuses what the model has no place for, which transformers would pass over."""
    model_type = config["model_type"]
    match = re.fullmatch(r"(?:blk\.(0|[1-9]\d{0,8})\.)?(\w+)\.(weight|bias)", name)
    block, part, leaf = match.groups() if match else (None, "", "")
    if block is None and part in _TOP_NAMES and leaf == "weight":
        return f"{_TOP_NAMES[part]}.weight"
    norms = ("attn_norm", "post_attention_norm" if model_type == "gpt_oss" else "ffn_norm")
    parts = _biased(config) if leaf == "bias" else (*_ATTENTION, *norms, *_BLOCKS[model_type])
    if block is None or part not in parts or int(block) >= config["num_hidden_layers"]:
        raise ValueError(f"a {model_type} model has no place for this tensor")
    module = _BLOCK_NAMES[part]
    if module == "mlp.gate" and model_type == "gpt_oss":
        module = "mlp.router"
    path = f"model.layers.{block}.{module}"
    return path if part == "attn_sinks" else f"{path}.{leaf}"


def _entries(name: str, weight: _Weight, config: dict[str, Any]) -> dict[str, Entry]:
    shape = weight.tensor.shape
    if ".experts." in name and name.endswith(".weight"):
        if len(shape) != 3:
            raise ValueError(f"its shape is {list(shape)}; experts need [E, N, K]")
        return {
            name.replace(".experts.", f".experts.{expert}."): _entry(weight, expert)
            for expert in range(shape[0])
        }
    if name.endswith("shared_expert_gate.weight") and len(shape) == 1:
        row = dataclasses.replace(weight.tensor, shape=(1, *shape))
        return {name: _entry(_Weight(row, weight.scale))}
    if config["model_type"] in ("llama", "mixtral") and re.search(r"\.[qk]_proj\.", name):
        # llama.cpp puts each RoPE pair in neighbouring rows; transformers, half a head apart.
        head_dim = config["head_dim"]
        if shape[0] % head_dim:
            raise ValueError(f"its {shape[0]} rows are not whole heads of {head_dim}")
        return {name: _entry(weight, rope_head_dim=head_dim)}
    return {name: _entry(weight)}


def _entry(weight: _Weight, expert: int | None = None, rope_head_dim: int = 0) -> Entry:
    tensor = weight.tensor
    shape = tensor.shape if expert is None else tensor.shape[1:]
    is_matrix = len(shape) == 2

    def read() -> Tensor | QuantizedWeight:
        data = tensor.map_bytes() if expert is None else tensor.map_bytes()[expert]
        scale = None
        if weight.scale is not None:
            scales = blocks.dequantize(weight.scale.map_bytes(), weight.scale.type)
            scale = float(scales[expert or 0])
        if not rope_head_dim:
            return blocks.decode(data, tensor.type, scale)
        rows = torch.arange(shape[0]).view(-1, rope_head_dim // 2, 2).transpose(1, 2).flatten()
        if is_matrix:
            return blocks.decode(data.index_select(0, rows), tensor.type, scale)
        return _entry(weight).read_tensor()[rows]

    dtype = blocks.FLOATS.get(tensor.type.name, None if is_matrix else torch.float32)
    return Entry(shape, dtype if dtype is None or weight.scale is None else torch.float32, read)


def _add_absent_biases(entries: dict[str, Entry], config: dict[str, Any]) -> None:
    """A file may give q a bias and o none, where transformers has one switch for both.

    A bias that only some blocks lack stays missing.
    """
    for part in set(_biased(config)) - set(_EXPERTS):
        module = f".{_BLOCK_NAMES[part]}"
        if not layers_with(entries, f"{module}.bias"):
            for block in layers_with(entries, f"{module}.weight"):
                size = entries[f"{block}{module}.weight"].shape[:1]
                zeros = functools.partial(torch.zeros, size, dtype=torch.float32, device="cpu")
                entries[f"{block}{module}.bias"] = Entry(size, torch.float32, zeros)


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
