"""A decoder layer of Llama's kind as a few native calls, in place of some fifty of torch's.

The layer keeps its class, its children and its state. Each call looks at them anew, and whenever
anything could tell the difference (a hook, an adapter, a gradient, a tracer), the layer's own
`forward` runs.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from woqgemm.integrations import attention, decoder_ops
from woqgemm.integrations.cache import cache_argument
from woqgemm.linear import _is_unobserved
from woqgemm.models import WoqLinear
from woqgemm.models.experts import WoqExperts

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

# Blocks that are a softmax router and its experts, and nothing else.
_ROUTED = ("MixtralSparseMoeBlock", "Qwen3MoeSparseMoeBlock")
_ROUTED_ROWS = 16  # for more, the router's product is better left to torch's GEMM


def family_of(module: Any) -> str | None:
    """The prefix of its class's name, if transformers defines that for one of these models."""
    home = type(module).__module__
    name = home.rpartition(".modeling_")[2]
    return _FAMILIES.get(name) if home == f"transformers.models.{name}.modeling_{name}" else None


def may_fuse(module: nn.Module) -> bool:
    """Whether nothing needs to see the steps of this call."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or module.training
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
        or not _is_unobserved()
    )


def has_hooks(module: nn.Module) -> bool:
    """The first call that asks for hidden states leaves transformers' collecting hooks in the model
    for good. They do not count: what they collect is asked for by name in each call.
    """
    return bool(module._forward_pre_hooks) or any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
        for hook in module._forward_hooks.values()
    )


class Unfit(Exception):
    """A part of the layer is no longer what the fused calls compute."""


def _state_of(module: Any, kind: Any) -> dict[str, Any]:
    """Reading this saves a call of `Module.__getattr__` for each tensor and each child."""
    state: dict[str, Any] = module.__dict__
    if type(module) is not kind or "forward" in state:
        raise Unfit
    if (state["_forward_hooks"] or state["_forward_pre_hooks"]) and has_hooks(module):
        raise Unfit
    return state


def _linears(children: dict[str, Any], *names: str) -> tuple[list[Any], tuple[str, bool]]:
    """The operators' arguments for these layers, and for the arithmetic that they agree on."""
    operands: list[Any] = []
    arithmetics = set()
    for name in names:
        state = _state_of(children[name], WoqLinear)
        operands += state["_buffers"]["packed"], state["_parameters"]["bias"]
        arithmetics.add((state["precision"], state["batch_invariant"]))
    if len(arithmetics) > 1:
        raise Unfit
    return operands, arithmetics.pop()


