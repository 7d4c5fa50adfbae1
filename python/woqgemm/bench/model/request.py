"""What `bench --model` is asked to time, and what each contender must offer for that."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

TOKENS_A_TURN = 6
TURNS = 5  # of decoding, after each prompt
SENTENCES = 32  # in an encoder's batch


@dataclass(frozen=True)
class Request:
    model: str  # what `from_pretrained` gets
    config: dict[str, Any]  # transformers'
    is_seeded: bool
    gguf: Path | None  # what llama.cpp gets
    format: str | None  # None is the file's own
    group_size: int | str | None
    dtype: str | None  # an attribute of torch; None leaves it to `from_pretrained`, as below
    precision: str | None
    threads: int
    prompt_tokens: int
    peers_dir: Path
    batch: int = 1
    decodes: bool = True

    @property
    def capacity(self) -> int:
        """A turn starts with a token that is not timed."""
        return self.prompt_tokens + 1 + self.decodes * TURNS * (TOKENS_A_TURN + 1)


class Contender(Protocol):
    note: str
    compiles: bool
    token_bytes: int  # of weights that a decoded token reads, or 0

    def prefill(self, prompts: list[list[int]]) -> float:
        """Starts anew. The seconds until each prompt has its first token, or its embedding."""

    def decode(self, tokens: list[int]) -> float:
        """Adds a token to each sequence, and goes on greedily: the seconds for each next step."""
