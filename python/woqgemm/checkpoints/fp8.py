"""FP8 weights, with a scale for the tensor, for each row, or for each tile."""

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
                tile = _stated_tile(settings, entries[name + suffix])
                entries[name] = layer(entries, name, name + suffix, *tile, divides=divides)
        for module in layers_with(entries, f"_proj{suffix}"):
            name = f"{module}_proj"
            with naming(name):
                entries[name] = _stack(entries, name, name + suffix, settings, divides=divides)


def _stack(
    entries: dict[str, Entry], name: str, scales_name: str, settings: Settings, *, divides: bool
) -> Entry:
    """Experts in one tensor. It reads as floats, or a matrix at a time with its codes kept."""
    codes = take(entries, name, torch.float8_e4m3fn, -1, -1, -1)
    (count, *sizes), stored = codes.shape, entries[scales_name]
    grid = (*stored.shape[1:], 1, 1)[:2]
    stated = _stated_tile(settings, Entry(grid, stored.dtype, stored.read))
    # A side has one scale, one for each line, one for each tile, or one each for gate and up.
    tiles = [
        {2: size // 2, -(-size // (tile or size or 1)): tile, size: 1, 1: size}.get(scales)
        for size, scales, tile in zip(sizes, grid, stated, strict=True)
    ]
    if not all(tiles) or 0 in codes.shape:
        raise ValueError(f"{scales_name} has shape {list(stored.shape)}, which fits no tile size")
    dtype = stored.dtype if stored.dtype in _EXPONENTS else None
    take(entries, scales_name, dtype, count, *grid[: max(len(stored.shape) - 1, 0)])

    def parts(index: int, transposed: bool) -> tuple[Tensor, Tensor, int]:
        """The codes, the scales of each row, and the columns of each scale."""
        matrix, scales = codes.read_tensor()[index], stored.read_tensor()[index].reshape(grid)
        scales = scales.view(torch.float8_e8m0fnu).float() if dtype else scales
        scales = 1 / scales.float() if divides else scales
        rows, columns = (tile or 1 for tile in tiles[:: -1 if transposed else 1])
        matrix, scales = (matrix.T, scales.T) if transposed else (matrix, scales)
        return matrix, scales[torch.arange(len(matrix)) // rows], columns

    def read_matrix(index: int, transposed: bool) -> QuantizedWeight:
        matrix, scales, columns = parts(index, transposed)
        group_size = columns if scales.shape[1] > 1 else None
        return QuantizedWeight(matrix, scales, "fp8", group_size=group_size)

    def read() -> Tensor:
        values = torch.empty(codes.shape, dtype=torch.float32, device="cpu")
        for index in range(count):
            matrix, scales, columns = parts(index, False)
            values[index] = matrix.float() * scales[:, torch.arange(sizes[1]) // columns]
        return values

    return Entry(codes.shape, torch.float32, read, read_matrix=read_matrix)


def _stated_tile(settings: Settings, scales: Entry) -> tuple[int | None, int | None]:
    if scales.shape in ((), (1,), (1, 1)):
        return None, None
    if settings.has("weight_block_size"):
        return tile_size(settings, "weight_block_size")
    if len(scales.shape) == 2 and "weight_block_size" not in settings.values:
        usual = {"fp8": (128, 128), "mxfp8": (1, 32)}  # transformers', where the key is left out
        return usual.get(settings.word("quant_method"), (1, None))
    return 1, None


def tile_size(settings: Settings, key: str) -> tuple[int, int]:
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
