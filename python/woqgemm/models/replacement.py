"""What a quantized module keeps of the float one that it replaces, so that it can be restored."""

import copy
from typing import Any

from torch import Tensor, nn

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)


def copy_hooks(new: nn.Module, old: nn.Module) -> None:
    """The mode and the hooks. transformers must not take `new` for one that needs random values."""
    new.__dict__.update({name: getattr(old, name) for name in _HOOKS}, _is_hf_initialized=True)
    new.train(old.training)


def record_original(new: nn.Module, old: nn.Module) -> None:
    """Copies the hooks, and keeps `old` without its values, though not as a child."""
    copy_hooks(new, old)
    if type(old) is not nn.Linear:
        new.__dict__["_original"] = with_parameters(
            old, {n: p.to("meta") for n, p in _own(old).items()}
        )


def original_of(module: nn.Module) -> Any:
    """What `module` replaced, on the meta device; None for an nn.Linear."""
    return vars(module).get("_original")


def is_conv1d(module: nn.Module | None) -> bool:
    """transformers' Conv1D is a linear layer with a [K, N] weight."""
    return is_from_transformers(module, "Conv1D")


def is_from_transformers(module: nn.Module | None, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__.startswith("transformers.")


def with_parameters(module: nn.Module, values: dict[str, Tensor]) -> Any:
    """A copy of `module` with other values for these parameters."""
    result = copy.copy(module)
    result._parameters = module._parameters | {
        name: value if isinstance(value, nn.Parameter) else nn.Parameter(value.detach())
        for name, value in values.items()
    }
    return result


def _own(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False))
