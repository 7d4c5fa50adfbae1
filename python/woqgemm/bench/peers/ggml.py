"""ggml's Q8_0, Q4_0 and MXFP4, which round x to 8 bits."""

import ctypes
from functools import partial

import numpy as np
import torch
from torch import Tensor

from woqgemm.bench.peers import Makers
from woqgemm.bench.peers.shim import ShimPeer, open_shim
from woqgemm.bench.settings import Settings
from woqgemm.measuring.layer import INT8_TOLERANCE, Layer
from woqgemm.measuring.timing import Unavailable

_TYPES = {"int8": "q8_0", "int4": "q4_0", "mxfp4": "mxfp4"}
_BLOCK = 32
_REPACKED_ROWS = 8


def blocks(layer: Layer) -> Tensor:
    """Each block is its scale and its codes; byte j of 4-bit codes holds values j and j + 16."""
    scales = layer.by_block(layer.scales, _BLOCK).reshape(-1, 1)
    if layer.format != "mxfp4":
        scales = scales.half().view(torch.uint8)
    codes = layer.codes.view(torch.uint8).reshape(len(scales), -1)
    if layer.format != "int8":
        first, second = (half.numpy().astype(np.uint16) for half in codes.chunk(2, dim=1))
        even, odd = first & 15 | second << 4 & 0xF0, first >> 4 | second & 0xF0
        codes = torch.from_numpy((even | odd << 8).view(np.uint8))
    return torch.cat((scales, codes), dim=1)


def _make(library: ctypes.CDLL, layer: Layer, cold_bytes: int) -> ShimPeer:
    if layer.format not in _TYPES:
        raise Unavailable("it has no NF4")
    if layer.zeros is not None:
        raise Unavailable("it has no zero points")
    if (layer.group_size or _BLOCK) % _BLOCK:
        raise Unavailable("its groups are multiples of 32")
    layer = layer.padded(1 if layer.format == "int8" else _REPACKED_ROWS, _BLOCK)
    return ShimPeer(
        library,
        layer,
        _TYPES[layer.format],
        blocks(layer),
        dtype="fp32",
        tolerance=INT8_TOLERANCE,
        cold_bytes=cold_bytes,
    )


def load(settings: Settings) -> tuple[str, Makers]:
    library = open_shim(settings.peers_dir, "ggml")
    return library.peer_version().decode(), {"ggml": partial(_make, library)}
