"""The machine's limits: its last cache, its read bandwidth, and each engine's peak."""

import ctypes
import mmap
import os
import statistics
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from woqgemm.measuring.layer import ceil_div
from woqgemm.measuring.timing import Timer, Unavailable, interleave

PROBES_PATH = Path(__file__).parent.with_name("libwoq_probes.so")
_MIB = 1 << 20
_HUGE_PAGE = 2 * _MIB


def last_cache_bytes() -> int:
    """The sum of the last-level caches that this process may run on; 64 MiB if Linux won't say."""
    caches = {}
    for cpu in os.sched_getaffinity(0):
        with suppress(OSError, ValueError):
            last = max(Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"))
            kib = int((last / "size").read_text().strip().removesuffix("K"))
            caches[(last / "shared_cpu_list").read_text()] = kib * 1024
    return sum(caches.values()) or 64 * _MIB


def copy_count(nbytes: int, cold_bytes: int) -> int:
    """Enough copies to pass the last cache, but for weights so tiny that it would take ages."""
    return max(1, min(ceil_div(cold_bytes, nbytes), 2048))


def fresh_huge_pages(size: int) -> Tensor:
    """Untouched bytes, allocated as a packed weight's are: on huge pages where whole ones fit."""
    data = torch.empty(size, dtype=torch.uint8)
    skipped = -data.data_ptr() % _HUGE_PAGE
    if (whole := (size - skipped) // _HUGE_PAGE * _HUGE_PAGE) > 0:
        start = ctypes.c_void_p(data.data_ptr() + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(whole), mmap.MADV_HUGEPAGE)
    return data


class Probes:
    """Makes timers whose unit is a byte read from memory, or an operation in registers."""

    def __init__(self, cold_bytes: int) -> None:
        if not PROBES_PATH.exists():
            raise Unavailable("woqgemm was built without Xbyak (Debian: libxbyak-dev)")
        library = ctypes.CDLL(str(PROBES_PATH))
        text, size, count = ctypes.c_char_p, ctypes.c_int64, ctypes.c_int
        self._peak, self._read = library.woq_probe_peak, library.woq_probe_read
        self._peak.argtypes = [text, text, size, count]
        self._read.argtypes = [ctypes.c_void_p, size, count, count, count]
        self._peak.restype = self._read.restype = ctypes.c_double
        # Each half passes the last cache by itself.
        self._half = max(cold_bytes // _MIB, 8 * torch.get_num_threads()) * _MIB
        self._halves = list(fresh_huge_pages(2 * self._half).fill_(1).split(self._half))
        self._best_reads: dict[int, tuple[int, int]] = {}

    def _reader(self, streams: int, prefetch: int, threads: int) -> Timer:
        def run(count: int) -> float:
            total = 0.0
            for _ in range(count):
                self._halves.reverse()
                data = self._halves[0].data_ptr()
                total += self._read(data, self._half, streams, prefetch, threads)
            if not total:
                raise Unavailable("this system does not let the probes run emitted code")
            return total

        return Timer(run)

    def read(self, threads: int) -> Timer:
        """The fastest of 1 to 8 streams a thread, with and without prefetching."""
        if threads not in self._best_reads:
            ways = [(streams, ahead) for streams in range(1, 9) for ahead in (0, 512)]
            for rounds, keep in ((3, 4), (9, 1)):
                timers = {way: self._reader(*way, threads) for way in ways}
                interleave(list(timers.values()), 0, rounds)
                ways = sorted(ways, key=lambda w: statistics.median(timers[w].samples))[:keep]
            self._best_reads[threads] = ways[0]
        return self._reader(*self._best_reads[threads], threads)

    def peak(self, engine: str, threads: int) -> Timer | None:
        """`engine` is "<isa> <arithmetic>". Gives None if no probe fits it on this CPU."""
        isa, arithmetic = engine.encode().split()
        if not self._peak(isa, arithmetic, 1, 1):
            return None
        return Timer(lambda count: float(self._peak(isa, arithmetic, count * threads, threads)))