class FusedLayer:
    """Called with a layer and the arguments of its `forward`. `children` are the layer's."""

    def __init__(self, layer: Any) -> None:
        mlp = layer.mlp
        self._attention_class = type(layer.self_attn)
        self._norm_class = type(layer.input_layernorm)
        self._mlp_class: type = type(mlp)
        self._act_class: type | None = None
        self._router_class: type | None = None
        if type(mlp).__name__ in _ROUTED and family_of(mlp.gate):
            self._router_class = type(mlp.gate)
        elif type(getattr(mlp, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation"):
            self._act_class = type(mlp.act_fn)

    @staticmethod
    def takes(layer: Any) -> bool:
        family = family_of(layer)
        return (
            type(layer).__name__ == f"{family}DecoderLayer"
            and all(family_of(part) == family for part in layer.children())
            and all(type(getattr(layer.self_attn, f"{n}_proj")) is WoqLinear for n in "qkvo")
        )

    def norm_operands(self, module: Any, dtype: torch.dtype) -> tuple[Tensor | None, float]:
        if module is None:
            return None, 0.0
        state = _state_of(module, self._norm_class)
        weight = state["_parameters"]["weight"]
        if weight.dtype is not dtype:
            raise Unfit
        return weight, state["variance_epsilon"]

    def attention_operands(self, children: Any, dtype: torch.dtype) -> tuple[Any, Any, Any]:
        """The attention's state, and the operands that project its heads and its output."""
        state = _state_of(children["self_attn"], self._attention_class)
        parts = state["_modules"]
        qkv, arithmetic = _linears(parts, "q_proj", "k_proj", "v_proj")
        heads = (
            *self.norm_operands(children["input_layernorm"], dtype),
            *qkv,
            *self.norm_operands(parts.get("q_norm"), dtype),
            *self.norm_operands(parts.get("k_norm"), dtype),
            *arithmetic,
        )
        output, arithmetic = _linears(parts, "o_proj")
        return state, heads, (*output, *arithmetic)

    def mlp_operands(self, children: Any, dtype: torch.dtype) -> tuple[Any, ...] | None:
        """None unless it is a gated MLP that can be fused."""
        if self._act_class is None:
            return None
        try:
            parts = _state_of(children["mlp"], self._mlp_class)["_modules"]
            _state_of(parts["act_fn"], self._act_class)
            linears, arithmetic = _linears(parts, "gate_proj", "up_proj", "down_proj")
            norm = self.norm_operands(children["post_attention_layernorm"], dtype)
        except Unfit:
            return None
        return *norm, *linears, *arithmetic

    def __call__(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not may_fuse(layer) or len(args) != 1 or kwargs.get("output_attentions"):
            return type(layer).forward(layer, *args, **kwargs)
        children = layer._modules
        try:
            hidden = self._add_attention(children, args[0], kwargs)
        except Unfit:
            return type(layer).forward(layer, *args, **kwargs)
        if operands := self.mlp_operands(children, hidden.dtype):
            return decoder_ops.add_gated_mlp(hidden, *operands)
        return self.add_other_mlp(children, hidden, hides_router=False)

    def _add_attention(self, children: Any, hidden: Tensor, kwargs: dict[str, Any]) -> Any:
        state, heads, output = self.attention_operands(children, hidden.dtype)
        cos, sin = kwargs.get("position_embeddings") or (None, None)
        if (
            cos is None
            or cos.dtype is not hidden.dtype
            or cos.shape[-2:] != (hidden.shape[1], state["head_dim"])
            or state["config"]._attn_implementation != "sdpa"
        ):
            raise Unfit
        q, k, v = decoder_ops.project_heads(hidden, cos, sin, *heads)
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
            mixed = attention.attend(children["self_attn"], q, k, v, mask, scale, kwargs)
        return decoder_ops.add_linear(hidden, mixed, *output)

    def add_other_mlp(self, children: Any, hidden: Tensor, *, hides_router: bool) -> Any:
        """`hides_router` says that nobody has asked for the router's logits."""
        norm_module, mlp = children["post_attention_layernorm"], children["mlp"]
        try:
            norm = self.norm_operands(norm_module, hidden.dtype)
        except Unfit:
            return hidden + mlp(norm_module(hidden))
        if hides_router and self._router_class and hidden.shape[0] <= _ROUTED_ROWS:
            with contextlib.suppress(Unfit):
                return hidden + self._mix_experts(mlp, hidden, norm)
        return hidden + mlp(decoder_ops.rms_norm(hidden, *norm))

    def _mix_experts(self, mlp: Any, hidden: Tensor, norm: tuple[Any, ...]) -> Any:
        parts = _state_of(mlp, self._mlp_class)["_modules"]
        router = _state_of(parts["gate"], self._router_class)
        _state_of(experts := parts["experts"], WoqExperts)
        weight = router["_parameters"]["weight"]
        if weight.dtype is not hidden.dtype:
            raise Unfit
        among_chosen = bool(router.get("norm_topk_prob", True))
        routed = decoder_ops.route(hidden, *norm, weight, router["top_k"], among_chosen)
        with torch._C._AutoDispatchBelowAutograd():  # whose kernel is Python
            return experts.forward(*routed)
