"""The `torch.ops.woqgemm` operators: their schemas, and their shapes for tracing.

Exported programs hold these schemas, so an argument may only be added: last, with a default.
The kernels, and all validation, are in csrc/torch. `group_size=0` is one group a row, or the
format's own size. A packed weight's format and sizes are arguments so that a compiler can
specialize without reading the tensor; the kernels check them against its tag.
"""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from woqgemm.codegen.formats import format_named
from woqgemm.core import gradients, refusals
from woqgemm.core.schemas import bind

LIBRARY_PATH = Path(__file__).with_name("libwoqgemm_ops.so")
if not LIBRARY_PATH.exists():
    raise ImportError(f"{LIBRARY_PATH} is missing: run `make build` or `pip install .`")

_TENSORS = "Tensor codes, Tensor scales, Tensor? zeros, Tensor? offsets, Tensor? g_idx"
_LAYOUT = "str format, int group_size, int in_features"
_WEIGHT = f"{_TENSORS}, {_LAYOUT}"
_PACKED = f"Tensor packed, {_LAYOUT}, int out_features"
_MXFP4_X = "Tensor x_codes, Tensor x_scales, int x_features"
OPTIONS = "str precision='auto', ScalarType? out_dtype=None, bool batch_invariant=False"
_LOOK_UP = "Tensor? rows=None, ScalarType? out_dtype=None"

library = torch.library.Library("woqgemm", "DEF")
library.define("_was_refusal(str message) -> bool")

# Each operator as a function that raises ValueError for bad input on every release of torch.
# Public functions call these; graphs hold the operators themselves.
typed = SimpleNamespace()


def define(schema: str, fake: Callable[..., Any] | None = None) -> Any:
    # flexible_layout: the kernels take any strides, so Inductor need not copy an operand for them.
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout) if fake else ()
    name = library.define(schema, tags=tags)
    op = getattr(torch.ops.woqgemm, name).default
    setattr(typed, name.lstrip("_"), refusals.typed(op))
    if fake is not None:

        def fake_by_name(*args: Any, **kwargs: Any) -> Any:
            arguments = bind(op, args, kwargs)
            _check_devices(arguments)
            return fake(**arguments)

        torch.library.register_fake(op, fake_by_name, lib=library)
    return op


def _check_devices(arguments: dict[str, Any]) -> None:
    """One meta operand sends a call here and not to C++; it must not return unwritten memory."""
    devices = {name: t.device for name, t in arguments.items() if isinstance(t, Tensor)}
    if all(device.type == "meta" for device in devices.values()):
        return
    for name, device in devices.items():
        if device.type != "cpu":
            raise ValueError(f"{name} is on device {device}; woqgemm needs CPU tensors")


def _rows_of(weight: dict[str, Any]) -> Any:
    return weight["out_features"] if "packed" in weight else weight["codes"].shape[0]


def _fake_linear(x: Tensor, out_dtype: torch.dtype | None, **weight: Any) -> Tensor:
    k = weight["in_features"]
    torch._check_value(
        x.dim() > 0 and x.shape[-1] == k,
        lambda: f"x has shape {list(x.shape)}; the weight needs [..., {k}]",
    )
    return x.new_empty((*x.shape[:-1], _rows_of(weight)), dtype=out_dtype)


def _fake_mxfp4_linear(x_codes: Tensor, out_dtype: torch.dtype | None, **weight: Any) -> Tensor:
    return x_codes.new_empty((x_codes.shape[0], _rows_of(weight)), dtype=out_dtype or torch.float32)


def _fake_input_grad(grad: Tensor, out_dtype: torch.dtype, in_features: int, **_: Any) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], in_features), dtype=out_dtype)


def _fake_dequantize(rows: Tensor | None, out_dtype: torch.dtype | None, **weight: Any) -> Tensor:
    leading = (_rows_of(weight),) if rows is None else rows.shape
    like: Tensor = weight["packed" if "packed" in weight else "codes"]
    return like.new_empty((*leading, weight["in_features"]), dtype=out_dtype or torch.float32)


def _fake_quantize(weight: Tensor, format: str, group_size: int, symmetric: bool) -> list[Tensor]:
    n, k = weight.shape
    row = format_named(format)
    group_size = 0 if row.block else group_size or row.group_size
    code_dtype = torch.int8 if row.signed_codes and not row.block else torch.uint8
    scale_dtype = (
        torch.uint8 if row.e8m0_scales else torch.bfloat16 if group_size else torch.float32
    )
    groups = (k + group_size - 1) // group_size if group_size else int(row.takes_scales)
    codes = weight.new_empty((n, row.code_bytes(k)), dtype=code_dtype)
    scales = weight.new_empty((n, groups), dtype=scale_dtype)
    return [codes, scales] if symmetric else [codes, scales, codes.new_empty((n, groups))]


