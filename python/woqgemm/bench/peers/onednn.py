"""oneDNN's matmul with weight decompression."""

import ctypes
from functools import partial

from woqgemm.bench.peers import Makers
from woqgemm.bench.peers.shim import ShimPeer, open_shim
from woqgemm.bench.settings import Settings
from woqgemm.measuring.layer import FLOAT_TOLERANCE, Layer
from woqgemm.measuring.timing import Unavailable


def _make(library: ctypes.CDLL, dtype: str, layer: Layer, cold_bytes: int) -> ShimPeer:
    if layer.format == "nf4":
        raise Unavailable("it has no NF4")
    multiple = 1 if layer.format == "int8" else 2
    layer = layer.padded(multiple, layer.group_size or multiple)
    # Flipping each nibble's top bit subtracts the zero point, and gives oneDNN's signed int4.
    codes = layer.codes ^ 0x88 if layer.format == "int4" else layer.codes
    scales = layer.scales if layer.format == "mxfp4" else layer.scales.float()
    return ShimPeer(
        library,
        layer,
        layer.format,
        codes,
        scales.T,
        dtype=dtype,
        tolerance=FLOAT_TOLERANCE,
        cold_bytes=cold_bytes,
    )


def load(settings: Settings) -> tuple[str, Makers]:
    library = open_shim(settings.peers_dir, "onednn")
    dtypes = dict.fromkeys((settings.dtype, "fp32"))
    makers: Makers = {f"onednn-{dtype}": partial(_make, library, dtype) for dtype in dtypes}
    return library.peer_version().decode(), makers
