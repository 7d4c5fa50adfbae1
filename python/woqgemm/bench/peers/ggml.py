"""ggml's mul_mat, which rounds x to 8 bits. It gets a GGUF type's very bytes."""

import ctypes
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from woqgemm.bench.contender import Call
from woqgemm.bench.peers import Makers
from woqgemm.bench.peers.shim import ShimPeer, open_shim
from woqgemm.bench.settings import Settings
from woqgemm.measuring.layer import INT8_TOLERANCE, Layer
from woqgemm.measuring.timing import Unavailable

# The type that holds plain codes exactly, by their kind and whether they have zeros.
_TYPES = {
    ("int8", False): "q8_0",
    ("int4", False): "q4_0",
    ("int4", True): "q4_1",
    ("mxfp4", False): "mxfp4",
}
_BLOCK = 32
_REPACKED_ROWS = 8


def blocks(layer: Layer) -> Tensor:
    """Each is its scale, any offset, and its codes. Byte j of nibbles holds values j and j + 16."""
    scales = layer.by_block(layer.scales, _BLOCK).reshape(-1, 1)
    if layer.zeros is not None:
        scales = torch.cat(
            (scales, -scales.half() * layer.by_block(layer.zeros, _BLOCK).view(-1, 1)), 1
        )
    if scales.is_floating_point():
        scales = scales.half().view(torch.uint8)
    codes = layer.codes.view(torch.uint8).reshape(len(scales), -1)
    if layer.row.bits == 4:
        first, second = (half.numpy().astype(np.uint16) for half in codes.chunk(2, dim=1))
        even, odd = first & 15 | second << 4 & 0xF0, first >> 4 | second & 0xF0
        codes = torch.from_numpy((even | odd << 8).view(np.uint8))
    return torch.cat((scales, codes), dim=1)


def _type_name(layer: Layer) -> str:
    if layer.row.block:
        return layer.row.block.gguf_type
    name = _TYPES.get((layer.row.code.name, layer.zeros is not None))
    if name is None or (layer.group_size or _BLOCK) % _BLOCK:
        raise Unavailable("none of its types holds this weight")
    return name


class Ggml:
    def __init__(self, library: ctypes.CDLL, repack: bool, layer: Layer, cold_bytes: int) -> None:
        name, block = _type_name(layer), layer.row.block
        layer = layer.padded(_REPACKED_ROWS, block.size if block else _BLOCK)
        data = layer.codes if block else blocks(layer)
        self._peer = ShimPeer(
            library,
            layer,
            name if repack else f"plain {name}",
            data,
            dtype="fp32",
            tolerance=INT8_TOLERANCE,
            cold_bytes=cold_bytes,
        )
        # A scale outside the blocks is another node's work in llama.cpp, and is not timed.
        self._scales = layer.scales.T if block and layer.row.takes_scales else 1

    def bind(self, x: Tensor, threads: int) -> Call:
        call = self._peer.bind(x, threads)
        return replace(call, result=lambda: call.result() * self._scales)


def load(settings: Settings) -> tuple[str, Makers]:
    library = open_shim(settings.peers_dir, "ggml")
    # With many rows, its kernels for plain K-quants can be the faster ones.
    return library.peer_version().decode(), {
        "ggml": partial(Ggml, library, True),
        "ggml-plain": partial(Ggml, library, False),
    }
