"""One sequence through a model of Llama's kind, without transformers' masks, cache and wrappers.

It calls the model's own norms, projections and MLPs. A layer is an argument of each stage, so one
compiled graph serves all layers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from woqgemm.models.decode_replay import Replayer, recording_backend

_MODELS = frozenset(
    f"transformers.models.{name}.modeling_{name}.{prefix}ForCausalLM"
    for name, prefix in {
        "llama": "Llama",
        "mistral": "Mistral",
        "mixtral": "Mixtral",
        "qwen2": "Qwen2",
        "qwen2_moe": "Qwen2Moe",
        "qwen3": "Qwen3",
        "qwen3_moe": "Qwen3Moe",
    }.items()
)
# A second graph takes seconds to compile, and saves a short prompt milliseconds.
_COMPILED_PROMPTS_FROM = 128
_INDUCTOR_OPTIONS: dict[str, Any] = {
    "size_asserts": False,  # Dynamo's guards have just checked the same
    "cpp.min_chunk_size": 8192,  # one token's norms are shorter than a parallel region's start
}

Angles = tuple[Tensor, Tensor]  # cos and sin, [1, tokens, head_dim]
Cache = tuple[Tensor, Tensor]  # keys and values, fp32 [1, key-value heads, capacity, head_dim]


def fits(model: Any, length: int) -> bool:
    """Whether `LlamaDecoder` computes what `model` does, on up to `length` tokens."""
    if f"{type(model).__module__}.{type(model).__name__}" not in _MODELS or model.training:
        return False
    if length > (getattr(model.config, "sliding_window", None) or length):
        return False
    layers = model.model.layers
    bypassed = (model, model.model, *layers, *(layer.self_attn for layer in layers))
    return getattr(model.config, "is_causal", True) and not any(
        m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in bypassed
    )


def _heads(attention: Any, name: str, x: Tensor) -> Tensor:
    heads: Tensor = getattr(attention, f"{name}_proj")(x).unflatten(-1, (-1, attention.head_dim))
    if (norm := attention._modules.get(f"{name}_norm")) is not None:
        heads = norm(heads)
    return heads.transpose(1, 2)


def _rotate(x: Tensor, angles: Angles) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * angles[0] + torch.cat((-second, first), dim=-1) * angles[1]).float()


def _remember(layer: Any, hidden: Tensor, angles: Angles, cache: Cache, seen: Tensor) -> Tensor:
    """Stores the keys and values of `hidden` at the last positions of `seen`. Returns its norm."""
    x: Tensor = layer.input_layernorm(hidden)
    positions = seen[-hidden.shape[1] :]
    cache[0].index_copy_(2, positions, _rotate(_heads(layer.self_attn, "k", x), angles))
    cache[1].index_copy_(2, positions, _heads(layer.self_attn, "v", x).float())
    return x


def _layer(layer: Any, hidden: Tensor, angles: Angles, cache: Cache, seen: Tensor) -> Tensor:
    """`hidden` is a whole prompt, or the one token that follows all in the cache.

    Attention is in fp32: torch has no fast 16-bit kernels for most CPUs.
    """
    attention, count = layer.self_attn, hidden.shape[1]
    x = _remember(layer, hidden, angles, cache, seen)
    queries = _rotate(_heads(attention, "q", x), angles)
    keys, values = (part.narrow(2, 0, seen.shape[0]) for part in cache)
    if count == 1:
        # The queries that share a key head become rows of one product, which reads it once.
        rows = queries.reshape(1, keys.shape[1], -1, attention.head_dim)
        mixed = F.scaled_dot_product_attention(rows, keys, values, scale=attention.scaling)
    else:
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, scale=attention.scaling, is_causal=True, enable_gqa=True
        ).transpose(1, 2)
    hidden = hidden + attention.o_proj(mixed.reshape(1, count, -1).to(hidden.dtype))
    result: Tensor = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
    return result


def _logits(norm: Any, head: Any, hidden: Tensor) -> Tensor:
    logits: Tensor = head(norm(hidden))
    return logits[0].float()


@dataclass(frozen=True)
class Stages:
    """The functions that a decoder calls: eager by default."""

    token: Callable[..., Tensor] = _layer
    prompt: Callable[..., Tensor] = _layer
    remember: Callable[..., Tensor] = _remember
    logits: Callable[..., Tensor] = _logits


def compiled_stages() -> Stages:
    """The stages that run for every layer, compiled on their first call."""
    layer = torch.compile(
        _layer, backend=recording_backend, dynamic=False, options=_INDUCTOR_OPTIONS
    )

    def prompt(module: Any, hidden: Tensor, angles: Angles, *rest: Any) -> Tensor:
        if hidden.shape[1] < _COMPILED_PROMPTS_FROM:
            return _layer(module, hidden, angles, *rest)
        for tensor in (hidden, *angles):
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return layer(module, hidden, angles, *rest)

    return Stages(token=layer, prompt=prompt)


class LlamaDecoder:
    """For a model that `fits`. See `decode.Decoder`."""

    def __init__(self, model: Any, stages: Stages) -> None:
        self._body, self._head, self._stages = model.model, model.lm_head, stages
        self._layers = list(model.model.layers[: model.config.num_hidden_layers])
        self._caches: list[Cache] = []
        self._length = self._capacity = 0
        self._replayer = Replayer()

    @torch.no_grad()
    def start(self, prompt: Tensor, capacity: int) -> Tensor:
        if capacity != self._capacity:
            self._caches = [_new_cache(layer.self_attn, capacity) for layer in self._layers]
        self._length, self._capacity, self._replayer = 0, capacity, Replayer()
        if prompt.shape[1] == 1:
            return self.step(prompt)
        hidden, angles, seen = self._embed(prompt)
        for layer, cache in zip(self._layers[:-1], self._caches, strict=False):
            hidden = self._stages.prompt(layer, hidden, angles, cache, seen)
        # Nothing reads the last layer's output, but for the last token's.
        layer, cache = self._layers[-1], self._caches[-1]
        self._stages.remember(layer, hidden, angles, cache, seen)
        hidden, cos, sin = (torch.cat([t[:, -1:]]) for t in (hidden, *angles))
        hidden = self._stages.token(layer, hidden, (cos, sin), cache, seen)
        return self._stages.logits(self._body.norm, self._head, hidden)

    @torch.no_grad()
    def step(self, token: Tensor) -> Tensor:
        hidden, angles, seen = self._embed(token)
        self._replayer.new_token()
        for index, (layer, cache) in enumerate(zip(self._layers, self._caches, strict=True)):
            varying = (hidden, *angles, seen, self._length)
            hidden = self._replayer.call(
                index, varying, self._stages.token, layer, hidden, angles, cache, seen
            )
        return self._stages.logits(self._body.norm, self._head, hidden)

    def _embed(self, tokens: Tensor) -> tuple[Tensor, Angles, Tensor]:
        start, end = self._length, self._length + tokens.shape[1]
        if end > self._capacity:
            raise ValueError(f"the sequence has {end} tokens; its capacity is {self._capacity}")
        hidden, seen = self._body.embed_tokens(tokens), torch.arange(end)
        torch._dynamo.maybe_mark_dynamic(seen, 0)
        self._length = end
        return hidden, self._body.rotary_emb(hidden, seen[None, start:]), seen


def _new_cache(attention: Any, capacity: int) -> Cache:
    """Pages that no token reaches are never touched, and take no memory."""
    heads = attention.k_proj.out_features // attention.head_dim  # this rank's, if it is sharded
    # With a spare position the filled part is never the whole, which would get a graph of its own.
    shape = (1, heads, capacity + 1, attention.head_dim)
    cache = torch.empty(shape, dtype=torch.float32), torch.empty(shape, dtype=torch.float32)
    for part in cache:
        torch._dynamo.maybe_mark_dynamic(part, 2)
    return cache
