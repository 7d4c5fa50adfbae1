"""Reads the JSON files that users hand over, and writes ours. Imports no torch."""

import json
from pathlib import Path
from typing import Any


def read_object(path: Path, *, most_bytes: int, **options: Any) -> dict[str, Any]:
    """Raises ValueError for a file that is too large, or holds anything but a JSON object."""
    with path.open("rb") as file:
        # read() allocates all that it is asked for. A pipe has no size, so it gets the limit.
        size = path.stat().st_size
        data = None if size > most_bytes else file.read(size or most_bytes + 1)
    if data is None or len(data) > most_bytes:
        raise ValueError(f"{path} is too large: the limit is {most_bytes >> 20} MiB")
    try:
        # Given bytes, json takes any Unicode encoding, with or without a byte-order mark.
        value = json.loads(data, **options)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
