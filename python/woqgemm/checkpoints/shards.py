"""The tensors of a model's safetensors files."""

import contextlib
import functools
import json
import math
import mmap
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from woqgemm.checkpoints.entries import Entry
from woqgemm.checkpoints.source import Source
from woqgemm.core.errors import naming
from woqgemm.core.memory import is_out_of_memory

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_MAPPED_FROM = 4 << 20  # a mapping holds a file descriptor, of which a process has few
_NO_PICKLES = "pickled weights (.bin, .pt) are never loaded, so convert them to safetensors"

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def list_tensors(source: Source) -> dict[str, Entry]:
    """Checks every shard's header, so that a bad download fails before any work is done."""
    found = _weights_file(source)
    if found.suffix.lower() != ".json":
        return _list_shard(found)
    index_name = found.name
    index = source.read_json(index_name) or {}
    source.is_ordinary &= isinstance(index.get("metadata"), dict)
    homes = index.get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise ValueError(f"weight_map in {index_name} must map tensor names to file names")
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
            raise ValueError(f"{name}: {index_name} places it in {file}, which does not hold it")
        entries[name] = shards[file][name]
    # Leaving out a tensor that only the index forgot, such as g_idx, would change the weights.
    every = [item for shard in shards.values() for item in shard.items()]
    source.is_ordinary &= len(dict(every)) == len(every)  # transformers would take the last of two
    return dict(every) | entries


def refuse_pickles(files: list[str]) -> None:
    for file in files:
        if not file.endswith(".safetensors"):
            raise ValueError(f"{file}: {_NO_PICKLES}")


def list_files(files: list[str]) -> dict[str, Entry]:
    """The tensors of the files that transformers has found."""
    return {name: entry for file in files for name, entry in _list_shard(Path(file)).items()}


def _weights_file(source: Source) -> Path:
    """The one file or the index. As in transformers, an index beside a whole file is stale."""
    stem = f"model.{source.variant}" if source.variant else "model"
    index = INDEX_FILE.replace(".json", f".{source.variant}.json") if source.variant else INDEX_FILE
    if path := source.find(f"{stem}.safetensors") or source.find(index):
        return path
    source.is_ordinary = False
    # AutoGPTQ names its files after its settings.
    for suffix in () if source.variant else (".safetensors.index.json", ".safetensors"):
        if len(others := source.local_files(suffix)) == 1:
            return others[0]
    raise FileNotFoundError(
        f"{source.name} has neither {stem}.safetensors nor {index}; {_NO_PICKLES}"
    )


def _list_shard(path: Path) -> dict[str, Entry]:
    with path.open("rb") as file:  # safetensors calls any file that it cannot open missing
        start = 8 + int.from_bytes(file.read(8), "little")
    entries = {}
    try:
        with safetensors.safe_open(path, "pt") as shard:
            # It has checked that the tensors follow one another with no gap.
            for name in shard.offset_keys():
                view = shard.get_slice(name)
                if view.get_dtype() not in _DTYPES:
                    raise ValueError(f"{name}: its dtype {view.get_dtype()} is not supported")
                shape, dtype = tuple(view.get_shape()), _DTYPES[view.get_dtype()]
                read = functools.partial(_map_tensor, path, start, shape, dtype)
                entries[name] = Entry(shape, dtype, read)
                start += math.prod(shape) * dtype.itemsize
    except safetensors.SafetensorError as error:
        if is_out_of_memory(error):
            raise MemoryError(f"could not mmap {path.stat().st_size} bytes") from error
        raise ValueError(_truncation(path) or f"{path} is truncated or damaged: {error}") from error
    return entries


def _map_tensor(path: Path, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A mapping of its own: with one for the whole shard, every page read would stay resident."""
    size, skipped = math.prod(shape) * dtype.itemsize, start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        if size < _MAPPED_FROM or start % dtype.itemsize:
            data = torch.empty(size, dtype=torch.uint8, device="cpu")
            file.seek(start)
            if file.readinto(data.numpy().data) != size:
                raise ValueError(f"{path} was truncated while it was being read")
            return data.view(dtype).view(shape)
        memory = mmap.mmap(
            file.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=start - skipped
        )
    return torch.frombuffer(memory, dtype=dtype, offset=skipped).view(shape)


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
