"""The routed experts of a mixture-of-experts layer, which run as one grouped GEMM."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from woqgemm import ops
from woqgemm.models.heap import joined
from woqgemm.models.linear import WoqLinear
from woqgemm.models.replacement import original_of, record_original, with_parameters
from woqgemm.weights import PackedWeight, QuantizedWeight

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
STACKS = ("gate_up_proj", "down_proj")  # the float module's parameters


class WoqExperts(nn.Module):
    """Stands in for transformers' `...Experts` modules, with their `forward` arguments.

    `weights` has gate, up and down for each expert in turn. With `clamp`, a pair (alpha, limit),
    the gate is gpt-oss's; otherwise it is `silu(gate) * up`. All weights share one buffer, so that
    a call costs the same for 8 experts and for 512. With `gelu`, the gate is Gemma 4's
    `gelu_tanh(gate) * up`.
    """

    gelu = False
    packed: Tensor
    extents: Tensor
    gate_bias: nn.Parameter | None
    up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

    def __init__(
        self,
        weights: Sequence[PackedWeight],
        *,
        biases: Sequence[Tensor | None] = (None, None, None),
        clamp: tuple[float, float] | None = None,
        precision: str = "auto",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        self.num_experts = len(weights) // len(PROJECTIONS)
        self.clamp = clamp
        self.precision = precision
        self.batch_invariant = batch_invariant
        self._hold(weights)
        for name, bias in zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True):
            copy = None if bias is None else nn.Parameter(bias.detach().clone(), False)
            self.register_parameter(name, copy)

    def _hold(self, weights: Sequence[PackedWeight]) -> None:
        packed, extents = joined(weights)
        self.register_buffer("packed", packed, persistent=False)
        self.register_buffer("extents", extents.view(self.num_experts, -1), persistent=False)

    def weights(self) -> Iterator[tuple[str, PackedWeight]]:
        """Each projection, named as in "3.up_proj". They share the module's bytes."""
        for i, (start, size) in enumerate(self.extents.view(-1, 2).tolist()):
            expert, projection = divmod(i, len(PROJECTIONS))
            name = f"{expert}.{PROJECTIONS[projection]}"
            yield name, PackedWeight(self.packed[start : start + size])

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """An index of `num_experts` is a slot with no expert, as in transformers."""
        result: Tensor = ops.typed.experts(
            hidden_states,
            top_k_index,
            top_k_weights,
            self.packed,
            self.extents,
            self.gate_bias,
            self.up_bias,
            self.down_bias,
            "gelu_tanh" if self.gelu else "silu" if self.clamp is None else "clamped_swiglu",
            *(self.clamp or (1.0, 0.0)),
            self.precision,
            out_dtype,
            self.batch_invariant,
        )
        return result

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, {next(self.weights())[1]}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, weight in self.weights():
            WoqLinear(weight).state_dict(destination=destination, prefix=f"{prefix}{name}.")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *reports: Any
    ) -> None:
        weights = []
        for name, weight in self.weights():
            layer = WoqLinear(weight)
            layer._load_from_state_dict(state_dict, f"{prefix}{name}.", {}, *reports)
            weights.append(layer.packed_weight)
        self._hold(weights)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *reports)


def is_supported(module: Any) -> bool:
    """Whether `module` is a transformers experts module whose gate WoqExperts has."""
    if not getattr(module, "has_gate", False) or getattr(module, "has_post_expert_norm", False):
        return False
    if _is_gpt_oss(module):
        return True
    return (
        getattr(getattr(module, "_apply_gate", None), "__name__", "") == "_default_apply_gate"
        and _activation(module) in ("SiLU", "SiLUActivation", "GELUTanh")
        and [name for name, _ in module.named_parameters()] == ["gate_up_proj", "down_proj"]
    )


def _activation(module: nn.Module) -> str:
    return type(getattr(module, "act_fn", None)).__name__


def _is_gpt_oss(module: nn.Module) -> bool:
    return type(module).__name__ == "GptOssExperts"


def stacked_name(projection: str) -> str:
    """The parameter of the float module that holds `projection` for all experts."""
    return "down_proj" if projection == "down_proj" else "gate_up_proj"


def unstack(module: Any, stacked: Tensor, projection: str) -> Tensor:
    """The view [E, N, K] of one projection in that parameter."""
    stacked = stacked.transpose(1, 2) if module.is_transposed else stacked
    return stacked[:, rows_of(module, projection, stacked.shape[1])]


def rows_of(module: Any, projection: str, count: int) -> slice:
    """Which of the `count` rows of an expert's matrix in that parameter are the projection's."""
    if projection == "down_proj":
        return slice(None)
    half, n = PROJECTIONS.index(projection), count // 2
    return slice(half * n, (half + 1) * n) if module.is_concatenated else slice(half, None, 2)


def replace(
    module: Any, weight_of: Callable[[int, str], PackedWeight], experts: range, **options: Any
) -> WoqExperts:
    """The quantized module for some of `module`'s experts, with their biases and its gate."""
    weights = [weight_of(expert, projection) for expert in experts for projection in PROJECTIONS]
    if _is_gpt_oss(module):
        own = slice(experts.start, experts.stop)
        both = module.gate_up_proj_bias[own]
        options["biases"] = (both[:, 0::2], both[:, 1::2], module.down_proj_bias[own])
        options["clamp"] = (float(module.alpha), float(module.limit))
    new = WoqExperts(weights, **options)
    new.gelu = _activation(module) == "GELUTanh"
    record_original(new, module)
    return new


def convert(
    module: Any, quantizer: Callable[[Tensor, str], QuantizedWeight], **options: Any
) -> WoqExperts:
    """Quantizes a float module that `is_supported`. `quantizer` gets names as "3.up_proj"."""

    def weight_of(expert: int, projection: str) -> PackedWeight:
        stacked = getattr(module, stacked_name(projection))
        return quantizer(
            unstack(module, stacked, projection)[expert], f"{expert}.{projection}"
        ).pack()

    return replace(module, weight_of, range(len(module.down_proj)), **options)


def restore(quantized: WoqExperts, dtype: torch.dtype | None) -> Any:
    """The float module that `quantized` replaced, with the values that it holds."""
    module = original_of(quantized)
    values = {
        name: torch.empty_like(p, dtype=dtype, device="cpu")
        for name, p in module.named_parameters()
    }
    for name, weight in quantized.weights():
        expert, projection = name.split(".")
        part = unstack(module, values[stacked_name(projection)], projection)[int(expert)]
        part.copy_(weight.dequantize())
    for name, bias in biases_of(quantized).items():
        values[name].copy_(bias)
    return with_parameters(module, values)


def biases_of(quantized: Any) -> dict[str, Tensor]:
    """As the float module has them."""
    if quantized.down_bias is None:
        return {}
    both = torch.stack((quantized.gate_bias, quantized.up_bias), dim=-1).flatten(1)
    return {"gate_up_proj_bias": both, "down_proj_bias": quantized.down_bias}
