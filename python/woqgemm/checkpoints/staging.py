"""Makes a model's folder appear whole or not at all, and never replaces what exists."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_INSIDE = ".woqgemm-partial"
_MOVED = ".moved"  # has an empty file for each name that is being moved out of the staging folder
_LAST = "config.json"  # no reader takes a folder without it for a model


def require_free(out: Path) -> None:
    """What a killed run has left does not count."""
    if out.exists() and (not out.is_dir() or set(os.listdir(out)) - {_INSIDE, *_leftovers(out)}):
        raise FileExistsError(f"{out} exists already; give a new or empty folder")


def _leftovers(out: Path) -> list[str]:
    moved = out / _INSIDE / _MOVED
    return os.listdir(moved) if moved.is_dir() and not (out / _LAST).exists() else []


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Gives the folder to write in. An `out` that exists is kept, since it may be a mount point."""
    exists = out.exists()
    partial = out / _INSIDE if exists else out.with_name(f".{out.name[:100]}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    with _opened(partial, os.O_NOFOLLOW) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a killed run's lock is gone
        except BlockingIOError:
            raise FileExistsError(f"another process is writing {out}") from None
        try:
            require_free(out)
            _clear(out, partial)
            yield partial
            for path in (*partial.rglob("*"), partial):
                _flush(path)
            if exists:
                _move_in(partial, out)
            else:
                partial.rename(out)
        finally:
            if partial.exists():
                _clear(out, partial)
                partial.rmdir()


def _move_in(partial: Path, out: Path) -> None:
    require_free(out)
    names = sorted(os.listdir(partial), key=lambda name: name == _LAST)
    (partial / _MOVED).mkdir()
    for name in names:
        (partial / _MOVED / name).touch()
        (partial / name).rename(out / name)
        _flush(out)


def _clear(out: Path, partial: Path) -> None:
    for path in (*(out / name for name in _leftovers(out)), *partial.iterdir()):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _opened(path: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)