def _fake_pack(**weight: Any) -> Tensor:
    """Asks C++ for the size, with stand-ins of the same shapes that take no memory."""
    codes: Tensor = weight["codes"]
    shapes = {name: [int(s) for s in t.shape] for name, t in weight.items() if torch.is_tensor(t)}
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C._PreserveDispatchKeyGuard(),
    ):
        torch._C._set_meta_in_tls_dispatch_include(False)
        for name, shape in shapes.items():
            weight[name] = torch.zeros((), dtype=weight[name].dtype, device="cpu").expand(shape)
        if weight["g_idx"] is not None and weight["group_size"] > 0:
            weight["g_idx"] = (
                torch.arange(weight["in_features"], device="cpu") // weight["group_size"]
            ).to(weight["g_idx"].dtype)
        size = packed_size(**weight)
    return codes.new_empty((size,), dtype=torch.uint8)


linear = define(
    f"linear(Tensor x, {_TENSORS}, Tensor? bias, {_LAYOUT}, {OPTIONS}) -> Tensor", _fake_linear
)
linear_packed = define(
    f"linear_packed(Tensor x, Tensor packed, Tensor? bias, {_LAYOUT}, int out_features, "
    f"{OPTIONS}) -> Tensor",
    _fake_linear,
)

# x is itself MXFP4, of shape [M, x_features]. The result is fp32 unless out_dtype is given.
mxfp4_linear = define(
    f"mxfp4_linear({_MXFP4_X}, {_TENSORS}, Tensor? bias, {_LAYOUT}, {OPTIONS}) -> Tensor",
    _fake_mxfp4_linear,
)
mxfp4_linear_packed = define(
    f"mxfp4_linear_packed({_MXFP4_X}, Tensor packed, Tensor? bias, {_LAYOUT}, int out_features, "
    f"{OPTIONS}) -> Tensor",
    _fake_mxfp4_linear,
)

# grad[..., N] @ W. They are operators so that a compiled backward also works a slab at a time.
input_grad = define(
    f"input_grad(Tensor grad, {_WEIGHT}, ScalarType out_dtype) -> Tensor", _fake_input_grad
)
input_grad_packed = define(
    f"input_grad_packed(Tensor grad, {_PACKED}, ScalarType out_dtype) -> Tensor", _fake_input_grad
)

# W as [N, K], or with integer `rows` of any shape as [*rows.shape, K]; fp32 by default.
dequantize = define(f"dequantize({_WEIGHT}, {_LOOK_UP}) -> Tensor", _fake_dequantize)
dequantize_packed = define(f"dequantize_packed({_PACKED}, {_LOOK_UP}) -> Tensor", _fake_dequantize)

# y[t] = sum over j of top_k_weights[t, j] * down_e(activation(gate_e(x[t]), up_e(x[t]))), where e
# is top_k_index[t, j]. Row e of `extents` has the start and size, in `packed`, of gate, up and
# down. `activation` is "silu", "gelu_tanh", or "clamped_swiglu", which alone reads alpha and
# limit.
experts = define(
    "experts(Tensor x, Tensor top_k_index, Tensor top_k_weights, Tensor packed, Tensor extents, "
    "Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, str activation, float alpha, "
    f"float limit, {OPTIONS}) -> Tensor",
    lambda x, out_dtype, **_: x.new_empty(x.shape, dtype=out_dtype),
)

# Returns codes and scales, then zeros unless symmetric.
quantize = define(
    "quantize(Tensor weight, str format, int group_size, bool symmetric) -> Tensor[]",
    _fake_quantize,
)
pack = define(f"pack({_WEIGHT}) -> Tensor", _fake_pack)
validate = define(f"validate({_WEIGHT}) -> ()", lambda **_: None)

# The rest read a tag or return no tensor, and never appear in a graph.
packed_size = define(f"packed_size({_WEIGHT}) -> int")
unpack = define("unpack(Tensor packed) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)")
read_tag = define(f"read_tag(Tensor packed) -> ({_LAYOUT}, int out_features)")
explain = define(f"explain({_WEIGHT}, int m, ScalarType x_dtype, {OPTIONS}) -> str")
explain_packed = define(f"explain_packed({_PACKED}, int m, ScalarType x_dtype, {OPTIONS}) -> str")
describe_machine = define("describe_machine() -> str")
ask_planner = define("_ask_planner(str question) -> str")
run_plan = define("_run_plan(str question, Tensor[] weights, Tensor x, Tensor(a!) y) -> ()")

# `linear_packed` for when nothing watches the dispatcher. Each argument left out saves about half
# a microsecond.
direct_linear = define(
    "_direct_linear(Tensor x, Tensor packed, Tensor? bias, str precision) -> Tensor"
)._op
library.impl("_direct_linear", torch.library.fallthrough_kernel, "Autograd")

gradients.register(library, linear, mxfp4_linear, input_grad, dequantize)
gradients.register(
    library, linear_packed, mxfp4_linear_packed, input_grad_packed, dequantize_packed
)
gradients.refuse_for_experts(library, experts)

torch.ops.load_library(str(LIBRARY_PATH))
