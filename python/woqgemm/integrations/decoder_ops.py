"""The private operators of a decoder layer. They have no gradient, and csrc/decoder says what
each computes. All their float tensors have one dtype.
"""

from typing import Any

import torch
from torch import Tensor

from woqgemm import ops

_NORM = "Tensor norm, float epsilon"
_ARITHMETIC = "str precision, bool batch_invariant"
_QKV = "Tensor q, Tensor k, Tensor v, float scale"


def _linears(*names: str) -> str:
    return ", ".join(f"Tensor {name}, Tensor? {name}_bias" for name in names)


def _define(schema: str, fake: Any = None) -> Any:
    op = ops.define(schema, fake)
    ops.library.impl(op, torch.library.fallthrough_kernel, "Autograd")
    return op if fake else op._op  # the first can be traced, and the second is quicker to call


def _fake_attend(q: Tensor, v: Tensor, **_: Any) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3]))


rms_norm = _define(f"_rms_norm(Tensor x, {_NORM}) -> Tensor")
project_heads = _define(
    f"_project_heads(Tensor x, {_NORM}, {_linears('q', 'k', 'v')}, Tensor? q_norm, "
    f"float q_epsilon, Tensor? k_norm, float k_epsilon, Tensor cos, Tensor sin, {_ARITHMETIC}) "
    "-> (Tensor, Tensor, Tensor)"
)
add_linear = _define(
    f"_add_linear(Tensor residual, Tensor x, {_linears('packed')}, {_ARITHMETIC}) -> Tensor"
)
add_gated_mlp = _define(
    f"_add_gated_mlp(Tensor x, {_NORM}, {_linears('gate', 'up', 'down')}, {_ARITHMETIC}) -> Tensor"
)

# q, k and v are [batch, heads, positions, size], and the result [batch, positions, heads, size].
attend = _define(f"_attend({_QKV}, Tensor? mask, bool causal) -> Tensor", _fake_attend)
# Causal, for sequences that lie end to end. With key_rows, key j is position key_rows[j].
attend_paged = _define(
    f"_attend_paged({_QKV}, Tensor query_starts, Tensor key_starts, Tensor? key_rows) -> Tensor"
)
# Writes k and v behind the first `length` positions of the rooms. Returns views of all those.
append = _define(
    "_append(Tensor key_room, Tensor value_room, int length, Tensor k, Tensor v) "
    "-> (Tensor, Tensor)"
)
