"""Calls a peer through the C interface of benchmarks/peers/peer.h."""

import ctypes
import weakref
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from woqgemm.bench.contender import Call, fit, torch_dtype
from woqgemm.measuring.layer import Layer
from woqgemm.measuring.limits import copy_count
from woqgemm.measuring.timing import Unavailable


def open_shim(directory: Path, name: str) -> ctypes.CDLL:
    path = directory.resolve() / f"libwoq_peer_{name}.so"
    if not path.exists():
        raise Unavailable(f"no {path.name} in {directory}")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(str(error)) from None
    if not hasattr(library, "peer_interface_2"):
        raise Unavailable(f"{path} was built for another version of woqgemm")
    library.peer_version.restype = library.peer_bind.restype = c_char_p
    library.peer_create.argtypes = [c_char_p, *[c_int64] * 3, *[c_void_p] * 3, c_int]
    library.peer_create.restype = c_void_p
    library.peer_bind.argtypes = [c_void_p, c_char_p, c_int64, c_void_p, c_void_p, c_int]
    library.peer_run.argtypes = [c_void_p, c_int64]
    library.peer_run.restype = c_bool
    library.peer_destroy.argtypes = [c_void_p]
    return library


class ShimPeer:
    """The loop over calls runs in C++, and y is allocated once, as in these peers' runtimes."""

    def __init__(
        self,
        library: ctypes.CDLL,
        layer: Layer,
        type_name: str,
        codes: Tensor,
        scales: Tensor | None = None,
        zeros: Tensor | None = None,
        *,
        dtype: str,
        tolerance: float,
        cold_bytes: int,
    ) -> None:
        self._library, self._layer, self._dtype, self._tolerance = library, layer, dtype, tolerance
        self._operands = [None if t is None else t.contiguous() for t in (codes, scales, zeros)]
        sizes = (layer.n, layer.k, layer.group_size or layer.k)
        copies = copy_count(sum(t.nbytes for t in self._operands if t is not None), cold_bytes)
        pointers = [None if t is None else t.data_ptr() for t in self._operands]
        self._peer = library.peer_create(type_name.encode(), *sizes, *pointers, copies)
        if not self._peer:
            raise Unavailable(f"it could not make a weight of type {type_name}")
        weakref.finalize(self, library.peer_destroy, self._peer)

    def bind(self, x: Tensor, threads: int) -> Call:
        x = fit(x, self._layer, torch.uint8 if self._dtype == "uint8" else torch_dtype(self._dtype))
        y_dtype = x.dtype if x.is_floating_point() else torch.float32
        y = torch.zeros(len(x), self._layer.n, dtype=y_dtype)
        self._bound = (x, y)  # the peer holds only their addresses
        kernel = self._library.peer_bind(
            self._peer, self._dtype.encode(), len(x), x.data_ptr(), y.data_ptr(), threads
        ).decode()
        if kernel.startswith("!"):
            raise Unavailable(kernel[1:])

        def run(count: int) -> int:
            if not self._library.peer_run(self._peer, count):
                raise RuntimeError(f"a call of the peer's kernel {kernel} failed")
            return count

        return Call(run, lambda: y, kernel, self._tolerance)
