"""What `bench --model` is asked to time, and what each contender must offer for that."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

_LLAMA = {"model_type": "llama", "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
# Configs of transformers. Such a model gets seeded weights.
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": _LLAMA
    | {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
    },
    "qwen3-moe-3b": {
        "model_type": "qwen3_moe",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 4096,
        "moe_intermediate_size": 512,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
    },
    "tiny": _LLAMA
    | {
        "vocab_size": 512,
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 2048,
    },
}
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
    dtype: str  # an attribute of torch
    precision: str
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
