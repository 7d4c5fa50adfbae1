"""All that exists only so that what earlier releases stored still opens.

It imports nothing of woqgemm until such data asks for it, so any layer may use it.
"""

import copy
import functools
import importlib.machinery
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# A name in old pickles, and what takes the same arguments now.
_RENAMED = {
    "woqgemm.integrations.methods._Method": "woqgemm.hf.methods:bind",
    "woqgemm.integrations.quantizer.WoqConfig": "woqgemm.hf.quantizer:WoqConfig",
    "woqgemm.integrations.quantizer.WoqQuantizer": "woqgemm.hf.quantizer:WoqQuantizer",
    "woqgemm.models.embedding._new_tied": "woqgemm.models.embedding:WoqEmbedding.blank",
    "woqgemm.integrations.cache.GrowingLayer": "transformers.cache_utils:DynamicLayer",
    "woqgemm.integrations.forward._Forward": "woqgemm.migrations:own_forward",
    "woqgemm.integrations.accelerate._before_forward": "woqgemm.migrations:accelerate_once",
    "woqgemm.integrations.compile.CompiledLayer": "woqgemm.migrations:Discarded",
    "woqgemm.integrations.fused_layer.FusedLayer": "woqgemm.migrations:Discarded",
    "woqgemm.integrations.fused_step.step": "woqgemm.migrations:Discarded",
}


def old_names(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, through which pickle finds what the module no longer has."""

    def find(name: str) -> Any:
        if (target := _RENAMED.get(f"{module}.{name}")) is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(target)

    return find


class _RemovedModules:
    """The import system's last finder. It makes the modules that only pickles still name."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        is_named = any(old.startswith(f"{name}.") for old in _RENAMED)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_named else None  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = old_names(module.__name__)


def find_removed_modules() -> None:
    sys.meta_path.append(_RemovedModules())


class Discarded:
    """Takes the state of a hand-written or compiled layer."""


def own_forward(module: Any, _: Any) -> Any:
    """For a module that had one of those. `accelerate_once` takes it away again."""
    return functools.partial(type(module).forward, module)


def accelerate_once(model: Any, args: Any, kwargs: Any) -> None:
    """The hook that such a model had. Its first call gives it what a model gets today."""
    for key in [key for key, hook in model._forward_pre_hooks.items() if hook is accelerate_once]:
        del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]
    for module in model.modules():
        vars(module).pop("woqgemm_attention", None)
        if getattr(vars(module).get("forward"), "func", None) is type(module).forward:
            del module.forward
    model.hf_quantizer.attach(model)


def _is_not_of_blocks(key: str, tensor: Any, in_features: int) -> bool:
    shape = tuple(getattr(tensor, "shape", ()))
    return shape[1:] == (in_features // 2,) if key == "codes" else 0 not in shape


def layout_of_untagged_state(
    metadata: dict[str, Any],
    tensors: dict[str, Any],
    layer: dict[str, Any],
    has_blocks: bool,
    in_features: int,
) -> dict[str, Any]:
    """The format and group size of a layer's `state_dict` that has no `format` tensor.

    They were in its metadata, if anywhere, and are otherwise taken to be the `layer`'s own. The
    first release held GGUF's blocks as int8 in groups of 32, and Q4_0 and Q4_1 were long held as
    int4. Blocks have no other tensor beside them, and are wider than their codes alone.
    """
    if has_blocks and str(getattr(tensors.get("codes"), "dtype", None)) == "torch.int8":
        return {"format": "int8", "group_size": 32}
    if layer["format"] in ("q8_0", "q4_0", "q4_1") and any(
        _is_not_of_blocks(key, tensor, in_features) for key, tensor in tensors.items()
    ):
        layer = layer | {"format": f"int{layer['format'][1]}"}
    return {name: metadata.get(name, own) for name, own in layer.items()}


def adapter_with_float_modules(
    model: Any, state: dict[str, Any], adapter: str, dequantize_model: Callable[[Any], int]
) -> dict[str, Any]:
    """A PEFT adapter's `modules_to_save` were once saved quantized, as the base model has them."""
    from peft.utils.other import ModulesToSaveWrapper
    from torch.nn import ModuleList

    for name, wrapper in model.named_modules():
        if not isinstance(wrapper, ModulesToSaveWrapper):
            continue
        prefix = f"{name}."
        own = {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}
        wanted = wrapper.adapter_state_dict_load_map(adapter).keys()  # type: ignore[no-untyped-call]
        if wanted <= own.keys() or wanted == wrapper.original_module.state_dict().keys():
            continue
        holder = ModuleList([copy.deepcopy(wrapper.original_module)])
        holder[0].load_state_dict(own)
        dequantize_model(holder)
        state = {key: tensor for key, tensor in state.items() if not key.startswith(prefix)}
        state |= holder[0].state_dict(prefix=prefix)
    return state


def upgrade_bench_case(case: dict[str, Any]) -> None:
    """From schema 1 of a benchmark report, in place."""
    case.pop("guard_failures", None)
    for result in case["results"]:
        result["role"] = "ours" if result.pop("ours") else "peer"
        if result["role"] == "ours":
            parts = result["name"].split("/")
            result["precision"] = next(
                (p for p in ("exact", "int16", "int8", "bf16") if p in parts), "auto"
            )
