"""Writes the tuning table, which csrc/plan/tuning.cpp reads. Imports no torch."""

import errno
import fcntl
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from woqgemm.core.json_files import read_object

Entry = dict[str, Any]

_MAX_BYTES = 8 << 20  # the library reads no larger table

# The members that tell one entry of each list from another.
_KEYS = {
    "plans": ("cpu", "threads", "format", "group_size", "m", "n", "k", "default_engine"),
    "peaks": ("cpu", "engine"),
}


def _key(kind: str, entry: Entry) -> str:
    return json.dumps([entry.get(name) for name in _KEYS[kind]])


def _warn(message: str) -> None:
    print(f"woqgemm: warning: {message}", file=sys.stderr)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


class Table:
    """Readers see the old file or the new one, and writers take turns, so none loses an entry."""

    def __init__(self, path: Path, version: int) -> None:
        self.path = path
        self._version = version

    def update(self, kind: str, add: Iterable[Entry] = (), drop: Iterable[Entry] = ()) -> bool:
        """Changes "plans" or "peaks". If that cannot be saved, it warns and returns False."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._beside("lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                lists = self._read()
                lists[kind].update({_key(kind, entry): entry for entry in add})
                for entry in drop:
                    lists[kind].pop(_key(kind, entry), None)
                self._write(lists)
        except OSError as error:
            _warn(f"cannot save {self.path}: {error.strerror}; WOQGEMM_CACHE_DIR moves it")
            return False
        return True

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{suffix}")

    def _read(self) -> dict[str, dict[str, Entry]]:
        if self.path.is_file():
            # A rename would replace it all the same.
            if not self.path.stat().st_mode & 0o222:
                raise PermissionError(errno.EACCES, "it is read-only")
            try:
                table = read_object(
                    self.path, most_bytes=_MAX_BYTES, parse_constant=_refuse_constant
                )
                if table["version"] == self._version:
                    return {kind: {_key(kind, e): e for e in table[kind]} for kind in _KEYS}
            except (ValueError, LookupError, TypeError, AttributeError):
                pass
            aside = self._beside("damaged")
            self.path.replace(aside)
            _warn(f"{self.path} was no table of version {self._version}; it is now {aside.name}")
        return {kind: {} for kind in _KEYS}

    def _write(self, lists: dict[str, dict[str, Entry]]) -> None:
        members = [f'"version": {self._version}']
        for kind, entries in lists.items():
            lines = ",".join(f"\n  {json.dumps(entries[key])}" for key in sorted(entries))
            members.append(f'"{kind}": [{lines}\n]')
        draft = self._beside("new")  # the lock's holder is its only writer
        try:
            with draft.open("w", encoding="ascii") as file:
                file.write("{\n" + ",\n".join(members) + "\n}\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
