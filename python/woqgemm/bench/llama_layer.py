"""One int8 decoder layer of a Llama, written the way that suits stock Inductor best."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PAST_TOKENS = 128  # in the key-value cache


@dataclass(frozen=True)
class Sizes:
    """By default, Llama-3.2-1B's."""

    width: int = 2048
    hidden: int = 8192
    heads: int = 32
    kv_heads: int = 8


class _Int8Linear(nn.Module):
    """It calls the operator that Inductor has a template for. In float64 it is the reference."""

    def __init__(self, k: int, n: int, generator: torch.Generator) -> None:
        super().__init__()
        codes = torch.randint(-127, 128, (n, k), dtype=torch.int8, generator=generator)
        scales = (torch.rand(n, generator=generator) + 0.5) / (74 * k**0.5)
        self.codes, self.scales = nn.Buffer(codes), nn.Buffer(scales.bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype is torch.float64:
            return F.linear(x, self.codes.double()) * self.scales.double()
        y = torch._weight_int8pack_mm(x.flatten(0, -2), self.codes, self.scales)
        return y.view(*x.shape[:-1], -1)


def _normalize(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


class LlamaLayer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.sizes, self.head = sizes, sizes.width // sizes.heads
        self.q = _Int8Linear(sizes.width, sizes.width, generator)
        self.k = _Int8Linear(sizes.width, sizes.kv_heads * self.head, generator)
        self.v = _Int8Linear(sizes.width, sizes.kv_heads * self.head, generator)
        self.o = _Int8Linear(sizes.width, sizes.width, generator)
        self.gate = _Int8Linear(sizes.width, sizes.hidden, generator)
        self.up = _Int8Linear(sizes.width, sizes.hidden, generator)
        self.down = _Int8Linear(sizes.hidden, sizes.width, generator)
        gains = (torch.rand(2, sizes.width, generator=generator) + 0.5).bfloat16()
        self.attention_gain, self.mlp_gain = (nn.Buffer(gain.clone()) for gain in gains)

    def inputs(self, m: int) -> tuple[Tensor, ...]:
        """For one token after PAST_TOKENS, or for a prompt of m tokens."""
        generator = torch.Generator().manual_seed(m)
        x = torch.randn(1, m, self.sizes.width, generator=generator)
        angles = torch.rand(m, self.head // 2, generator=generator).repeat(1, 2) * 6
        past = torch.randn(2, 1, self.sizes.kv_heads, PAST_TOKENS, self.head, generator=generator)
        return tuple(
            t.bfloat16() for t in (x, angles.cos(), angles.sin(), *(past if m == 1 else ()))
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        """Returns the hidden states, and the keys and values for the cache."""
        h = _normalize(x, self.attention_gain)
        q, k, v = (
            f(h).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        causal = len(past) == 0
        if not causal:
            k, v = torch.cat((past[0], k), dim=2), torch.cat((past[1], v), dim=2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        h = _normalize(x, self.mlp_gain)
        return x + self.down(F.silu(self.gate(h)) * self.up(h)), k, v
