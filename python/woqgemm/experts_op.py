"""The `torch.ops.woqgemm.experts` operator: its schema, and its shape for tracing."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from woqgemm import ops


def _fake(x: Tensor, out_dtype: torch.dtype | None, **_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=out_dtype)


# y[t] = sum over j of top_k_weights[t, j] * down_e(activation(gate_e(x[t]), up_e(x[t]))), where e
# is top_k_index[t, j]. Row e of `extents` has the start and size, in `packed`, of gate, up and
# down. `activation` is "silu", or "clamped_swiglu", which alone reads alpha and limit.
experts = ops.define(
    "experts(Tensor x, Tensor top_k_index, Tensor top_k_weights, Tensor packed, Tensor extents, "
    "Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, str activation, float alpha, "
    f"float limit, {ops.OPTIONS}) -> Tensor",
    _fake,
)


# An operator, so that a compiled forward pass works and only a real backward pass is refused.
@torch.library.custom_op("woqgemm::refuse_experts_backward", mutates_args=())
def _refuse(grad: Tensor, like: Tensor) -> Tensor:
    _no_gradient()


def _no_gradient() -> NoReturn:
    raise NotImplementedError("quantized experts have no gradient; they are for inference")


_refuse.register_fake(lambda grad, like: torch.empty_like(like))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, top_k_weights = ctx.saved_tensors
    grads = (_refuse(grad, x), None, _refuse(grad, top_k_weights))
    return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))


torch.library.register_autograd(experts, _backward, setup_context=_remember, lib=ops.library)
