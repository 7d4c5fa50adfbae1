"""Time and peak memory of loading a Q4_K_M file of Llama 3.2 1B's shape, beside llama.cpp's.

It needs `make peers`. Each load is in a new process, with the file in the page cache.
"""

import argparse
import ctypes
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

HIDDEN, WIDE, KEYS, BLOCKS, VOCABULARY = 2048, 8192, 512, 16, 128256
MATRICES = {
    "attn_q": (HIDDEN, HIDDEN),
    "attn_k": (KEYS, HIDDEN),
    "attn_v": (KEYS, HIDDEN),
    "attn_output": (HIDDEN, HIDDEN),
    "ffn_gate": (WIDE, HIDDEN),
    "ffn_up": (WIDE, HIDDEN),
    "ffn_down": (HIDDEN, WIDE),
}
Result = tuple[float, float, float]  # seconds; bytes with torch alone, and at the peak


def write_model(path: Path, deps: Path) -> None:
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, "llama")
    llama3 = gguf.GGUFReader(
        deps / "llama/source/vendor/llama.cpp/models/ggml-vocab-llama-bpe.gguf"
    )
    for key, field in llama3.fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_block_count(BLOCKS)
    writer.add_context_length(8192)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(WIDE)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    random = np.random.default_rng(0)

    def add(name: str, n: int, k: int, *, six_bits: bool) -> None:
        kind = gguf.GGMLQuantizationType["Q6_K" if six_bits else "Q4_K"]
        size = gguf.GGML_QUANT_SIZES[kind][1]
        blocks = np.frombuffer(bytearray(random.bytes(n * k // 256 * size)), np.uint8)
        halves = blocks.view(np.float16).reshape(-1, size // 2)
        halves[:, slice(-1, None) if six_bits else slice(2)] = 1e-4
        writer.add_tensor(f"{name}.weight", blocks.reshape(n, -1), raw_dtype=kind)

    add("token_embd", VOCABULARY, HIDDEN, six_bits=True)
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, np.float32))
    for block in range(BLOCKS):
        for name, shape in MATRICES.items():
            more = name in ("attn_v", "ffn_down") and block % 2 == 0
            add(f"blk.{block}.{name}", *shape, six_bits=more)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{block}.{name}.weight", np.ones(HIDDEN, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peak_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def load_ours(path: Path, deps: Path) -> Result:
    import torch  # noqa: F401

    empty = peak_bytes()
    import transformers.models.llama.modeling_llama

    import woqgemm.checkpoints.reader
    import woqgemm.integrations.quantizer

    transformers.logging.disable_progress_bar()
    start = time.perf_counter()
    _model = woqgemm.from_pretrained(path)
    return time.perf_counter() - start, empty, peak_bytes()


def load_llama_cpp(path: Path, deps: Path) -> Result:
    empty = peak_bytes()
    library = ctypes.CDLL(str(deps / "peers/libwoq_peer_oracle.so"))
    library.oracle_open.restype = ctypes.c_void_p
    start = time.perf_counter()
    if not library.oracle_open(bytes(path), False):
        raise RuntimeError(f"llama.cpp does not open {path}")
    return time.perf_counter() - start, empty, peak_bytes()


def in_a_new_process(load: Callable[[Path, Path], Result], path: Path, deps: Path) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(load, path, deps).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="another GGUF file of a Llama")
    parser.add_argument("--deps", type=Path, default=Path(".deps"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    loads = {"llama.cpp": load_llama_cpp, "woqgemm": load_ours}
    with tempfile.TemporaryDirectory() as folder:
        path = args.file or Path(folder) / "model.gguf"
        if args.file is None:
            write_model(path, args.deps)
        size = path.stat().st_size
        rounds = [
            [in_a_new_process(load, path, args.deps) for load in loads.values()]
            for _ in range(args.rounds)
        ]
    print(
        f"{size / 1e6:.0f} MB\n\n| | median s | range | peak over the file |\n|---|---:|---:|---:|"
    )
    for name, results in zip(loads, zip(*rounds, strict=True), strict=True):
        times = sorted(seconds for seconds, _, _ in results)
        growth = max(peak - empty for _, empty, peak in results) / size
        spread = f"{times[0]:.2f} to {times[-1]:.2f}"
        print(f"| {name} | {statistics.median(times):.2f} | {spread} | {growth:.2f} |")


if __name__ == "__main__":
    main()
