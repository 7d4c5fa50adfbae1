"""A GGUF model under transformers' names, with llama.cpp's rearrangements undone."""

import collections
import functools
import re
import warnings
from typing import Any

import torch
from torch import Tensor

from woqgemm.checkpoints import gguf_blocks
from woqgemm.checkpoints.entries import Checkpoint, Entry, take
from woqgemm.checkpoints.gguf_config import build_config
from woqgemm.checkpoints.gguf_file import StoredTensor, read_header
from woqgemm.checkpoints.settings import Settings
from woqgemm.checkpoints.source import Source
from woqgemm.errors import naming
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


def read_gguf(source: Source, file: str) -> Checkpoint:
    metadata, tensors = _read_parts(source, file)
    config = build_config(metadata, {name: tensor.shape for name, tensor in tensors.items()})
    _give_notice(tensors)
    divisors = None
    if (stored := tensors.pop("rope_freqs.weight", None)) is not None:
        own = {"rope_freqs.weight": _entry(stored)}
        divisors = take(own, "rope_freqs.weight", None, config["head_dim"] // 2).read_tensor()
    entries: dict[str, Entry] = {}
    for name, tensor in tensors.items():
        with naming(name):
            entries |= _entries(_rename(name, config), tensor, config)
    _interleave_expert_biases(entries)
    return Checkpoint(config, entries, divisors)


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
        tensors |= read(file.replace("-00001-of-", f"-{part:05}-of-"))[1]
    return metadata, tensors


def _give_notice(tensors: dict[str, StoredTensor]) -> None:
    exact = (*gguf_blocks.FLOATS, *gguf_blocks.LOSSLESS)
    counts = collections.Counter(t.type.name for t in tensors.values() if t.type.name not in exact)
    if counts:
        listed = ", ".join(f"{count} of type {name}" for name, count in counts.items())
        warnings.warn(
            f"some GGUF tensors are dequantized and held as int8, which rounds them again: "
            f"{listed}; {', '.join(gguf_blocks.LOSSLESS)} are held as they are",
            stacklevel=2,
        )


def _rename(name: str, config: dict[str, Any]) -> str:
    match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
    names = _BLOCK_NAMES if match and match[1] else _TOP_NAMES
    if match is None or match[2] not in names:
        raise ValueError(f"a {config['model_type']} model has no place for this tensor")
    block, module, leaf = match[1], names[match[2]], match[3]
    if module == "mlp.gate" and config["model_type"] == "gpt_oss":
        module = "mlp.router"
    path = f"model.layers.{block}.{module}" if block else module
    return path if module == "self_attn.sinks" else f"{path}.{leaf}"


def _entries(name: str, tensor: StoredTensor, config: dict[str, Any]) -> dict[str, Entry]:
    if ".experts." in name and name.endswith(".weight"):
        if len(tensor.shape) != 3:
            raise ValueError(f"its shape is {list(tensor.shape)}; experts need [E, N, K]")
        return {
            name.replace(".experts.", f".experts.{expert}."): _entry(tensor, expert)
            for expert in range(tensor.shape[0])
        }
    if name.endswith("shared_expert_gate.weight") and len(tensor.shape) == 1:
        return {
            name: _entry(StoredTensor(tensor.path, tensor.type, (1, *tensor.shape), tensor.offset))
        }
    if config["model_type"] in ("llama", "mixtral") and re.search(r"\.[qk]_proj\.", name):
        # llama.cpp puts each RoPE pair in neighbouring rows; transformers, half a head apart.
        head_dim = config["head_dim"]
        if tensor.shape[0] % head_dim:
            raise ValueError(f"its {tensor.shape[0]} rows are not whole heads of {head_dim}")
        return {name: _entry(tensor, rope_head_dim=head_dim)}
    return {name: _entry(tensor)}


def _entry(tensor: StoredTensor, expert: int | None = None, rope_head_dim: int = 0) -> Entry:
    shape = tensor.shape if expert is None else tensor.shape[1:]
    is_matrix = len(shape) == 2

    def read() -> Tensor | QuantizedWeight:
        data = tensor.map_bytes() if expert is None else tensor.map_bytes()[expert]
        if not rope_head_dim:
            return gguf_blocks.decode(data, tensor.type)
        rows = torch.arange(shape[0]).view(-1, rope_head_dim // 2, 2).transpose(1, 2).flatten()
        if is_matrix:
            return gguf_blocks.decode(data[rows], tensor.type)
        return _entry(tensor).read_tensor()[rows]

    dtype = gguf_blocks.FLOATS.get(tensor.type.name, None if is_matrix else torch.float32)
    return Entry(shape, dtype, read)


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
