"""What became of each linear.

A cache hit skips every pass, but Inductor saves what a compilation added to its counters and adds
it again on a hit. So an entry is kept as the key of a counter.
"""

import dataclasses
import json
import re
from dataclasses import dataclass

from torch._dynamo.utils import counters

_PREFIX = "woqgemm "


@dataclass(frozen=True)
class Entry:
    """One linear of one compiled graph."""

    name: str  # the module's, or else the node's
    status: str  # "taken", "fused" or "declined"
    reason: str
    format: str = ""
    out_features: int = 0
    in_features: int = 0
    rows: str = ""  # the graph's M: a number, or "dynamic"
    engines: str = ""  # those that serve it at some M, such as "avx2_int16"


class Report(tuple[Entry, ...]):
    """A tuple of entries. It prints as a table, with one line for numbered layers that agree."""

    def __str__(self) -> str:
        if not self:
            return "No linear has been compiled."
        alike: dict[Entry, list[str]] = {}
        for entry in self:
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.name)
            alike.setdefault(dataclasses.replace(entry, name=pattern), []).append(entry.name)
        table = [("linear", "status", "weight", "M", "engines", "reason")]
        for entry, names in alike.items():
            name = names[0] if len(names) == 1 else f"{entry.name} ({len(names)})"
            name = name if name.isprintable() else ascii(name)
            shape = f"{entry.out_features}x{entry.in_features}"
            weight = f"{entry.format} {shape}" if entry.format else ""
            table.append((name, entry.status, weight, entry.rows, entry.engines, entry.reason))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def record(graph: str, position: int, entry: Entry) -> None:
    """Call it during or after the post-grad passes: Inductor saves no earlier counts."""
    counters["inductor"][_PREFIX + json.dumps([graph, position, *dataclasses.astuple(entry)])] += 1


def report(*, clear: bool = False) -> Report:
    """Lists each linear of the graphs that this process compiled or took from the cache.

    Graphs are in the order of their first use. `clear=True` then forgets them.
    """
    keys = [key for key in counters["inductor"] if key.startswith(_PREFIX)]
    graphs: dict[str, list[tuple[int, Entry]]] = {}
    for key in keys:
        graph, position, *fields = json.loads(key.removeprefix(_PREFIX))
        graphs.setdefault(graph, []).append((position, Entry(*fields)))
        if clear:
            del counters["inductor"][key]
    return Report(
        entry for rows in graphs.values() for _, entry in sorted(rows, key=lambda r: r[0])
    )
