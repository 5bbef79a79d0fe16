"""The errors that fuelcpu raises."""


class FuelError(Exception):
    """Base of every error that fuelcpu raises."""


class FuelValueError(FuelError, ValueError):
    """A wrong shape, size or range."""


class FuelTypeError(FuelError, TypeError):
    """A wrong dtype, or an argument of the wrong kind."""


class FuelIndexError(FuelError, IndexError):
    """An index outside its axis."""


class FuelMemoryError(FuelError, MemoryError):
    """Memory that could not be allocated."""


def prefix_error(op: str, error: FuelError, instead_of: str = "") -> None:
    """Prefixes the error's message with the name `op`, which replaces the prefix `instead_of` if that is there."""
    if error.args and not str(error.args[0]).startswith(f"{op}: "):
        error.args = (f"{op}: {str(error.args[0]).removeprefix(f'{instead_of}: ')}",)


class error_prefix:
    """A context manager that prefixes any `FuelError`'s message with an op's name, so helpers need not know it."""

    __slots__ = ("op",)

    def __init__(self, op: str) -> None:
        self.op = op

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, FuelError):
            prefix_error(self.op, error)
