"""A call as the planner sees it, and machines that it can plan for. Imports no torch."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from woqgemm.core.json_files import read_object
from woqgemm.core.names import DTYPES

MACHINES: dict[str, dict[str, Any]] = {
    "xeon-2x56": {  # two of Xeon Platinum 8480+
        "isa": "amx",
        "target": "sapphire-rapids",
        "cores": 112,
        "threads_per_core": 2,
        "nodes": 2,
        "domains": 2,
        "l1_kib": 48,
        "l2_kib": 2048,
        "l3_kib": 105 * 1024,
    },
    "epyc-96": {  # EPYC 9654, as one NUMA node
        "isa": "avx512_bf16",
        "target": "zen4",
        "cores": 96,
        "threads_per_core": 2,
        "domains": 12,
        "l1_kib": 32,
        "l2_kib": 1024,
        "l3_kib": 32 * 1024,
    },
}


@dataclass(frozen=True)
class Problem:
    """x is [m, k], and the weight [n, k]."""

    format: str
    group_size: int  # 0 is one group a row
    m: int
    n: int
    k: int
    dtype: str = "bf16"
    precision: str = "auto"
    batch_invariant: bool = False
    threads: int = 0  # 0 is one for each core
    out_dtype: str = ""  # by default x's
    zeros: bool = False
    offsets: bool = False
    storage: str = "packed"  # or in place, as "rows" or "columns"
    aten_order: int = 0

    def encode(self) -> dict[str, Any]:
        return asdict(self) | {
            "dtype": list(DTYPES).index(self.dtype),
            "out_dtype": list(DTYPES).index(self.out_dtype or self.dtype),
            "storage": ("packed", "rows", "columns").index(self.storage),
        }

    def __str__(self) -> str:
        return f"{self.format} {self.n}x{self.k} M={self.m}"


def load_machine(name: str) -> Any:
    """A built-in description, or that in a JSON file. The planner checks its members."""
    if name in MACHINES:
        return MACHINES[name]
    path = Path(name)
    if not path.is_file():
        raise ValueError(f"the machine {name!r} is neither a file nor in {', '.join(MACHINES)}")
    return read_object(path, most_bytes=1 << 20)
