"""oneDNN's matmul with weight decompression, and as a ceiling its matmul of bytes by bytes."""

import ctypes
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from woqgemm.bench.contender import Call
from woqgemm.bench.peers import Makers
from woqgemm.bench.peers.shim import ShimPeer, open_shim
from woqgemm.bench.settings import Settings
from woqgemm.measuring.layer import FLOAT_TOLERANCE, Layer
from woqgemm.measuring.timing import Unavailable

_CODES = ("int8", "int4", "mxfp4", "fp8")
_CEILING_TOLERANCE = 0.5


def _make(library: ctypes.CDLL, dtype: str, layer: Layer, cold_bytes: int) -> ShimPeer:
    if layer.row.block or layer.row.code.name not in _CODES:
        raise Unavailable(f"it has no {layer.format}")
    multiple = layer.row.slice_unit
    layer = layer.padded(multiple, layer.group_size or multiple)
    scales = layer.scales if layer.row.e8m0_scales else layer.scales.float()
    zeros = layer.zeros
    if zeros is not None:
        zeros = (zeros - layer.middle).view(torch.int8).T
    return ShimPeer(
        library,
        layer,
        layer.row.code.name,
        layer.signed_codes(),
        scales.T,
        zeros,
        dtype=dtype,
        tolerance=FLOAT_TOLERANCE,
        cold_bytes=cold_bytes,
    )


class Ceiling:
    """x is in bytes already, with one scale a row, so nothing but the multiplier is timed."""

    def __init__(self, library: ctypes.CDLL, layer: Layer, cold_bytes: int) -> None:
        if not layer.is_per_row_int8:
            raise Unavailable("it is the ceiling of symmetric per-channel int8")
        self._peer = _make(library, "uint8", layer, cold_bytes)
        self._sums = layer.codes.sum(1, dtype=torch.int32) * layer.scales.flatten()

    def bind(self, x: Tensor, threads: int) -> Call:
        # Without VNNI, sums of two products saturate at 16 bits, so x gets 7 bits there.
        zero = 128 if _has_vnni() else 64
        scales = x.float().abs().amax(1, keepdim=True) / (zero - 1)
        call = self._peer.bind((x / scales).round() + zero, threads)
        return replace(
            call,
            result=lambda: (call.result() - zero * self._sums) * scales,
            tolerance=_CEILING_TOLERANCE,
            is_ceiling=True,
        )


def _has_vnni() -> bool:
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_vnni") or features.get("avx_vnni"))


def load(settings: Settings) -> tuple[str, Makers]:
    library = open_shim(settings.peers_dir, "onednn")
    dtypes = dict.fromkeys(("bf16", settings.dtype, "fp32"))
    makers: Makers = {f"onednn-{dtype}": partial(_make, library, dtype) for dtype in dtypes}
    makers["onednn-int8"] = partial(Ceiling, library)
    return library.peer_version().decode(), makers
