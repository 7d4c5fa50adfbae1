"""`woqgemm.quantize_model`: converts any torch model, and tells transformers if it is theirs."""

import sys
from typing import TYPE_CHECKING, Any

from torch import nn

from woqgemm.core.errors import require_type
from woqgemm.models.convert import convert_model
from woqgemm.models.options import ModelOptions, listing_options
from woqgemm.models.request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack


@listing_options()
def quantize_model(
    model: nn.Module, format: str | None = "int8", **options: "Unpack[ModelOptions]"
) -> Any:
    """Turns each nn.Linear and Conv1D of `model` into a WoqLinear, in place, and returns `model`.

    A layer that torchao quantized keeps its codes; with `format=None`, only those are taken.
    `skip` names modules to leave alone, with all that is in them: "lm_head", "layers.0" or
    "*_proj". An embedding that is tied to a layer goes on sharing its weight. `group_size` and
    `symmetric` are as for `quantize`, and `precision` and `batch_invariant` as for `woq_linear`.

    `format="4bit"` is a recipe that picks each layer's format and searches for its codes. A
    `calibration` text, or its token ids, tells that search which inputs matter.
    """
    require_type("model", model, nn.Module)
    request = Request(format, **options)
    modeling = sys.modules.get("transformers.modeling_utils")
    if not modeling or not any(isinstance(m, modeling.PreTrainedModel) for m in model.modules()):
        return convert_model(model, request)
    from woqgemm.hf.converting import convert_transformers_model  # transformers is optional

    return convert_transformers_model(model, request)
