"""Makes a model appear in its folder whole or not at all."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

_INSIDE = ".woqgemm-partial"
_MOVED = ".moved"  # has an empty file for each name that is being moved out of the staging folder
_LAST = "config.json"  # no reader takes a folder without it for a model
_ADAPTER = "adapter_config.json"  # and none without this for an adapter
SAVING = ".woqgemm-saving"
# A whole file, a shard or an index, with its stem and any variant.
_WEIGHTS = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.safetensors(?:\.index(\..+)?\.json)?")


def require_free(out: Path) -> None:
    """What a killed run has left does not count."""
    if out.exists() and (not out.is_dir() or set(os.listdir(out)) - {_INSIDE, *_leftovers(out)}):
        raise FileExistsError(f"{out} exists already; give a new or empty folder")


def _leftovers(out: Path) -> list[str]:
    moved = out / _INSIDE / _MOVED
    return os.listdir(moved) if moved.is_dir() and not (out / _LAST).exists() else []


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Gives the folder to write in. An empty `out` is kept, since it may be a mount point."""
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


@contextlib.contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """Gives the folder to write a model in, which then replaces the one in `out`.

    The earlier model stays whole until the new one is on the disk. While the files are exchanged
    `out` has no config, so no mixture loads. Other files stay.
    """
    out.mkdir(parents=True, exist_ok=True)
    partial = out / SAVING
    with _opened(out) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # the ranks of a job may all save to one folder
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            yield partial
            for path in (*partial.iterdir(), partial):
                _flush(path)
        except BaseException:
            shutil.rmtree(partial)
            raise
        _exchange(partial, out)
        partial.rmdir()


def _exchange(partial: Path, out: Path) -> None:
    names = os.listdir(partial)
    configs = [name for name in (_LAST, _ADAPTER) if name in names]
    stems = set(map(_stem, names)) - {None}
    outdated = [name for name in os.listdir(out) if _stem(name) in stems]
    # A reader that is handed a config starts from the index or the whole file.
    for name in configs + sorted(outdated, key=lambda name: "-of-" in name):
        (out / name).unlink(missing_ok=True)
    if configs == [_LAST] and (out / _ADAPTER).exists():
        (out / _ADAPTER).rename(out / f"{_ADAPTER}.old")  # or it would be applied to the new model
    _flush(out)
    for name in sorted(set(names) - set(configs), key=lambda name: "-of-" not in name):
        (partial / name).rename(out / name)
    _flush(out)
    for name in configs:
        (partial / name).rename(out / name)
    _flush(out)


def _stem(name: str) -> str | None:
    match = _WEIGHTS.fullmatch(name)
    return match and match[1] + (match[2] or "")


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
