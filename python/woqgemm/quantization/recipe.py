"""`4bit`: 4 bits for a weight, and 5 or 6 where an error costs the model most."""

import re

import torch
from torch import Tensor

from woqgemm.blocks import join_blocks
from woqgemm.codegen.formats import FORMATS
from woqgemm.core.names import RECIPE
from woqgemm.quantization.search import Grid, search
from woqgemm.weights import QuantizedWeight

_GRIDS = {
    "q4_k": Grid(bits=4, group_size=32, scale_steps=63, has_minimums=True),
    "q5_k": Grid(bits=5, group_size=32, scale_steps=63, has_minimums=True),
    "q6_k": Grid(bits=6, group_size=16, scale_steps=127, has_minimums=False),
}
# A bit more divides a layer's share of the KL divergence by about 4. These are the layers, under
# the names that transformers' models give them, where that is most for their size.
_VALUES = r"v_proj|value|v_lin|wv|v"
_KEYS = r"k_proj|key|k_lin|wk|k|qkv_proj|qkv|Wqkv|query_key_value|c_attn|kv_b_proj"
_DOWN = r"down_proj|fc2|lin2|wo|w2|dense_4h_to_h|fc_out|mlp\.c_proj|mlp\.Wo|\d+\.output\.dense"
_FORMATS = {"q6_k": _VALUES, "q5_k": f"{_KEYS}|{_DOWN}"}
_SLAB_WEIGHTS = 1 << 17  # searched at a time, so that the temporaries stay in the L2 cache
_SAMPLED_ROWS = 512
_LARGEST = 1e7  # under what 4-bit codes, 6-bit scales and a half reach together


def quantize_4bit(
    weight: Tensor, name: str, *, is_head: bool = False, mean_squares: Tensor | None = None
) -> QuantizedWeight:
    """Quantizes the float [N, K] weight of the module with the dotted `name`.

    `is_head` marks the output layer, or any weight that is an embedding too. `mean_squares` [K] is
    the module's entry of `input_mean_squares`.
    """
    format = "q5_k" if is_head else _format_of(name)
    row, grid = FORMATS[format], _GRIDS[format]
    n, k = weight.shape
    if is_head and mean_squares is None and n > 1 and k:
        mean_squares = _guessed_mean_squares(weight)
    importance = _importance(mean_squares, k)
    blocks = torch.empty(n, row.code_bytes(k), dtype=torch.uint8, device="cpu")
    step = max(1, _SLAB_WEIGHTS // max(k, 1))
    for start in range(0, n if k else 0, step):
        slab = weight[start : start + step].detach().float()
        _check_values(slab, start)
        fit = search(slab, grid, importance)
        minimums = (fit.minimum_units, fit.minimums) if grid.has_minimums else (None, None)
        blocks[start : start + step] = join_blocks(
            format,
            fit.codes - grid.codes[0],
            scales=fit.scale_units,
            offsets=minimums[0],
            sub_scales=fit.scales,
            sub_offsets=minimums[1],
        )
    return QuantizedWeight(blocks, None, format, in_features=k)


def _format_of(name: str) -> str:
    named = (f for f, layers in _FORMATS.items() if re.search(rf"(?:^|\.)(?:{layers})$", name))
    return next(named, "q4_k")


def _guessed_mean_squares(head: Tensor) -> Tensor:
    """Training leaves a head's column nearly constant where its input is huge, as in GPT-2."""
    variances = head[:: max(1, len(head) // _SAMPLED_ROWS)].detach().float().var(0)
    return 1 / (variances + 1e-5 * variances.mean())


def _importance(mean_squares: Tensor | None, k: int) -> Tensor:
    if mean_squares is None:
        return torch.ones(k, dtype=torch.float32, device="cpu")
    if mean_squares.shape != (k,):
        raise ValueError(f"mean_squares has shape {list(mean_squares.shape)}; it must be [{k}]")
    relative = (mean_squares / mean_squares.max()).float().nan_to_num(1.0)
    usual = max(float(relative.median()), 1e-8)
    # An input that the text left silent may not be so in another, and keeps a say. The upper limit
    # keeps the others within the digits of the search's sums.
    return (relative / usual).clamp(0.1, 1e4)


def _check_values(slab: Tensor, first_row: int) -> None:
    if not float(slab.abs().max()) <= _LARGEST:
        row, column = (~(slab.abs() <= _LARGEST)).nonzero()[0].tolist()
        raise ValueError(
            f"weight[{first_row + row}, {column}] is {float(slab[row, column])}; "
            f"{RECIPE} takes finite values up to {_LARGEST:g}"
        )
