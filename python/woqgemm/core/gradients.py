"""Autograd and autocast for the linear operators. Gradients reach x and the bias; W is frozen."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from woqgemm.core.schemas import bind

# The backward pass holds this many dequantized weights at a time: 16 MiB of fp32.
_SLAB_WEIGHTS = 1 << 22

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def register(
    library: torch.library.Library,
    linear: OpOverload,
    mxfp4_linear: OpOverload,
    input_grad: OpOverload,
    dequantize: OpOverload,
) -> None:
    """Registers the rules for the operators of one kind of weight: packed, or read in place."""
    weight_names = [argument.name for argument in input_grad._schema.arguments[1:-1]]

    def multiply_by_slabs(*args: Any) -> Tensor:
        weight = bind(input_grad, args, {})
        grad, out_dtype = weight.pop("grad"), weight.pop("out_dtype")
        n, k = grad.shape[-1], weight["in_features"]
        flat = grad.reshape(grad.shape[:-1].numel(), n)
        total = flat.new_zeros((flat.shape[0], k), dtype=torch.float32)
        step = max(1, _SLAB_WEIGHTS // max(1, k))
        for start in range(0, n, step):
            rows = torch.arange(start, min(start + step, n), device="cpu")
            total.addmm_(flat[:, start : start + step].float(), dequantize(**weight, rows=rows))
        result: Tensor = total.to(out_dtype).reshape(*grad.shape[:-1], k)
        return result

    def autocast(x: Tensor, *args: Any) -> Any:
        # Only x: scales are part of the weight, and the bias is added in fp32 in any case.
        if x.is_floating_point() and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype("cpu"))
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return linear(x, *args)

    library.impl(input_grad, multiply_by_slabs, "CPU")
    library.impl(linear, autocast, "AutocastCPU")
    _register_backward(library, linear, weight_names, {"x": input_grad})
    _register_backward(library, mxfp4_linear, weight_names, {})
    _register_backward(library, input_grad, weight_names, {"grad": linear})
    _register_backward(library, dequantize, weight_names, {})


def _register_backward(
    library: torch.library.Library,
    op: OpOverload,
    weight_names: list[str],
    transposes: dict[str, OpOverload],
) -> None:
    """`transposes` maps the argument in which `op` is linear to the operator's transpose."""
    names = [argument.name for argument in op._schema.arguments]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        arguments = dict(zip(names, inputs, strict=True))
        tensors = {name: t for name, t in arguments.items() if isinstance(t, Tensor)}
        ctx.dtypes = {name: t.dtype for name, t in tensors.items()}
        ctx.saved_names = [name for name in weight_names if name in tensors]
        ctx.constants = {name: arguments[name] for name in weight_names if name not in tensors}
        ctx.save_for_backward(*(tensors[name] for name in ctx.saved_names))

    def gradient(ctx: Any, name: str, grad: Tensor) -> Any:
        if name == "bias":
            rows = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
            return rows.sum(0, dtype=torch.float32).to(ctx.dtypes[name])
        if name not in transposes:
            return None
        weight = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True), **ctx.constants)
        if name == "grad":
            weight["bias"] = None
        return transposes[name](grad, **weight, out_dtype=ctx.dtypes[name])

    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        # The dispatcher drops trailing arguments that have their default value.
        needs = zip(names, ctx.needs_input_grad, strict=False)
        return tuple(gradient(ctx, name, grad) if needed else None for name, needed in needs)

    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=library)


def refuse_for_experts(library: torch.library.Library, experts: OpOverload) -> None:
    """Through an operator, so that a compiled forward works and only a real backward is refused."""

    @torch.library.custom_op("woqgemm::refuse_experts_backward", mutates_args=())
    def refuse(grad: Tensor, like: Tensor) -> Tensor:
        raise NotImplementedError("quantized experts have no gradient; they are for inference")

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], inputs[2])

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, top_k_weights = ctx.saved_tensors
        grads = (refuse(grad, x), None, refuse(grad, top_k_weights))
        return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))

    refuse.register_fake(lambda grad, like: torch.empty_like(like))
    torch.library.register_autograd(experts, backward, setup_context=remember, lib=library)
