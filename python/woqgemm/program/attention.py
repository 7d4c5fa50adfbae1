"""Finds attention in what a model calls: torch's fused function, or the same spelled out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from woqgemm.program import native
from woqgemm.program.graph import View, dense_strides

# torch's own kernel multiplies a prompt's bf16 on AMX tiles, which vectors cannot match.
_TILES_FROM = 64 if torch.cpu.get_capabilities().get("amx_bf16") else math.inf
_MOST_PACKED_HEADS = 16


class Call(NamedTuple):
    """The arguments of `native.attend`, as tensors or as views."""

    q: Any
    k: Any
    v: Any
    mask: Any
    sinks: Any
    out: Any
    scale: float
    softcap: float = 0.0
    causal: bool = False


def _fits(q: Any, k: Any, v: Any, mask: Any) -> bool:
    """Whether the kernels take these, each a dtype and its sizes."""
    (dtype, sizes), keys = q, k[1]
    return (
        dtype in native.FLOATS
        and k[0] == dtype == v[0]
        and len(sizes) == len(keys) == 4
        and keys[:3] == v[1][:-1]
        and (keys[0], keys[3]) == (sizes[0], sizes[3])
        and min(*sizes, *keys) > 0
        and sizes[1] % keys[1] == 0
        and sizes[3] in native.HEAD_SIZES
        and v[1][3] in native.HEAD_SIZES
        and (
            mask is None
            or (
                mask[0] in (torch.bool, torch.float32, dtype)
                and mask[1][3:] == keys[2:3]
                and all(own in (1, size) for own, size in zip(mask[1][:3], sizes, strict=False))
            )
        )
    )


def fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Call] | None:
    """For a `scaled_dot_product_attention` that suits the kernels: its result, yet to be written,
    and the call that writes it.
    """
    given = (query, key, value, attn_mask)
    if (
        dropout_p
        or not all(t is None or (type(t) is Tensor and t.is_cpu and not t.is_nested) for t in given)
        or not _fits(*[t if t is None else (t.dtype, t.shape) for t in given])
    ):
        return None
    batch, heads, count, size = query.shape
    if (
        (key.shape[1] != heads and not enable_gqa)
        # Otherwise torch aligns the first query with the first key.
        or (is_causal and (attn_mask is not None or key.shape[2] != count))
        or (query.dtype == torch.bfloat16 and count >= _TILES_FROM)
    ):
        return None
    q, k, v, mask = (
        t if t is None or t.stride(3) == 1 or t.shape[3] == 1 else t.contiguous() for t in given
    )
    assert q is not None
    scale = size**-0.5 if scale is None else scale
    # Under a mask, transformers gives one token's heads as the positions of their head of keys.
    if mask is not None and mask.shape[1:3] == (1, 1) and 1 < count <= _MOST_PACKED_HEADS:
        result = q.new_empty((batch, heads, count, value.shape[3]))
        q, out = (t.reshape(batch, heads * count, 1, -1) for t in (q, result))
    else:
        result = out = q.new_empty((batch, count, heads, value.shape[3])).transpose(1, 2)
    return result, Call(q, k, v, mask, None, out, scale, causal=is_causal)


def without_repeats(call: Call, source_of: Callable[[View], View | None]) -> Call:
    """Reads the keys and values in place, where the model copied them for each head of queries.

    `source_of` gives what a buffer is a dense copy of.
    """

    def original(view: View) -> View:
        source = source_of(view)
        if source is not None and view.strides == dense_strides(view.sizes):
            if len(source.sizes) == 5 and source.strides[2] == 0:
                batch, heads, repeats, *rest = source.sizes
                if view.sizes == (batch, heads * repeats, *rest):
                    view = source.permuted((0, 1, 3, 4))
            elif source.sizes == view.sizes:
                view = source
        return view.narrowed(1, 0, 1) if view.strides[1] == 0 else view

    k, v = original(call.k), original(call.v)
    suits = k.sizes[1] == v.sizes[1] and k.strides[3] == v.strides[3] == 1
    return call._replace(k=k, v=v) if suits else call


@dataclass(frozen=True)
class _Scores:
    """softcap * tanh(scale * q k^T / softcap) + mask, beside a column of sinks."""

    q: View
    k: View
    scale: float = 1.0
    softcap: float = 0.0
    mask: View | None = None
    sinks: View | None = None
    kind: str = "scores"  # or their "largest" in each row, or the "weights" that a softmax makes

    @property
    def is_bare(self) -> bool:
        return self.kind == "scores" and self.mask is self.sinks is None


class Recognizer:
    """Follows a model's calls from q @ k.mT to weights @ v. Each method is named after a function
    of torch, and gets its result and then its arguments, with views for tensors. It returns what
    the result means, or None for a call that is no step of attention.
    """

    def __init__(self) -> None:
        self._meanings: dict[View, _Scores] = {}

    def forget(self, buffer: int) -> None:
        """Something has written to it."""
        self._meanings = {
            view: scores
            for view, scores in self._meanings.items()
            if all(not v or v.buffer != buffer for v in (view, scores.q, scores.k, scores.mask))
        }

    def wants(self, name: str) -> bool:
        return name == "matmul" or (bool(self._meanings) and hasattr(self, f"_on_{name}"))

    def follow(self, name: str, result: Any, args: Any, kwargs: dict[str, Any]) -> Call | bool:
        """Returns the whole attention at its last step, and before that whether this is a step."""
        try:
            meaning = getattr(self, f"_on_{name}")(result, *args, **kwargs)
        except TypeError:  # another overload
            return False
        if isinstance(meaning, _Scores):
            self._meanings[result[0] if type(result) is tuple else result] = meaning
        return meaning if isinstance(meaning, Call) else meaning is not None

    def _of(self, value: Any, kind: str | None = "scores") -> _Scores | None:
        scores = self._meanings.get(value) if isinstance(value, View) else None
        return scores if scores and kind in (None, scores.kind) else None

    def _on_matmul(self, result: View, a: View, b: View) -> _Scores | Call | None:
        if not len(a.sizes) == len(b.sizes) == 4:
            return None
        if (s := self._of(a, "weights")) is None:
            rows_are_dense = a.strides[3] == b.strides[2] == 1
            return _Scores(a, b.permuted((0, 1, 3, 2))) if rows_are_dense else None
        operands = [t and (t.dtype, t.sizes) for t in (s.q, s.k, b, s.mask)]
        if a.sizes[3] != s.k.sizes[2] or b.strides[3] != 1 or not _fits(*operands):
            return None
        return Call(s.q, s.k, b, s.mask, s.sinks, result, s.scale, s.softcap)

    def _on_mul(self, result: View, a: Any, b: Any) -> _Scores | None:
        s, factor = (self._of(a), b) if self._of(a) else (self._of(b), a)
        if s is None or not s.is_bare or type(factor) not in (int, float) or not factor > 0:
            return None
        return replace(s, scale=s.scale * factor, softcap=s.softcap * factor)

    def _on_div(self, result: View, a: Any, b: Any) -> _Scores | None:
        return self._on_mul(result, a, 1 / b) if type(b) in (int, float) and b else None

    def _on_tanh(self, result: View, a: View) -> _Scores | None:
        s = self._of(a)
        return replace(s, softcap=1.0) if s and s.is_bare and not s.softcap else None

    def _on_add(self, result: View, a: View, mask: Any) -> _Scores | None:
        s = self._of(a)
        if not s or not s.is_bare or not isinstance(mask, View) or result.sizes != a.sizes:
            return None
        suits = mask.dtype.is_floating_point and mask.strides[3:] == (int(mask.sizes[-1] > 1),)
        return replace(s, mask=mask) if suits else None

    def _on_cat(self, result: View, tensors: Any, dim: int = 0) -> _Scores | None:
        s, sinks = self._of(tensors[0]), tensors[-1]
        if not s or s.sinks or len(tensors) != 2 or dim not in (-1, 3) or sinks.sizes[3:] != (1,):
            return None
        for_each_head = sinks.strides[0] == sinks.strides[2] == 0 and sinks.dtype in native.FLOATS
        return replace(s, sinks=sinks.permuted((3, 1))) if for_each_head else None

    def _on_max(self, result: Any, a: View, dim: int, keepdim: bool) -> _Scores | None:
        s = self._of(a)
        return replace(s, kind="largest") if s and dim in (-1, 3) and keepdim else None

    def _on_sub(self, result: View, a: View, b: Any) -> _Scores | None:
        """A softmax is the same less any value for each row. Nothing else may follow."""
        s, largest = self._of(a), self._of(b, "largest")
        return replace(s, kind="shifted") if s and largest else None

    def _on_softmax(self, result: View, a: View, dim: int, *_: Any, **__: Any) -> _Scores | None:
        s = self._of(a) or self._of(a, "shifted")
        return replace(s, kind="weights") if s and dim in (-1, 3) else None

    def _on___getitem__(self, result: View, a: View, index: Any) -> _Scores | None:
        s = self._of(a, "weights")
        return s if s and s.sinks and index == (..., slice(None, -1)) else None

    def _on_to(self, result: View, a: View, *_: Any, **__: Any) -> _Scores | None:
        return self._of(a, None) if result.dtype in native.FLOATS else None

    def _on_dropout(self, result: View, a: View, *_: Any, **__: Any) -> _Scores | None:
        return self._of(a, None) if result == a else None

    _on_float = _on_type = _on_type_as = _on_to
