"""FP8 weights, with a scale for the tensor, for each row, or for each block."""

from collections.abc import Callable

import torch
from torch import Tensor

from woqgemm.checkpoints.entries import (
    Entry,
    drop_activation_scales,
    layers_with,
    take,
    warn_of_activations,
)
from woqgemm.checkpoints.settings import Settings
from woqgemm.core.errors import naming
from woqgemm.weights import QuantizedWeight

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def read_fp8(entries: dict[str, Entry], settings: Settings) -> None:
    """`weight_scale_inv` multiplies the codes, as `weight_scale` does, except from GPTQModel."""
    settings.refuse_other_than(
        {"expert_dtype": ("fp8",), "weight_scale_semantics": ("inverse",), "rotation": ("",)}
    )
    divides = settings.has("weight_scale_semantics")
    if not divides:
        warn_of_activations()
    drop_activation_scales(entries)
    for suffix in ("_scale_inv", "_scale"):
        for module in layers_with(entries, f".weight{suffix}"):
            name = f"{module}.weight"
            with naming(name):
                block = _stated_block(settings, entries[name + suffix])
                entries[name] = layer(entries, name, name + suffix, *block, divides=divides)


def _stated_block(settings: Settings, scales: Entry) -> tuple[int | None, int | None]:
    if scales.shape in ((), (1,), (1, 1)):
        return None, None
    if settings.has("weight_block_size"):
        return block_size(settings, "weight_block_size")
    if len(scales.shape) == 2 and "weight_block_size" not in settings.values:
        usual = {"fp8": (128, 128), "mxfp8": (1, 32)}  # transformers', where the key is left out
        return usual.get(settings.word("quant_method"), (1, None))
    return 1, None


def block_size(settings: Settings, key: str) -> tuple[int, int]:
    value = settings.values.get(key)
    sizes = value if isinstance(value, list) else []
    if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"{key} in {settings.where} is {value!r}; it must be two positive sizes")
    return sizes[0], sizes[1]


def layer(
    entries: dict[str, Entry],
    name: str,
    scales_name: str,
    rows: int | None,
    columns: int | None,
    *,
    divides: bool = False,
) -> Entry:
    """A scale covers `rows` by `columns` codes, where None is all of them."""
    codes = take(entries, name, torch.float8_e4m3fn, -1, -1)
    n, k = codes.shape
    grid = (-(-n // rows) if rows else 1, -(-k // columns) if columns else 1)
    read_scales = take_scales(entries, scales_name, grid)

    def read() -> QuantizedWeight:
        scales = read_scales()
        scales = 1 / scales.float() if divides else scales
        of_each_row = scales[torch.arange(n) // min(rows or n, n)]
        group_size = columns if grid[1] > 1 else None
        return QuantizedWeight(codes.read_tensor(), of_each_row, "fp8", group_size=group_size)

    return Entry((n, k), None, read)


def take_scales(
    entries: dict[str, Entry], name: str, grid: tuple[int, int]
) -> Callable[[], Tensor]:
    """Writers differ on whether sizes of 1 are kept, and may store powers of 2 as exponents."""
    stored = entries.get(name)
    shape: tuple[int, ...] = grid
    if stored is not None and grid[1] == 1 and (stored.shape or (1,)) == grid[:1]:
        shape = stored.shape
    dtype = stored.dtype if stored is not None and stored.dtype in _EXPONENTS else None
    entry = take(entries, name, dtype, *shape)

    def read() -> Tensor:
        values = entry.read_tensor().reshape(grid)
        return values.view(torch.float8_e8m0fnu).float() if dtype else values

    return read
