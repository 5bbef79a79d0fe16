"""Runs a plan from numba's compiled code."""

import ctypes
from typing import Any

import numba
import numpy as np
from numba import literal_unroll

from fuelcpu._compiler import form_of
from fuelcpu._core.native import ffi, lib
from fuelcpu._runtime import BoundProgram, Segment
from fuelcpu.graph._replay import Replay

# Compiled code holds the addresses of these plans' programs and constants, and is never unloaded.
_KEPT: list[Any] = []


def njit_function(traced: Replay, bound: BoundProgram) -> Any:
    """Builds an `@njit` function that checks its arrays, allocates an arena and calls `fc_replay` directly."""
    address = int(ffi.cast("uintptr_t", ffi.addressof(lib, "fc_replay")))
    replay = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_size_t] * 4)(address)
    program, arguments, evaluate = bound.program, len(traced.argument_forms), traced.symbols.reader(bound.sizes)
    operands = dict([*enumerate(traced.argument_forms), *traced.results.outputs])
    forms = [form_of(evaluate(form.shape), form.dtype) for form in operands.values()]
    segment = next((stage for stage in program.stages if type(stage) is Segment), None)
    _KEPT.append((bound, block := bound.words[segment.start :] if segment else np.zeros(1, np.int64)))
    # The arena is the first base, and the segment's slots follow it.
    order = np.array([0, *(1 + [*operands].index(slot) for slot in (segment.slots if segment else ()))])
    words, views = block.ctypes.data, forms[: arguments + traced.results.shown_outputs]
    # The outputs that the caller does not pass are allocated after the arena.
    ends = np.cumsum([bound.placement.arena_bytes, *(form.nbytes for form in forms[len(views) :])])
    written = [at in traced.written or at >= arguments for at in range(len(views))]
    expected = np.array([(view.nbytes, view.dtype.itemsize) for view in views], np.int64).reshape(-1, 2)
    arena_bytes, error_bytes, writes = int(ends[-1]), ffi.sizeof("fc_error"), np.array(written, bool)
    misfit = (
        f"{program.name}: expected these C-contiguous arrays, with the results writable: {', '.join(map(str, views))}"
    )
    failed = f"{program.name}: a step failed; call the plan from Python to see why"

    @numba.njit(nogil=True)  # type: ignore[untyped-decorator]
    def run(*arrays: Any) -> None:
        if len(arrays) != len(expected):
            raise ValueError(misfit)
        memory, bases, at = (
            np.empty(error_bytes + arena_bytes, np.uint8),
            np.empty(len(arrays) + len(ends), np.uintp),
            0,
        )
        bases[0] = memory[error_bytes:].ctypes.data
        bases[len(arrays) + 1 :] = bases[0] + ends[:-1].astype(np.uintp)
        for array in literal_unroll(arrays):
            fits = array.flags.c_contiguous and array.nbytes == expected[at, 0] and array.itemsize == expected[at, 1]
            if not fits or (writes[at] and not _is_writable(array)):  # type: ignore[call-arg]
                raise ValueError(misfit)
            at += 1  # noqa: SIM113  # numba cannot unroll an enumerate.
            bases[at] = array.ctypes.data
        bases = bases[order]
        status = replay(words, bases.ctypes.data, 0, memory.ctypes.data)
        # numba frees an array after its last use, which would otherwise be where its address is taken.
        if status or not _keep_alive(memory, bases, arrays):  # type: ignore[call-arg]
            raise ValueError(failed)

    return run


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _is_writable(_: Any, array: Any) -> Any:
    return numba.boolean(array), lambda context, *_: context.get_constant(numba.boolean, array.mutable)


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _keep_alive(_: Any, memory: Any, bases: Any, arrays: Any) -> Any:
    return numba.boolean(memory, bases, arrays), lambda context, *_: context.get_constant(numba.boolean, True)
