"""Llamas of a given shape with seeded weights, made without a float copy to quantize."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from woqgemm.bench.model.request import Request
from woqgemm.models import WoqLinear, tie_embedding
from woqgemm.weights import QuantizedWeight, quantize

_DISTINCT_ROWS = 256  # then they repeat: speed depends on where bytes are, not on what they are


def _rows(n: int, k: int, seed: int) -> tuple[Tensor, Tensor]:
    """A few rows that keep x's variance, and which of them each of the n rows is."""
    random = np.random.default_rng(seed)
    rows = random.standard_normal((_DISTINCT_ROWS, k), dtype=np.float32) * k**-0.5
    return torch.from_numpy(rows), torch.from_numpy(random.integers(_DISTINCT_ROWS, size=n))


def _llama(shape: dict[str, Any], dtype: torch.dtype, linear: Callable[..., nn.Module]) -> Any:
    """Its embedding is left to the caller to tie."""
    config = transformers.LlamaConfig(**shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for seed, (name, module) in enumerate(list(model.named_modules())):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, linear(*_rows(module.out_features, module.in_features, seed)))
        elif name.endswith("norm"):
            module.weight = nn.Parameter(torch.ones(config.hidden_size, dtype=dtype))
    return model.eval()


def quantized(shape: dict[str, Any], request: Request) -> Any:
    dtype = getattr(torch, request.dtype)

    def linear(rows: Tensor, index: Tensor) -> WoqLinear:
        few = quantize(rows, request.format, group_size=request.group_size)
        weight = QuantizedWeight(
            few.codes[index], few.scales[index], few.format, group_size=few.group_size
        )
        return WoqLinear(weight, precision=request.precision, dtype=dtype)

    model = _llama(shape, dtype, linear)
    model.model.embed_tokens = tie_embedding(model.model.embed_tokens, model.lm_head)
    return model


def dense(shape: dict[str, Any], dtype: torch.dtype) -> Any:
    def linear(rows: Tensor, index: Tensor) -> nn.Linear:
        layer = nn.Linear(rows.shape[1], len(index), bias=False, device="meta")
        layer.weight = nn.Parameter(rows.to(dtype)[index])
        return layer

    model = _llama(shape, dtype, linear)
    model.model.embed_tokens.weight = model.lm_head.weight
    return model
