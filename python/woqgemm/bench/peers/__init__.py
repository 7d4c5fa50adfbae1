"""Other people's kernels for the same product.

Each module's `load(settings)` returns its version, unless that is torch's, and its `Makers`.
"""

import importlib
from collections.abc import Callable

from woqgemm.bench.contender import Contender
from woqgemm.bench.results import Report
from woqgemm.bench.settings import Settings
from woqgemm.measuring.layer import Layer
from woqgemm.measuring.timing import Unavailable

# By name, what makes a contender from a layer and the bytes that its copies must fill.
Makers = dict[str, Callable[[Layer, int], Contender]]


def find(settings: Settings, report: Report) -> Makers:
    """Loads the chosen peers, and notes in the report each one's version or why it is missing."""
    makers: Makers = {}
    for name in settings.peers:
        try:
            version, found = importlib.import_module(f"{__name__}.{name}").load(settings)
        except (ImportError, Unavailable) as reason:
            report.missing[name] = f"{reason}; `make bench` installs the peers"
            continue
        makers.update(found)
        if version:
            report.versions[name] = version
    return makers
