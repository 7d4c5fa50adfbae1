"""llama.cpp as a contender. Its speed does not depend on values, so its GGUF file is seeded."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from woqgemm.bench.model.request import Request
from woqgemm.measuring.timing import Unavailable

# The GGUF type of a format, and the standard deviation of its random codes.
_TYPES = {"int8": ("Q8_0", 74.0), "int4": ("Q4_0", 4.6)}
_BLOCK = 32


def _matrices(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    width, hidden, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    ends = ["token_embd"] if config["tie_word_embeddings"] else ["token_embd", "output"]
    return dict.fromkeys(ends, (config["vocab_size"], width)) | {
        f"blk.{i}.{name}": shape
        for i in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }


def write_gguf(path: Path, config: dict[str, Any], format: str) -> None:
    """A Llama of `config`'s shape, with every matrix in `format`, and no tokenizer."""
    import gguf

    if config["model_type"] != "llama":
        raise Unavailable(
            f"its seeded file is written for Llamas, and this is {config['model_type']}"
        )
    matrices = _matrices(config)
    if any(k % _BLOCK for _, k in matrices.values()):
        raise Unavailable(f"its rows must be multiples of {_BLOCK} long")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    type_name, deviation = _TYPES[format]
    kind = gguf.GGMLQuantizationType[type_name]
    block_bytes, random = gguf.GGML_QUANT_SIZES[kind][1], np.random.default_rng(0)
    data = {}  # matrices of one shape share their values, though not their place in the file
    for n, k in dict.fromkeys(matrices.values()):
        blocks = random.integers(0, 256, (n * k // _BLOCK, block_bytes), dtype=np.uint8)
        blocks.view(np.float16)[:, 0] = 1 / (deviation * k**0.5)
        data[n, k] = blocks.reshape(n, -1)
    for name, shape in matrices.items():
        writer.add_tensor(f"{name}.weight", data[shape], raw_dtype=kind)
    layers = range(config["num_hidden_layers"])
    for name in ("output", *(f"blk.{i}.{part}" for i in layers for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(config["hidden_size"], np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    compiles = False

    def __init__(self, request: Request, config: dict[str, Any], folder: Path, flash: bool) -> None:
        if request.format not in _TYPES:
            raise Unavailable(f"it is timed in {' and '.join(_TYPES)} only")
        shim = request.peers_dir.resolve() / "libwoq_peer_llama.so"
        if not shim.exists():
            raise Unavailable(f"no {shim.name} in {request.peers_dir}; `make peers` builds it")
        self._library = library = ctypes.CDLL(str(shim))
        library.sequence_has_vector_kernels.restype = c_bool
        library.sequence_create.argtypes = [c_char_p, c_int, c_int, c_bool]
        library.sequence_create.restype = c_void_p
        library.sequence_add.argtypes = [c_void_p, POINTER(c_int32), c_int, c_int]
        library.sequence_add.restype = POINTER(c_float)
        if not library.sequence_has_vector_kernels():
            raise Unavailable("it was built without this CPU's vector instructions")
        path = folder / "seeded.gguf"
        if not path.exists():
            write_gguf(path, config, request.format)
        self._sequence = library.sequence_create(
            bytes(path), request.capacity, request.threads, flash
        )
        if not self._sequence:
            raise Unavailable("it did not load its seeded file")
        self.config, self.note, self._length = config, _TYPES[request.format][0], 0

    def start(self, prompt: Sequence[int]) -> Any:
        self._length = 0
        return self._add(prompt)

    def step(self, token: int) -> Any:
        return self._add([token])

    def _add(self, tokens: Sequence[int]) -> Any:
        array = (c_int32 * len(tokens))(*tokens)
        logits = self._library.sequence_add(self._sequence, array, len(tokens), self._length)
        if not logits:
            raise RuntimeError(f"llama.cpp refused {len(tokens)} tokens after {self._length}")
        self._length += len(tokens)
        return np.ctypeslib.as_array(logits, (self.config["vocab_size"],))
