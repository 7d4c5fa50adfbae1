"""A GGUF file's keys, without the architecture's name before them."""

import math
from collections.abc import Mapping
from typing import Any

from woqgemm.checkpoints.gguf.file import StoredArray, StoredTensor
from woqgemm.checkpoints.settings import Settings

_MAX_BLOCKS = 1024
# Older files do not have these keys, but a down projection's rows are as long.
_WIDTHS = {
    "expert_feed_forward_length": ".ffn_down_exps.weight",
    "expert_shared_feed_forward_length": ".ffn_down_shexp.weight",
}


class Metadata(Settings):
    """A key may have a value for each block. If those are all alike, it reads as that value."""

    def __init__(self, values: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
        where = "the GGUF metadata"
        self.architecture = Settings(where, values).word("general.architecture")
        super().__init__(
            where, {k.removeprefix(f"{self.architecture}."): v for k, v in values.items()}
        )
        self.tensors = tensors
        self.arrays = {
            key: value.read()
            for key, value in self.values.items()
            if isinstance(value, StoredArray) and value.count <= _MAX_BLOCKS
        }
        self.values |= {key: items[0] for key, items in self.arrays.items() if len({*items}) == 1}
        for key, suffix in _WIDTHS.items():
            if down := next((t for name, t in tensors.items() if name.endswith(suffix)), None):
                self.values[key] = down.shape[-1]
        if not self.has("feed_forward_length"):
            self.values["feed_forward_length"] = self.values.get("expert_feed_forward_length")

    @property
    def blocks(self) -> int:
        """Without those that only guess at later tokens."""
        count = self.integer("block_count") - self.integer("nextn_predict_layers", default=0)
        if not 1 <= count <= _MAX_BLOCKS:
            raise ValueError(f"block_count gives {count} layers; it must be 1 to {_MAX_BLOCKS}")
        return count

    def for_each_block(self, key: str) -> list[int]:
        if key not in self.arrays:
            return [self.integer(key)] * self.blocks
        items = self.arrays[key][: self.blocks]
        if len(items) < self.blocks or not isinstance(items[0], int):
            raise ValueError(f"{key} in {self.where} must have an integer for each block")
        return items

    def common_value(self, key: str, blocks: list[bool]) -> int:
        """The value that the marked blocks must share."""
        found = {v for v, marked in zip(self.for_each_block(key), blocks, strict=True) if marked}
        if len(found) != 1:
            raise ValueError(f"{key} in {self.where} must be the same for all blocks of a kind")
        return found.pop()

    def positive(self, *keys: str, default: float) -> float:
        """As in llama.cpp, 0 stands for the default."""
        value = self.number(*keys, default=0.0)
        if not 0 <= value < math.inf:
            raise ValueError(f"{keys[0]} in {self.where} is {value}; it must be positive")
        return value or default
