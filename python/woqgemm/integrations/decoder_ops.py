"""The private operators of a decoder layer. They have no gradient, and csrc/decoder says what
each computes. All their float tensors have one dtype.
"""

from typing import Any

import torch
from torch import Tensor

from woqgemm import ops

_QKV = "Tensor q, Tensor k, Tensor v, float scale"
_ROOMS = "Tensor key_room, Tensor value_room, int length"


def _norms(*names: str) -> str:
    return ", ".join(f"Tensor? {name}_norm, float {name}_epsilon" for name in names)


def _linears(*names: str) -> str:
    return ", ".join(f"Tensor? {name}_packed, Tensor? {name}_bias" for name in names)


def _arithmetic(name: str) -> str:
    return f"str {name}_precision, bool {name}_batch_invariant"


_HEADS = f"{_norms('x')}, {_linears('q', 'k', 'v')}, {_norms('q', 'k')}, {_arithmetic('heads')}"
_OUTPUT = f"{_linears('output')}, {_arithmetic('output')}"
_MLP = f"{_norms('mlp')}, {_linears('gate', 'up', 'down')}, {_arithmetic('mlp')}"
NO_MLP = (None, 0.0, *[None] * 6, "", False)


def _define(schema: str, fake: Any = None) -> Any:
    op = ops.define(schema, fake)
    ops.library.impl(op, torch.library.fallthrough_kernel, "Autograd")
    return op if fake else op._op  # the first can be traced, and the second is quicker to call


def _fake_attend(q: Tensor, v: Tensor, **_: Any) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3]))


rms_norm = _define(f"_rms_norm(Tensor x, {_norms('x')}) -> Tensor")
project_heads = _define(
    f"_project_heads(Tensor x, Tensor cos, Tensor sin, {_HEADS}) -> (Tensor, Tensor, Tensor)"
)
add_linear = _define(f"_add_linear(Tensor residual, Tensor x, {_OUTPUT}) -> Tensor")
add_gated_mlp = _define(f"_add_gated_mlp(Tensor x, {_MLP}) -> Tensor")
# Returns the norm of x, and each row's experts and their weights.
route = _define(
    f"_route(Tensor x, {_norms('x')}, Tensor router, int count, bool among_chosen) "
    "-> (Tensor, Tensor, Tensor)"
)

# q, k and v are [batch, heads, positions, size], and the result [batch, positions, heads, size].
attend = _define(f"_attend({_QKV}, Tensor? mask, bool causal) -> Tensor", _fake_attend)
# Causal, for sequences that lie end to end. With key_rows, key j is position key_rows[j].
attend_paged = _define(
    f"_attend_paged({_QKV}, Tensor query_starts, Tensor key_starts, Tensor? key_rows) -> Tensor"
)
# Writes k and v behind the first `length` positions of the rooms. Returns views of all those.
append = _define(f"_append({_ROOMS}, Tensor k, Tensor v) -> (Tensor, Tensor)")

# project_heads, append, attend, add_linear and add_gated_mlp. Returns y and the two views.
decode_layer = _define(
    f"_decode_layer(Tensor x, Tensor cos, Tensor sin, Tensor? mask, {_ROOMS}, float scale, "
    f"{_HEADS}, {_OUTPUT}, {_MLP}) -> (Tensor, Tensor, Tensor)"
)
