"""The private binding: packs a routine's parameters, and turns its failures into errors."""

import struct
from collections.abc import Sequence
from typing import Any

from _fuelcpu_native import ffi, invoke, lib, recycled_empty, relabel_dlpack, replay

from fuelcpu._errors import FuelError, FuelIndexError, FuelMemoryError, FuelTypeError, FuelValueError
from fuelcpu._scalars import RunTime

__all__ = [
    "PACKET_HEAD",
    "Failure",
    "error_from",
    "ffi",
    "invoke",
    "lib",
    "packet",
    "recycled_empty",
    "relabel_dlpack",
    "replay",
    "run_time_fields",
]

PACKET_HEAD = struct.Struct("qQQ")

Failure = tuple[int, int, str]  # the status, the operand at fault or -1, and the message

_ERRORS: dict[int, type[FuelError]] = {
    lib.FC_BAD_DTYPE: FuelTypeError,
    lib.FC_BAD_INDEX: FuelIndexError,
    lib.FC_NO_MEMORY: FuelMemoryError,
}


def _in_c(value: Any) -> Any:
    if isinstance(value, RunTime):
        return 0
    if isinstance(value, str):
        return getattr(lib, f"FC_{value.upper()}")
    if isinstance(value, tuple | list):
        if len(value) > lib.FC_MAX_RANK:
            raise FuelValueError(f"the rank is {len(value)}, expected at most {lib.FC_MAX_RANK}")
        return [_in_c(item) for item in value]
    return {name: _in_c(item) for name, item in value.items()} if isinstance(value, dict) else value


def packet(routine: str, fields: dict[str, Any], strided: int = 0, results: int = 1) -> bytes:
    """What `invoke` takes before the operands, of which the last `results` are written to.

    A string in `fields` stands for the C constant of that name. `strided` has a bit for each operand that
    need not be contiguous, counted from the last.
    """
    try:
        params = ffi.new(f"fc_{routine}_params *", _in_c(fields))
    except OverflowError:
        raise FuelValueError("a size does not fit 64 bits, so it is too large to index") from None
    head = PACKET_HEAD.pack(getattr(lib, f"FC_ROUTINE_{routine}"), 2**results - 1, strided)
    return head + bytes(ffi.buffer(params))


def run_time_fields(routine: str, fields: dict[str, Any]) -> list[tuple[int, int]]:
    """The byte offset and the slot of each parameter that is left until a plan runs."""
    return [
        (ffi.offsetof(f"fc_{routine}_params", name) + 8 * at, item.slot)
        for name, value in fields.items()
        for at, item in enumerate(value if isinstance(value, list) else [value])
        if isinstance(item, RunTime)
    ]


def error_from(failure: Failure, op: str, operand_names: Sequence[str]) -> FuelError:
    status, slot, message = failure
    subject = f"{operand_names[slot]} " if slot >= 0 else ""
    return _ERRORS.get(status, FuelValueError)(f"{op}: {subject}{message}")
