"""The entry points: Inductor with our passes, for one compilation or for all."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx

from . import misfits
from .passes import AfterFreezing, TakeLinears


class _Lowering:
    """Whether kernels can be generated on this torch. Once they cannot, that is said once."""

    @functools.cached_property
    def fits(self) -> bool:
        try:
            from . import lowering

            lowering.register()
        except misfits.ERRORS as error:
            self.give_up(error)
        return bool(vars(self).get("fits", True))

    def give_up(self, error: BaseException) -> None:
        self.fits = False
        warnings.warn(
            f"woqgemm cannot generate kernels inside torch {torch.__version__} ({error!r}). Its "
            "prebuilt operator runs instead, with nothing fused into it.",
            RuntimeWarning,
            stacklevel=2,
        )


_lowering = _Lowering()


def _with_our_passes(options: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own passes stay, and run first."""
    ours = {
        "joint_custom_pre_pass": TakeLinears(generate=_lowering.fits),
        "post_grad_custom_pre_pass": AfterFreezing(),
    }
    # By default a residual would first be fused with the next norm, and so be lost to the store.
    result = {"epilogue_fusion_first": True, **options}
    for key, our_pass in ours.items():
        hook = options.get(key, getattr(config, key)) or []
        passes = hook if isinstance(hook, list | tuple) else [hook]
        result[key] = [*(p for p in passes if not isinstance(p, type(our_pass))), our_pass]
    return result


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend of `torch.compile(model, backend="woqgemm")`. It takes Inductor's options."""
    asked = torch._TorchCompileInductorWrapper(mode, options, None).config

    def compile_graph() -> Any:
        return compile_fx(graph, example_inputs, config_patches=_with_our_passes(asked))

    try:
        compiled: Callable[..., Any] = compile_graph()
    except Exception:
        if not (misfits.noted and _lowering.fits):
            raise
        _lowering.give_up(misfits.noted.pop())
        compiled = compile_graph()
    return compiled


def enable() -> None:
    """Makes plain `torch.compile` and AOTInductor use woqgemm, from now on.

    It sets Inductor's configuration, which belongs to the calling thread.
    """
    for key, setting in _with_our_passes({}).items():
        setattr(config, key, setting)
