"""Every private function of torch that programs need. test_program_internals.py checks each."""

import torch
from torch._C._dynamo.guards import dict_version
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

__all__ = ["DispatchMode", "dict_version", "without_dispatch_modes"]

without_function_modes = torch._C.DisableTorchFunction
without_top_function_mode = torch.overrides._pop_mode_temporarily
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is recorded while Dynamo traces, and its wrapper would double a call's cost."""
        return False


def is_composite(op: torch._ops.OpOverload) -> bool:
    """Whether it is made of other operators. Under inference_mode a mode sees such ones too."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))


def run_composite(op: torch._ops.OpOverload, *args: object, **kwargs: object) -> object:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def is_only_holder(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor uses `storage` any more."""
    return bool(torch._C._storage_Use_Count(storage._cdata) == 1)


def is_observed(own_function_modes: int) -> bool:
    """Whether a tracer, a transform, autocast or another's mode needs to see each operation."""
    state = torch._C
    return bool(
        state._len_torch_dispatch_stack()
        or state._len_torch_function_stack() != own_function_modes
        or state._is_any_autocast_enabled()
        or state._is_tracing()
        or state._are_functorch_transforms_active()
    )
