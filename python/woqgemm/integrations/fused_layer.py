"""A decoder layer of Llama's kind as five native calls, in place of some fifty of torch's.

The layer keeps its class, its children and its state. Each call looks at them anew, and whenever
anything could tell the difference (a hook, an adapter, a gradient, a tracer), the layer's own
`forward` runs.
"""

from typing import Any

import torch
from torch import Tensor, nn

from woqgemm.integrations import attention, decoder_ops
from woqgemm.integrations.cache import cache_argument
from woqgemm.linear import _is_unobserved
from woqgemm.models import WoqLinear

# Models whose layers are all pre-norm, with RMSNorm and rotary halves. Some norm each head of
# queries and keys, and some have experts in place of the gated MLP.
_FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
}
LAST_TOKEN_ONLY = "woqgemm_last_token_only"  # an argument that names a layer by its index

_EVERY_MODULES_HOOKS = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
)


def _names(module: Any) -> tuple[str, str]:
    return type(module).__module__, type(module).__name__


def is_watched(module: Any) -> bool:
    """The first call that asks for hidden states leaves transformers' collecting hooks in the model
    for good. They do not count: what they collect is asked for by name in each call.
    """
    state = module.__dict__
    if state["_forward_pre_hooks"] or "forward" in state:
        return True
    return bool(hooks := state["_forward_hooks"]) and any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
        for hook in hooks.values()
    )


class _Unfit(Exception):
    """A part of the layer is no longer what the fused calls compute."""


def _state_of(module: Any, kind: type | None) -> dict[str, Any]:
    """Reading `vars` saves a call of `Module.__getattr__` for each tensor and each child."""
    if type(module) is not kind or is_watched(module):
        raise _Unfit
    return vars(module)


def _linears(children: dict[str, Any], *names: str) -> tuple[list[Any], tuple[str, bool]]:
    """The operators' arguments for these layers, and for the arithmetic that they agree on."""
    operands: list[Any] = []
    arithmetics = set()
    for name in names:
        state = _state_of(children[name], WoqLinear)
        operands += state["_buffers"]["packed"], state["_parameters"]["bias"]
        arithmetics.add((state["precision"], state["batch_invariant"]))
    if len(arithmetics) > 1:
        raise _Unfit
    return operands, arithmetics.pop()


class FusedLayer:
    """Called with a layer and the arguments of its `forward`."""

    def __init__(self, layer: Any) -> None:
        self._attention_class = type(layer.self_attn)
        self._norm_class = type(layer.input_layernorm)
        act = getattr(layer.mlp, "act_fn", None)
        gated = type(layer.mlp).__name__.endswith("MLP") and "SiLU" in type(act).__name__
        self._mlp_class: type | None = type(layer.mlp) if gated else None
        self._act_class: type = type(act)

    @staticmethod
    def takes(layer: Any) -> bool:
        home = type(layer).__module__
        family = _FAMILIES.get(name := home.rpartition(".modeling_")[2])
        return (
            home == f"transformers.models.{name}.modeling_{name}"
            and type(layer).__name__ == f"{family}DecoderLayer"
            and _names(layer.self_attn) == (home, f"{family}Attention")
            and _names(layer.input_layernorm) == (home, f"{family}RMSNorm")
            and type(layer.mlp).__module__ == home
            and all(type(getattr(layer.self_attn, f"{n}_proj")) is WoqLinear for n in "qkvo")
        )

    def _norm(self, module: Any, dtype: torch.dtype) -> tuple[Tensor | None, float]:
        if module is None:
            return None, 0.0
        state = _state_of(module, self._norm_class)
        weight = state["_parameters"]["weight"]
        if weight.dtype is not dtype:
            raise _Unfit
        return weight, state["variance_epsilon"]

    def __call__(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or torch.is_grad_enabled()
            or len(args) != 1
            or layer.training
            or any(_EVERY_MODULES_HOOKS)
            or not _is_unobserved()
        ):
            return type(layer).forward(layer, *args, **kwargs)
        children = layer._modules
        try:
            hidden = self._add_attention(children, args[0], kwargs)
        except _Unfit:
            return type(layer).forward(layer, *args, **kwargs)
        return self._add_mlp(children, hidden)

    def _add_attention(self, children: Any, hidden: Tensor, kwargs: dict[str, Any]) -> Tensor:
        module, dtype = children["self_attn"], hidden.dtype
        state = _state_of(module, self._attention_class)
        parts = state["_modules"]
        qkv, arithmetic = _linears(parts, "q_proj", "k_proj", "v_proj")
        out, out_arithmetic = _linears(parts, "o_proj")
        cos, sin = kwargs.get("position_embeddings") or (None, None)
        if (
            cos is None
            or cos.dtype is not dtype
            or cos.shape[-2:] != (hidden.shape[1], state["head_dim"])
            or state["config"]._attn_implementation != "sdpa"
            or kwargs.get("output_attentions")
        ):
            raise _Unfit
        q, k, v = decoder_ops.project_heads(
            hidden,
            *self._norm(children["input_layernorm"], dtype),
            *qkv,
            *self._norm(parts.get("q_norm"), dtype),
            *self._norm(parts.get("k_norm"), dtype),
            cos,
            sin,
            *arithmetic,
        )
        cache, index = kwargs.get(cache_argument(kwargs)), state["layer_idx"]
        mask, scale = kwargs.get("attention_mask"), state["scaling"]
        mixed = attention.attend_in_pages(cache, index, q, k, v, scale, kwargs)
        if mixed is None:
            if cache is not None:
                k, v = cache.update(k, v, index, kwargs=kwargs)
            # Without a mask, keys beyond the prompt's are a static cache's blanks.
            unmasked = mask is None and k.shape[2] == q.shape[2]
            if kwargs.get(LAST_TOKEN_ONLY) == index and (unmasked or mask is not None):
                hidden, q = hidden[:, -1:], q[:, :, -1:]
                mask = None if mask is None else mask[:, :, -1:]
            mixed = attention.attend(module, q, k, v, mask, scale, kwargs)
        result: Tensor = decoder_ops.add_linear(hidden, mixed, *out, *out_arithmetic)
        return result

    def _add_mlp(self, children: Any, hidden: Tensor) -> Any:
        norm_module, mlp = children["post_attention_layernorm"], children["mlp"]
        try:
            norm = self._norm(norm_module, hidden.dtype)
        except _Unfit:
            return hidden + mlp(norm_module(hidden))
        try:
            parts = _state_of(mlp, self._mlp_class)["_modules"]
            _state_of(parts["act_fn"], self._act_class)
            linears, arithmetic = _linears(parts, "gate_proj", "up_proj", "down_proj")
        except _Unfit:
            return hidden + mlp(decoder_ops.rms_norm(hidden, *norm))
        return decoder_ops.add_gated_mlp(hidden, *norm, *linears, *arithmetic)
