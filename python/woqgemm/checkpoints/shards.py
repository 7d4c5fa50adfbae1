"""The tensors of a model's safetensors files."""

import contextlib
import functools
import json
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from woqgemm.checkpoints.entries import Entry
from woqgemm.checkpoints.source import Source
from woqgemm.errors import naming

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def list_tensors(source: Source) -> dict[str, Entry]:
    """Checks every shard's header, so that a bad download fails before any work is done."""
    index = source.read_json(INDEX_FILE)
    if index is None:
        return _list_shard(_single_file(source))
    homes = index.get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise ValueError(f"weight_map in {INDEX_FILE} must map tensor names to file names")
    shards: dict[str, dict[str, Entry]] = {}
    entries = {}
    for name, file in homes.items():
        if file not in shards:
            with naming(name):
                path = source.find(file)
            if path is None:
                raise FileNotFoundError(f"{name}: its shard {file} is missing from {source.name}")
            shards[file] = _list_shard(path)
        if name not in shards[file]:
            raise ValueError(f"{name}: {INDEX_FILE} places it in {file}, which does not hold it")
        entries[name] = shards[file][name]
    # Leaving out a tensor that only the index forgot, such as g_idx, would change the weights.
    return {name: e for shard in shards.values() for name, e in shard.items()} | entries


def _single_file(source: Source) -> Path:
    path = source.find(SINGLE_FILE)
    if path is not None:
        return path
    others = source.local_files(".safetensors")  # AutoGPTQ names the file after its settings
    if len(others) == 1:
        return others[0]
    raise FileNotFoundError(
        f"{source.name} has neither {SINGLE_FILE} nor {INDEX_FILE}; pickled weights (.bin, .pt) "
        "are never loaded, so convert them to safetensors"
    )


def _list_shard(path: Path) -> dict[str, Entry]:
    entries = {}
    try:
        with safetensors.safe_open(path, "pt") as shard:
            for name in shard.offset_keys():
                view = shard.get_slice(name)
                if view.get_dtype() not in _DTYPES:
                    raise ValueError(f"{name}: its dtype {view.get_dtype()} is not supported")
                read = functools.partial(_map_tensor, path, name)
                entries[name] = Entry(tuple(view.get_shape()), _DTYPES[view.get_dtype()], read)
    except safetensors.SafetensorError as error:
        raise ValueError(_truncation(path) or f"{path} is truncated or damaged: {error}") from error
    return entries


def _map_tensor(path: Path, name: str) -> Tensor:
    # A mapping of its own: with one for the whole shard, every page read would stay resident.
    with safetensors.safe_open(path, "pt") as shard:
        tensor: Tensor = shard.get_tensor(name)
    return tensor


def _truncation(path: Path) -> str | None:
    """Names the first tensor that the file's end cuts, which safetensors does not."""
    size = path.stat().st_size
    with path.open("rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > min(size, 100_000_000):  # the format's limit for a header
            return None
        header = json.loads(file.read(start - 8))
        ends = [(start + header[n]["data_offsets"][1], n) for n in header if n != "__metadata__"]
        end, name = min(pair for pair in ends if pair[0] > size)
        return f"{name}: it ends at byte {end}, but {path} is truncated at {size} bytes"
    return None
