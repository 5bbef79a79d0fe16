"""The errors that fuelcpu raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class FuelError(Exception):
    """Base of every error that fuelcpu raises."""

    __module__ = "fuelcpu"


class FuelValueError(FuelError, ValueError):
    """A wrong shape, size or range."""

    __module__ = "fuelcpu"


class FuelTypeError(FuelError, TypeError):
    """A wrong dtype, or an argument of the wrong kind."""

    __module__ = "fuelcpu"


class FuelIndexError(FuelError, IndexError):
    """An index outside its axis."""

    __module__ = "fuelcpu"


class FuelMemoryError(FuelError, MemoryError):
    """Memory that could not be allocated."""

    __module__ = "fuelcpu"


@contextmanager
def blaming(op: str) -> Iterator[None]:
    """Puts the op's name before the message of any error raised inside, so that helpers need not know it."""
    try:
        yield
    except FuelError as error:
        if not error.args[0].startswith(f"{op}: "):
            error.args = (f"{op}: {error.args[0]}",)
        raise
