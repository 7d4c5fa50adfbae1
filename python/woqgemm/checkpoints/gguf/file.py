"""The GGUF container: its metadata, and its tensors as bytes.

`gguf.GGUFReader` makes several arrays for each token of the vocabulary, and trusts the header's
counts. This reader leaves arrays in the file, and holds every count against the file's size.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from woqgemm.core.errors import naming

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

# Real files have under 100 keys, 2,000 tensors, a million tokens and merges, and 20 MiB of header.
_MAX_KEYS = 1 << 16
_MAX_TENSORS = 1 << 18
_MAX_STRINGS = 1 << 22  # in all arrays together
_MAX_HEADER_BYTES = 256 << 20


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    type: Any  # a gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int

    @property
    def byte_shape(self) -> tuple[int, ...]:
        block, size = gguf.GGML_QUANT_SIZES[self.type]
        return (*self.shape[:-1], self.shape[-1] // block * size)

    def map_bytes(self) -> Tensor:
        """A private mapping of this tensor alone, which goes with the result."""
        skip = self.offset % mmap.ALLOCATIONGRANULARITY
        length = skip + math.prod(self.byte_shape)
        with self.path.open("rb") as file:
            data = mmap.mmap(
                file.fileno(), length, access=mmap.ACCESS_COPY, offset=self.offset - skip
            )
        return torch.frombuffer(data, dtype=torch.uint8, offset=skip).view(self.byte_shape)


@dataclass(frozen=True, repr=False)
class StoredArray:
    """A value of the metadata that is read only when asked for."""

    path: Path
    code: str | None  # struct's for an item; None for strings
    count: int
    start: int
    end: int

    def read(self) -> list[Any]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            data = file.read(self.end - self.start)
        if self.code is not None:
            return list(struct.unpack(f"<{self.count}{self.code}", data))
        strings, end = [], 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings

    def __repr__(self) -> str:
        return f"an array of {self.count}"


def _check_count(count: int, what: str, most: int) -> None:
    if count > most:
        raise ValueError(f"the header is damaged, or too large: {count} {what}, of at most {most}")


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at, self.strings = path, data, 0, 0

    def skip(self, size: int) -> int:
        if size > len(self.data) - self.at:
            raise ValueError(f"the header is truncated or damaged at byte {self.at}")
        if self.at + size > _MAX_HEADER_BYTES:
            raise ValueError(f"the header is too large: the limit is {_MAX_HEADER_BYTES >> 20} MiB")
        self.at += size
        return self.at - size

    def scalar(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self.skip(struct.calcsize(code)))[0]

    def string(self) -> str:
        start = self.skip(self.scalar("Q"))
        return self.data[start : self.at].decode(errors="replace")

    def skip_strings(self, count: int) -> int:
        """A vocabulary has so many that only their end is checked."""
        self.strings += count
        _check_count(self.strings, "strings in arrays", _MAX_STRINGS)
        data, at, last = self.data, self.at, min(len(self.data), _MAX_HEADER_BYTES) - _LENGTH.size
        length_at = _LENGTH.unpack_from
        while count and at <= last:
            at += _LENGTH.size + length_at(data, at)[0]
            count -= 1
        return self.skip(at - self.at + count * _LENGTH.size)

    def value(self) -> Any:
        kind = self.scalar("I")
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            kind, count = self.scalar("I"), self.scalar("Q")
            if kind in _SCALARS:
                start = self.skip(count * struct.calcsize(_SCALARS[kind]))
                return StoredArray(self.path, _SCALARS[kind], count, start, self.at)
            if kind == _STRING:
                start = self.skip_strings(count)
                return StoredArray(self.path, None, count, start, self.at)
        raise ValueError(f"the header has a value of the unknown type {kind} at byte {self.at}")


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    size = path.stat().st_size
    with path.open("rb") as file, naming(path):
        if file.read(4) != b"GGUF":
            raise ValueError("this is not a GGUF file, or is truncated")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            metadata, table, start = _parse(_Cursor(path, data))
    tensors = {}
    for name, shape, kind, offset in table:
        with naming(name):
            if name in tensors:
                raise ValueError(f"{path} holds it twice")
            tensor = StoredTensor(path, _check_type(kind, shape), shape, start + offset)
            end = tensor.offset + math.prod(tensor.byte_shape)
            if end > size:
                raise ValueError(f"it ends at byte {end}, but {path} is truncated at {size} bytes")
        tensors[name] = tensor
    end = start
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        # Only padding lies between tensors, so a gap or an overlap is a damaged table.
        if tensor.offset != end:
            raise ValueError(f"{name}: it starts at byte {tensor.offset} of {path}, not at {end}")
        end += math.prod(tensor.byte_shape)
        end += -end % metadata["general.alignment"]
    return metadata, tensors


def _parse(cursor: _Cursor) -> tuple[dict[str, Any], list[Any], int]:
    cursor.skip(4)
    version = cursor.scalar("I")
    if version not in (2, 3):
        raise ValueError(f"GGUF version {version} is not supported; little-endian 2 and 3 are")
    tensor_count, key_count = cursor.scalar("Q"), cursor.scalar("Q")
    _check_count(tensor_count, "tensors", _MAX_TENSORS)
    _check_count(key_count, "keys", _MAX_KEYS)
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    table = []
    for _ in range(tensor_count):
        name, rank = cursor.string(), cursor.scalar("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"{name[:100]!r} has {rank} dimensions; GGUF allows 1 to 4")
        shape = tuple(reversed([cursor.scalar("Q") for _ in range(rank)]))
        table.append((name, shape, cursor.scalar("I"), cursor.scalar("Q")))
    alignment = metadata.setdefault("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment % 8:
        raise ValueError(f"general.alignment is {alignment!r}; it must be a multiple of 8")
    return metadata, table, cursor.at + -cursor.at % alignment


def _check_type(number: int, shape: tuple[int, ...]) -> Any:
    if number not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"its GGUF type {number} is unknown; a newer `gguf` package may read it")
    kind = gguf.GGMLQuantizationType(number)
    if 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        raise ValueError(f"its shape {list(shape)} is not made of whole {kind.name} blocks")
    return kind
