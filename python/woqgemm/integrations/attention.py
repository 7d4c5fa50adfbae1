"""Attention on the CPU's vector units, over a cache in the model's own dtype.

It stands under transformers' name "sdpa", and passes on every module that was not marked. Under a
name of its own, transformers would refuse it for continuous batching, and some models would give it
other masks.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from woqgemm.integrations import decoder_ops
from woqgemm.linear import _is_unobserved

DTYPES = (torch.bfloat16, torch.float32, torch.float16)
HEAD_SIZES = range(16, 257, 16)
# torch's own kernel multiplies a prompt's bf16 on AMX tiles, which vectors cannot match.
_TILES_FROM = 64 if torch.cpu.get_capabilities().get("amx_bf16") else None

_torch_attention = AttentionInterface()["sdpa"]


def mark(model: nn.Module, *, compiled: bool) -> None:
    """A graph gets our operator only if we compile it: an exported one must run without us."""
    for module in model.modules():
        if "Attention" in type(module).__name__:
            vars(module)["woqgemm_attention"] = "compiled" if compiled else "eager"


def unmark(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("woqgemm_attention", None)


def fits(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernels take these, and are the faster."""
    dtype, (batch, _, count, size) = query.dtype, query.shape
    return (
        dtype in DTYPES
        and query.is_cpu
        and key.dtype == dtype == value.dtype
        and key.shape[0] == batch
        and int(size) in HEAD_SIZES
        and int(value.shape[3]) in HEAD_SIZES
        and not (_TILES_FROM and dtype == torch.bfloat16 and count >= _TILES_FROM)
    )


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    options: dict[str, Any],
) -> Any:
    """What transformers' "sdpa" gives without dropout or a bias, by our kernels if they fit."""
    count, causal = query.shape[2], options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if not fits(query, key, value):
        pass
    elif mask is None:
        if count == 1 or not causal:
            return decoder_ops.attend(query, key, value, scale, None, False)
        if key.shape[2] == count:  # otherwise torch aligns the first query with the first key
            return decoder_ops.attend(query, key, value, scale, None, True)
    elif mask.dtype == torch.bool and mask.dim() == 4 and mask.shape[1::2] == (1, key.shape[2]):
        return decoder_ops.attend(query, key, value, scale, mask, False)
    return _torch_attention(module, query, key, value, mask, scaling=scale, is_causal=causal)[0]


def attend_in_pages(
    cache: Any, index: int, q: Tensor, k: Tensor, v: Tensor, scale: float, batch: dict[str, Any]
) -> Any:
    """Stores k and v in continuous batching's cache and attends to it in place, where its `update`
    would first gather a copy of every request's keys and values. None for any other cache.
    """
    if "write_index" not in batch or not fits(q, k, v):
        return None
    pages = cache.layer_to_allocator[index]
    if pages.layer_type != "full_attention":
        return None
    held = [t.flatten(0, 1).transpose(0, 1)[None] for t in pages.get_cache_for_block_table(index)]
    for room, added in zip(held, (k, v), strict=True):
        room.index_copy_(2, batch["write_index"][pages.index], added)
    starts = batch["cu_seq_lens_q"], batch["cu_seq_lens_k"][pages.layer_type]
    if len(rows := batch["read_index"][pages.index]):
        return decoder_ops.attend_paged(q, *held, scale, *starts, rows)
    return decoder_ops.attend_paged(q, k, v, scale, *starts, None)  # all are new


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **options: Any,
) -> Any:
    marked = getattr(module, "woqgemm_attention", None)
    if (
        marked
        and (marked == "compiled" if torch.compiler.is_dynamo_compiling() else _is_unobserved())
        and not (query.requires_grad or key.requires_grad or value.requires_grad)
        and query.dim() == 4
        and not (args or options.get("dropout") or options.get("output_attentions"))
        and options.get("softcap") is None
        and options.get("position_bias") is None
    ):
        scale = options.get("scaling")
        scale = int(query.shape[3]) ** -0.5 if scale is None else scale
        return attend(module, query, key, value, attention_mask, scale, options), None
    return _torch_attention(module, query, key, value, attention_mask, *args, **options)


AttentionInterface.register("sdpa", _attention)
