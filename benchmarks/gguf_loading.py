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
from typing import Any

Result = tuple[float, float, float]  # seconds; bytes with torch alone, and at the peak


def write_model(path: Path, deps: Path) -> None:
    import gguf

    from woqgemm.bench.model import seeded
    from woqgemm.bench.model.shapes import SHAPES

    def add_llama3s_vocabulary(writer: Any, count: int) -> None:
        models = deps / "llama/source/vendor/llama.cpp/models"
        for key, field in gguf.GGUFReader(models / "ggml-vocab-llama-bpe.gguf").fields.items():
            if key.startswith("tokenizer."):
                writer.add_key_value(key, field.contents(), *field.types)

    seeded.write_gguf(path, SHAPES["llama-3.2-1b"].config, "q4_k", add_llama3s_vocabulary)


def peak_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def load_ours(path: Path, deps: Path) -> Result:
    import torch  # noqa: F401

    empty = peak_bytes()
    import transformers.models.llama.modeling_llama

    import woqgemm.checkpoints.reader
    import woqgemm.hf.quantizer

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
