"""llama.cpp as a contender."""

import ctypes
import time
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from woqgemm.bench.model.request import TOKENS_A_TURN, Request
from woqgemm.measuring.timing import Unavailable


def find_shim(peers_dir: Path) -> Path:
    shim = peers_dir.resolve() / "libwoq_peer_llama.so"
    if not shim.exists():
        raise Unavailable(f"no {shim.name} in {peers_dir}; `make peers` builds it")
    return shim


class LlamaCpp:
    note, compiles, token_bytes = "", False, 0

    def __init__(self, request: Request, flash: bool, repack: bool) -> None:
        self._library = library = ctypes.CDLL(str(find_shim(request.peers_dir)))
        if not hasattr(library, "sequences_add"):
            raise Unavailable("its library is of an older release; `make peers` builds it anew")
        library.sequences_have_vector_kernels.restype = c_bool
        library.sequences_create.argtypes = [c_char_p, c_int, c_int, c_int, c_bool, c_bool]
        library.sequences_create.restype = c_void_p
        library.sequences_add.argtypes = [c_void_p, POINTER(c_int32), c_int, c_int, c_int]
        library.sequences_add.restype = POINTER(c_float)
        if not library.sequences_have_vector_kernels():
            raise Unavailable("it was built without this CPU's vector instructions")
        assert request.gguf is not None
        self._sequences = library.sequences_create(
            bytes(request.gguf), request.batch, request.capacity, request.threads, flash, repack
        )
        if not self._sequences:
            raise Unavailable(f"it did not load {request.gguf.name}")
        self.note, self._vocabulary = request.gguf.name, request.config["vocab_size"]
        self._length = 0

    def prefill(self, prompts: list[list[int]]) -> float:
        self._length, start = 0, time.perf_counter()
        logits = self._add(prompts)
        logits.argmax(-1)
        seconds = time.perf_counter() - start
        if not np.isfinite(logits).all():
            raise ValueError("llama.cpp's logits are not finite")
        return seconds

    def decode(self, tokens: list[int]) -> float:
        times = []
        for _ in range(1 + TOKENS_A_TURN):
            tokens = self._add([[token] for token in tokens]).argmax(-1).tolist()
            times.append(time.perf_counter())
        return (times[-1] - times[0]) / TOKENS_A_TURN

    def _add(self, rows: list[list[int]]) -> Any:
        count, length = len(rows), len(rows[0])
        tokens = (c_int32 * (count * length))(*(token for row in rows for token in row))
        logits = self._library.sequences_add(self._sequences, tokens, count, length, self._length)
        if not logits:
            raise RuntimeError(f"llama.cpp refused {length} tokens after {self._length}")
        self._length += length
        return np.ctypeslib.as_array(logits, (count, self._vocabulary))
