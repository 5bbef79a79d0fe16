"""Re-exports the C extension module, and converts its failures to exceptions."""

from collections.abc import Sequence

from _fuelcpu_native import (
    addresses_and_ids,
    array_of_capsule,
    array_or_itself,
    exact_key,
    ffi,
    invoke,
    know_runner,
    know_tensors,
    lib,
    recycled_empty,
    replay,
    run,
    span_of,
)

from fuelcpu._core.errors import FuelError, FuelIndexError, FuelMemoryError, FuelTypeError, FuelValueError

__all__ = [
    "Failure", "addresses_and_ids", "array_of_capsule", "array_or_itself", "error_from", "exact_key", "ffi", "invoke",
    "know_runner", "know_tensors", "lib", "recycled_empty", "replay", "run", "span_of",
]  # fmt: skip

Failure = tuple[int, int, str]  # the status, the operand at fault or -1, and the message

_ERRORS: dict[int, type[FuelError]] = {
    lib.FC_BAD_DTYPE: FuelTypeError,
    lib.FC_BAD_INDEX: FuelIndexError,
    lib.FC_NO_MEMORY: FuelMemoryError,
}


def error_from(failure: Failure, operand_names: Sequence[str]) -> FuelError:
    status, slot, message = failure
    subject = f"{operand_names[slot]} " if slot >= 0 else ""
    return _ERRORS.get(status, FuelValueError)(f"{subject}{message}")
