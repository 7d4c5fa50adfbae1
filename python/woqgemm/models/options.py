"""The options of a model, which `quantize_model`, `WoqConfig` and `from_pretrained` all take."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypedDict, TypeVar, get_args

from torch import Tensor

from woqgemm.core.names import MODEL_PRECISION
from woqgemm.weights import GroupSize

F = TypeVar("F", bound=Callable[..., Any])


class ModelOptions(TypedDict, total=False):
    """Each has its type, and then its default. `quantize_model` says what they mean."""

    group_size: Annotated[GroupSize, "auto"]
    symmetric: Annotated[bool, True]
    skip: Annotated[str | Iterable[str], ()]
    precision: Annotated[str | None, MODEL_PRECISION]
    batch_invariant: Annotated[bool | None, False]
    calibration: Annotated[str | Tensor | None, None]  # a text, or its token ids


_DECLARED = {name: get_args(hint) for name, hint in ModelOptions.__annotations__.items()}
DEFAULTS: dict[str, Any] = {name: default for name, (_, default) in _DECLARED.items()}
# Those that each layer keeps, and that are saved with it. None asks for the saved value.
LAYER_DEFAULTS = {name: DEFAULTS[name] for name in ("precision", "batch_invariant")}


def with_defaults(options: ModelOptions) -> dict[str, Any]:
    if unknown := [name for name in options if name not in DEFAULTS]:
        raise TypeError(f"{unknown[0]!r} is no option of a model; they are {', '.join(DEFAULTS)}")
    return DEFAULTS | dict(options)


def listing_options(*, takes_others: bool = False, **defaults: Any) -> Callable[[F], F]:
    """Has `help` and `inspect.signature` show each option that a function takes as `**options`."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *own, others = signature.parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        options = [
            inspect.Parameter(name, keyword, default=defaults.get(name, default), annotation=kind)
            for name, (kind, default) in _DECLARED.items()
        ]
        parameters = sorted([*options, *own, *[others] * takes_others], key=lambda p: p.kind)
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate
