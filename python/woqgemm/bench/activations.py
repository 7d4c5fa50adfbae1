"""Kinds of x that are harder to round than normal values: heavy-tailed, and a real model's."""

import torch
from torch import Tensor
from torch.nn.functional import gelu

from woqgemm.measuring.layer import ceil_div

_BLOCK = 128
_TEXT = (
    "The harbour town had two clocks, and they never agreed. Fishermen set out by the one on the "
    "customs house, which ran fast; the school kept to the church, which ran slow. In 1887 a "
    "railway arrived with a third opinion, and the council met eleven times to decide which was "
    "right. To convert between them, add 14 minutes: def convert(t): return (t + 14) % 1440."
)


def heavy_tailed(m: int, k: int, dtype: torch.dtype) -> Tensor:
    """What a gated layer with few active units gives: mostly near zero, and a few far above."""
    gate, up = torch.randn(2, m, k, generator=torch.Generator().manual_seed(m * k))
    return gelu(2 * gate - 3).mul(up).to(dtype)


def capture_down_proj(model_name: str) -> Tensor:
    """Returns the inputs of every `down_proj` on a short text, as [layers, tokens, features]."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    inputs: list[Tensor] = []
    for name, module in model.named_modules():
        if name.endswith("down_proj"):
            module.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    with torch.no_grad():
        model.base_model(**AutoTokenizer.from_pretrained(model_name)(_TEXT, return_tensors="pt"))
    if not inputs:
        raise ValueError(f"{model_name} has no down_proj layer to capture x from")
    return torch.stack(inputs)


def tile(captured: Tensor, m: int, k: int, dtype: torch.dtype) -> Tensor:
    """Fills [m, k] with captured rows, drawn from all layers and tokens and laid end to end."""
    rows = captured.flatten(0, 1)
    # Whole blocks only, so that no block of x mixes two rows.
    rows = rows[:, : rows.shape[1] // _BLOCK * _BLOCK or None]
    generator = torch.Generator().manual_seed(m * k)
    drawn = torch.randint(len(rows), (m, ceil_div(k, rows.shape[1])), generator=generator)
    return rows[drawn].flatten(1)[:, :k].to(dtype).contiguous()
