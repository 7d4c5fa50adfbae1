"""Errors that name the argument, tensor or file that they are about."""

import contextlib
from collections.abc import Iterator


def require_type(name: str, value: object, kind: type, *, optional: bool = False) -> None:
    """Raises TypeError, where the dispatcher would raise a RuntimeError that prints a schema."""
    if not isinstance(value, kind) and not (optional and value is None):
        wanted = kind.__name__ + (" or None" if optional else "")
        raise TypeError(f"{name} has type {type(value).__name__}; it must be {wanted}")


@contextlib.contextmanager
def naming(subject: object) -> Iterator[None]:
    """Says in a ValueError which layer, tensor or file it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error
