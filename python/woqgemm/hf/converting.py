"""`quantize_model` for a model that is a transformers model, or holds one."""

from typing import Any

from torch import nn

from woqgemm.hf.loading.calibration import tokenize_calibration
from woqgemm.hf.quantizer import WoqConfig, WoqQuantizer
from woqgemm.models.convert import convert_model
from woqgemm.models.request import Request


def convert_transformers_model(model: Any, request: Request) -> nn.Module:
    """Also gives the model the quantizer that `from_pretrained` would have given it."""
    tokenize_calibration(request, model)
    try:
        return convert_model(model, request)
    finally:  # a model that is quantized in part must save rightly too
        WoqQuantizer(WoqConfig(request.format), pre_quantized=False).attach(model)
