"""Running out of memory, as a MemoryError that says what did not fit."""

import contextlib
import re
import resource
from collections.abc import Iterator
from pathlib import Path

# How torch, C++, the OS, Python's threads and the dynamic loader each say so.
_EXHAUSTED = re.compile(
    r"can(?:no|')t allocate memory|bad_alloc|can't start new thread|failed to map segment",
    re.IGNORECASE,
)
_SIZE = re.compile(r"(?:allocate|mmap) (\d+) bytes")

SMALLER_MODEL = "a format of fewer bits (--format), or a 16-bit dtype, needs less"
SHORTER_TEXT = "shorten the prompt, or lower max_new_tokens (--max-new-tokens)"


class OutOfMemoryError(MemoryError):
    """One that has its explanation."""

    vague = False


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or _EXHAUSTED.search(str(error)):
        return True
    # An extension that cannot allocate while it is imported may fail in any way.
    return not isinstance(error, ValueError | OSError) and _has_reached_its_limit()


def _has_reached_its_limit() -> bool:
    """That of `ulimit -v`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return False
    peak = re.search(r"VmPeak:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return peak is not None and 0 <= limit - int(peak[1]) * 1024 < 4 << 20


@contextlib.contextmanager
def fitting(what: str, advice: str, *, vague: bool = False) -> Iterator[None]:
    """The innermost of these names what failed, unless it is `vague` and another is around it.

    `advice` gives the options that set its size.
    """
    try:
        yield
    except Exception as caught:
        error = caught.__cause__ if getattr(caught, "vague", False) else caught
        if error is None or isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
            raise
        size = _SIZE.search(str(error))
        asked = f" (it needed {int(size[1]) / 1e6:,.1f} MB more)" if size else ""
        explained = OutOfMemoryError(f"{what} did not fit in memory{asked}; {advice}")
        explained.vague = vague
        raise explained from error
