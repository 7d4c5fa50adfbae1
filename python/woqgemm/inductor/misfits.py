"""Tells a change in Inductor's private API from any other failure of a compilation."""

import contextlib
from collections import deque
from collections.abc import Iterator

# What such a change looks like from our side of it.
ERRORS = (AttributeError, ImportError, NotImplementedError, TypeError)

noted: deque[Exception] = deque(maxlen=1)  # as raised: Inductor wraps it in errors of its own


@contextlib.contextmanager
def noting() -> Iterator[None]:
    try:
        yield
    except ERRORS as error:
        noted.append(error)
        raise
