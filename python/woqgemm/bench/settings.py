"""What a run measures: the shape sets and the options. Imports no torch."""

import re
from dataclasses import dataclass
from pathlib import Path

LAYOUTS = ("packed", "nk", "kn")
X_SOURCES = ("random", "heavy", "captured")
PEERS = ("aten", "dense", "inductor", "onednn", "ggml", "onnxruntime", "openvino")


@dataclass(frozen=True)
class Shape:
    n: int
    k: int
    ms: tuple[int, ...]


def _shapes(sizes: str, *ms: int) -> list[Shape]:
    return [Shape(int(n), int(k), ms) for n, k in re.findall(r"(\d+)x(\d+)", sizes)]


SHAPE_SETS = {
    "llama": _shapes("4096x4096 1024x4096 14336x4096 4096x14336", 1, 2, 4, 8, 16, 64, 512),
    "small": _shapes("576x576 192x576 1536x576 576x1536 49152x576", 1, 16, 128),
    "deepseek": _shapes("2112x7168 3072x1536 7168x2048 7168x256 512x7168", 1, 16, 64, 256),
    "skinny": _shapes("16x16384 48x16384 96x14336 16384x16384", 1, 16),
    "wide": [Shape(16384, k, (256,)) for k in (2048, 6656, 8192, 13312, 16384, 26624)]
    + _shapes("53248x16384 26624x16384", 32, 64),
    "ragged": _shapes("4095x4097 1000x4304 50257x768", 1, 7, 33),
}


def parse_shapes(text: str) -> list[Shape]:
    """Reads the name of a set, or NxK."""
    if text in SHAPE_SETS:
        return SHAPE_SETS[text]
    if match := re.fullmatch(r"([1-9]\d{0,7})[xX×]([1-9]\d{0,7})", text):
        return [Shape(int(match[1]), int(match[2]), (1, 4, 16, 64))]
    raise ValueError(f"{text!r} is neither NxK, such as 4096x4096, nor in {', '.join(SHAPE_SETS)}")


def parse_counts(text: str) -> list[int]:
    """Reads positive integers and ranges, such as `1-4,16`."""
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"([1-9]\d{0,5})(?:-([1-9]\d{0,5}))?", part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{part!r} is neither a count from 1 to 999999 nor a range like 1-8")
        counts += range(int(match[1]), int(match[2] or match[1]) + 1)
    return sorted(set(counts))


@dataclass(frozen=True)
class Settings:
    shapes: list[Shape]
    formats: dict[str, int | None]  # each with its group size; None is one group a row
    zeros: bool
    dtype: str
    precisions: list[str]
    layouts: list[str]
    x_sources: list[str]
    threads: list[int]
    peers: list[str]
    peers_dir: Path
    capture_model: str
    budget: float | None  # seconds for the whole run
    min_rounds: int
    keep_slow: bool
    cold_bytes: int | None  # None is twice the last cache
