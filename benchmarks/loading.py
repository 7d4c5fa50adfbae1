"""How loading grows with ten times the layers, and its peak memory for each model that is named."""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from growth import in_a_new_process, mebibytes

import woqgemm
from woqgemm.cli.main import main as run_command
from woqgemm.models.heap import release_free_memory

LAYERS = (16, 160)
ROUNDS = 3


def save_llama(folder: Path, layers: int) -> None:
    """Its layers are small, so that any cost for each tensor shows."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_hidden_layers=layers,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def quantize_command(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        assert run_command(["quantize", str(folder), out]) == 0


def scaling(name: str, load: Callable[[Path], Any], folders: list[Path]) -> None:
    def seconds(folder: Path) -> float:
        start = time.perf_counter()
        load(folder)
        return time.perf_counter() - start

    load(folders[0])
    rounds = [[seconds(folder) for folder in folders] for _ in range(ROUNDS)]
    few, many = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {name} | {few:.2f} s | {many:.2f} s | {many / few:.1f}× |", flush=True)


def peak(name: str, format: str, warm_up: Path) -> str:
    woqgemm.from_pretrained(warm_up, format)  # imports the code and starts the threads
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = mebibytes("VmRSS"), time.perf_counter()
    model = woqgemm.from_pretrained(name, format)
    seconds, grown = time.perf_counter() - start, mebibytes("VmHWM") - before
    weights = model.num_parameters(exclude_embeddings=True) / model.config.num_hidden_layers
    sizes = (model.get_memory_footprint() / 2**20, grown, weights * model.dtype.itemsize / 2**20)
    return f"| {name}, {format} | {seconds:.1f} s | {' | '.join(f'{s:.0f}' for s in sizes)} |"


def main() -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        folders = [Path(temporary, str(layers)) for layers in LAYERS]
        for folder, layers in zip(folders, LAYERS, strict=True):
            save_llama(folder, layers)
            woqgemm.from_pretrained(folder, "nf4").save_pretrained(folder / "saved")
        print(f"| | {LAYERS[0]} layers | {LAYERS[1]} layers | Ratio |\n|---|---|---|---|")
        scaling("load and quantize", woqgemm.from_pretrained, folders)
        scaling("load a saved model", woqgemm.from_pretrained, [f / "saved" for f in folders])
        scaling("`woqgemm quantize`", quantize_command, folders)
        print(
            "\n| Model | Time | Loaded, MiB | Peak, MiB | A float layer, MiB |",
            "|---" * 5 + "|",
            sep="\n",
        )
        for name in sys.argv[1:]:
            for format in ("int8", "int4"):
                print(in_a_new_process(peak, name, format, folders[0]), flush=True)


if __name__ == "__main__":
    main()
