"""What `bench --model` is asked to time, and what each contender must offer for that."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

# Arguments of transformers' LlamaConfig. Such a model gets seeded weights.
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    },
    "tiny": {
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
    },
}
TOKENS_A_TURN = 4
TURNS = 8  # of decoding, after each prompt


@dataclass(frozen=True)
class Request:
    model: str  # a key of SHAPES, a hub name or a folder
    layers: int | None
    format: str
    group_size: int | None
    dtype: str  # an attribute of torch
    precision: str
    threads: int
    prompt_tokens: int
    peers_dir: Path

    @property
    def shape(self) -> dict[str, Any] | None:
        shape = SHAPES.get(self.model.lower())
        return shape and shape | ({"num_hidden_layers": self.layers} if self.layers else {})

    @property
    def capacity(self) -> int:
        """A turn starts with a token that is not timed."""
        return self.prompt_tokens + TURNS * (TOKENS_A_TURN + 1)


class Contender(Protocol):
    """`start` and `step` return the next token's logits, as a NumPy vector."""

    config: dict[str, Any]  # transformers'

    compiles: bool

    @property
    def note(self) -> str: ...

    def start(self, prompt: Sequence[int]) -> Any: ...

    def step(self, token: int) -> Any: ...
