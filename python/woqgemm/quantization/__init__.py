"""The recipe for a whole model: which format each weight gets, and the search for its codes."""

from woqgemm.core.names import RECIPE
from woqgemm.quantization.calibration import input_mean_squares
from woqgemm.quantization.recipe import quantize_4bit

__all__ = ["RECIPE", "input_mean_squares", "quantize_4bit"]
