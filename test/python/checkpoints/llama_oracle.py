"""llama.cpp itself, as `make peers` builds it, to say what a GGUF file means."""

import contextlib
import ctypes
import functools
import os
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_uint32, c_void_p
from pathlib import Path

import pytest
import torch

DEPS = Path(os.environ.get("DEPS", Path(__file__).parents[3] / ".deps"))
SOURCE = DEPS / "llama/source/vendor/llama.cpp"
VOCABULARIES = SOURCE / "models"


@functools.cache
def _library():
    path = DEPS / "peers/libwoq_peer_oracle.so"
    if not path.exists():
        pytest.skip("llama.cpp is not built: run `make peers`")
    library = ctypes.CDLL(str(path))
    library.oracle_open.argtypes, library.oracle_open.restype = [c_char_p, c_bool], c_void_p
    library.oracle_close.argtypes = [c_void_p]
    library.oracle_tokenize.argtypes = [c_void_p, c_char_p, c_int, POINTER(c_int), c_int]
    library.oracle_logits.argtypes = [c_void_p, POINTER(c_int), c_int, c_uint32, POINTER(c_float)]
    library.oracle_logits.restype = c_bool
    return library


@contextlib.contextmanager
def _opened(path, *, vocabulary_only):
    model = _library().oracle_open(bytes(path), vocabulary_only)
    assert model, f"llama.cpp does not open {path}"
    try:
        yield model
    finally:
        _library().oracle_close(model)


def require():
    _library()


def tokenize(path, texts):
    found = []
    with _opened(path, vocabulary_only=True) as model:
        for data in map(str.encode, texts):
            ids = (c_int * (3 * len(data) + 8))()
            found.append(ids[: _library().oracle_tokenize(model, data, len(data), ids, len(ids))])
    return found


def last_logits(path, tokens, vocabulary_size):
    logits = (c_float * vocabulary_size)()
    with _opened(path, vocabulary_only=False) as model:
        ids = (c_int * len(tokens))(*tokens)
        assert _library().oracle_logits(model, ids, len(ids), 256, logits)
    return torch.tensor(list(logits))
