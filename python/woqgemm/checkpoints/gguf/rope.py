"""A GGUF file's RoPE keys and tensors, as transformers' `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from woqgemm.checkpoints.gguf import blocks
from woqgemm.checkpoints.gguf.file import StoredTensor
from woqgemm.checkpoints.gguf.metadata import Metadata

# Each holds a divisor for every frequency.
_DIVISORS, _SHORT, _LONG = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
_STILL = 1e29  # Gemma 4 stops a pair from turning with a divisor above this
# With a factor, this is the scaling of Llama 3.1 to 3.3, which a file holds only as divisors.
_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def rope_tensors(own: Metadata) -> tuple[str, ...]:
    """The tensors that `rope_parameters` stands for. Phi-3's files do not name their scaling."""
    is_named = own.word("rope.scaling.type", default="") == "longrope"
    is_meant = own.architecture == "phi3" and not own.tensors.keys().isdisjoint((_SHORT, _LONG))
    return (_SHORT, _LONG) if is_named or is_meant else (_DIVISORS,)


def sliding_rope(own: Metadata) -> dict[str, Any]:
    """Gemma's sliding blocks have a base of their own, and no scaling."""
    return {"rope_type": "default", "rope_theta": own.positive("rope.freq_base_swa", default=1e4)}


def rope_parameters(own: Metadata, head_dim: int) -> dict[str, Any]:
    turned = own.integer("rope.dimension_count", default=head_dim)
    if not 0 < turned <= head_dim or turned % 2:
        raise ValueError(f"rope.dimension_count is {turned}, for heads of size {head_dim}")
    if turned == head_dim:
        return _scaling(own, turned)
    share = turned / head_dim
    if int(head_dim * share) < turned:  # as transformers rounds it
        share = math.nextafter(share, 1)
    return _scaling(own, turned) | {"partial_rotary_factor": share}


def _scaling(own: Metadata, head_dim: int) -> dict[str, Any]:
    kind = own.word("rope.scaling.type", default="linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ValueError(f"rope.scaling.type {kind!r} is not supported; linear, yarn, longrope are")
    factor = own.number("rope.scaling.factor", "rope.scale_linear", default=0.0)
    factor = 1.0 if kind == "none" or factor == 0 else factor
    theta = own.number("rope.freq_base", default=10000.0)
    gain = own.number("rope.scaling.attn_factor", default=1.0)
    for key, value in (
        ("scaling.factor", factor),
        ("freq_base", theta),
        ("scaling.attn_factor", gain),
    ):
        if not 0 < value < math.inf:
            raise ValueError(f"rope.{key} in {own.where} is {value}; it must be positive")
    context = own.integer("context_length")
    original = own.integer("rope.scaling.original_context_length", default=0) or context

    def frequencies(rope: dict[str, Any]) -> Tensor:
        config = transformers.LlamaConfig(
            head_dim=head_dim, max_position_embeddings=context, rope_parameters=dict(rope)
        )
        values: Tensor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, "cpu")[0]
        return values

    base: dict[str, Any] = {"rope_theta": theta}
    rope: dict[str, Any] = base | {"rope_type": "linear", "factor": factor}
    if kind == "yarn":
        rope = base | _yarn(own, factor, original, gain)
        gain = rope["attention_factor"]
    names = rope_tensors(own)
    divisors = [_divisors(own.tensors, name, head_dim) for name in names if name in own.tensors]
    if len(names) == 2 and len(divisors) < 2:
        raise ValueError(f"{_SHORT} or {_LONG} is missing from the checkpoint")
    if not divisors and kind == "yarn":
        return rope
    if not divisors and gain == 1:
        return base | {"rope_type": "default"} if factor == 1 else rope

    plain = frequencies(base | {"rope_type": "linear", "factor": 1.0})
    wanted = [frequencies(rope) / each for each in divisors or [torch.ones(())]]
    if len(divisors) == 1 and gain == 1:
        turning = int((divisors[0] < _STILL).sum())
        named: list[dict[str, Any]] = []
        if 0 < turning < head_dim // 2:
            share = 2 * turning / head_dim
            named.append({"rope_type": "proportional", "partial_rotary_factor": share})
        if context > 8192:
            named.append(_LLAMA3 | {"factor": max(1.0, float(divisors[0].max()))})
        for scaling in named:
            if torch.allclose(frequencies(base | scaling), wanted[0], rtol=1e-5, atol=1 / _STILL):
                return base | scaling
    # LongRoPE is the one type that takes any divisors and any gain.
    return base | {
        "rope_type": "longrope",
        "short_factor": (plain / wanted[0]).tolist(),
        "long_factor": (plain / wanted[-1]).tolist(),
        "factor": max(1.0, context / original),
        "attention_factor": gain,
        "original_max_position_embeddings": original,
    }


def _yarn(own: Metadata, factor: float, original: int, gain: float) -> dict[str, Any]:
    own.refuse_other_than({"rope.scaling.yarn_ext_factor": (1, -1)})
    growth = 0.1 * math.log(max(factor, 1))
    damping = own.positive("rope.scaling.yarn_log_multiplier", default=0.0)
    usual = (1 + growth) / (1 + damping * growth)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": gain * own.number("rope.scaling.yarn_attn_factor", default=usual),
        "beta_fast": own.number("rope.scaling.yarn_beta_fast", default=32.0),
        "beta_slow": own.number("rope.scaling.yarn_beta_slow", default=1.0),
        "truncate": own.flag("rope.scaling.yarn_truncate", default=own.architecture != "gpt-oss"),
    }


def _divisors(tensors: Mapping[str, StoredTensor], name: str, head_dim: int) -> Tensor:
    stored = tensors[name]
    if stored.shape != (head_dim // 2,):
        raise ValueError(f"{name} has shape {list(stored.shape)}; it must be [{head_dim // 2}]")
    values = blocks.dequantize(stored.map_bytes(), stored.type).to(torch.float32, copy=True)
    if not bool((values > 0).all()):
        raise ValueError(f"{name} has a value that is not positive")
    return values
