"""`KernelTable`: registration, lookup and the executor's rules."""

import ctypes
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import fuelcpu
from fuelcpu._core import scalars
from fuelcpu._core.dtypes import ITEM_BYTES
from fuelcpu._core.errors import FuelError, FuelTypeError, FuelValueError, error_prefix
from fuelcpu._core.layout import Layout
from fuelcpu.dispatch._entry import (
    Capabilities,
    Cost,
    CostFunction,
    Entry,
    KernelFunction,
    Params,
    Precision,
    Storage,
    check_operands,
    dtype_tag,
)
from fuelcpu.dispatch._kernels import KERNELS

TableKey = tuple[str, tuple[str, ...], str]

_BUILT_IN = {kernel.op: kernel for kernel in KERNELS if kernel.keys}


class NoBackendForOp(FuelError, LookupError):
    """Raised when a table has no entry for a key.

    `op` and `dtypes` are what was asked for, and `backends` and `keys` are what the table has.
    """

    def __init__(self, op: str, dtypes: Sequence[str], backends: Sequence[str], keys: Sequence[TableKey]) -> None:
        self.op, self.dtypes, self.backends, self.keys = op, tuple(dtypes), tuple(backends), tuple(keys)
        near = [f"{list(dtypes)} on {backend}" for name, dtypes, backend in keys if name == op]
        hint = f"expected one of {', '.join(near)}" if near else f"and none of that name on {list(backends)}"
        super().__init__(f"{op}: there is no kernel for {list(dtypes)}, {hint}")

    def __reduce__(self) -> tuple[Any, ...]:
        return NoBackendForOp, (self.op, self.dtypes, self.backends, self.keys)


def _wrap_cfunc(cfunc: Any) -> KernelFunction:
    """Wraps a numba cfunc, or the like, of signature `int32 kernel(void **data, int64 *bytes, float64 *params)`."""
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)(cfunc.address)

    def call(inputs: Sequence[Storage], outputs: Sequence[Storage], layouts: Sequence[Layout], params: Params) -> None:
        views = [*(storage.bytes.as_slice("u8") for storage in inputs), *(x.bytes.as_slice_mut("u8") for x in outputs)]
        data = np.array([view.ctypes.data for view in views], np.uintp)
        lengths = np.array([view.size for view in views], np.int64)
        values = np.array([scalars.real(name, value) for name, value in (params or {}).items()], np.float64)
        if status := function(data.ctypes.data, lengths.ctypes.data, values.ctypes.data):
            raise FuelValueError(f"the kernel returned {status}, expected 0")

    call.cfunc = cfunc  # type: ignore[attr-defined]  # Its code must live as long as the entry.
    return call


def _key(op: str, dtypes: Sequence[Any], backend: str) -> TableKey:
    # An unknown name is a plain miss, and not an error of its own.
    tags = (dtype if isinstance(dtype, str) else dtype_tag(dtype) for dtype in scalars.sequence("dtypes", dtypes))
    return op, tuple(tags), backend


def key_dtypes(op: str, inputs: Sequence[Storage], outputs: Sequence[Storage]) -> tuple[str, ...]:
    """Returns the dtypes of the key that these operands select. For a built-in op, only the first output counts."""
    tags = [storage.dtype for storage in inputs]
    buffers = _BUILT_IN[op].buffers.split() if op in _BUILT_IN else [""]
    if buffers[0].startswith("*") and len(set(tags)) == 1:
        tags = tags[:1]
    elif "position_bytes" in buffers and len(tags) == 2:
        tags.pop()
    return (*(tags or [outputs[0].dtype]), *(x.dtype for x in outputs[: 1 if op in _BUILT_IN else None]))


def _fixed(cost: Cost, *_: Any) -> Cost:
    return cost


def _spans_storage(storage: Storage, layout: Layout) -> bool:
    return layout.offset == 0 and len(storage.bytes) == layout.size * ITEM_BYTES[storage.dtype]


class KernelTable:
    """Maps `(op, dtypes, backend)` to entries in registration order. It neither casts nor falls back."""

    def __init__(self) -> None:
        self._entries: dict[TableKey, list[tuple[object, Entry]]] = {}

    def register(
        self,
        op: str,
        dtypes: Sequence[Any],
        fn: Any,
        *,
        cost: CostFunction | Cost | None = None,
        precision: Precision | None = None,
        capabilities: Capabilities | None = None,
        source: str = "user",
        backend: str = "cpu",
    ) -> Entry:
        """Adds a Python callable or a numba cfunc under a key, and returns its entry.

        `cost` is a `Cost`, or a function that returns one from `(shapes, dtypes, params)`.
        """
        with error_prefix(op):
            if not callable(fn):
                raise FuelTypeError(f"fn is a {type(fn).__name__}, expected a callable")
            key = _key(op, [dtype_tag(dtype) for dtype in scalars.sequence("dtypes", dtypes)], backend)
        function = _wrap_cfunc(fn) if hasattr(fn, "address") else fn
        estimate = partial(_fixed, cost) if isinstance(cost, Cost) else cost
        entry = Entry(
            *key,
            precision or Precision(),
            capabilities or Capabilities(),
            source,
            function,
            estimate,
            getattr(fn, "address", 0),
        )
        self._entries.setdefault(key, []).append((fn, entry))
        return entry

    def finalize(self) -> None:
        """Checks that no function is listed twice under a key, and that each op has a cost and a bit-stable entry."""
        by_op: dict[str, list[Entry]] = {}
        for (op, dtypes, backend), listed in self._entries.items():
            for at, (function, entry) in enumerate(listed):
                if any(function == earlier for earlier, _ in listed[:at]):
                    raise FuelValueError(
                        f"{op}: {function!r} is registered twice for {list(dtypes)} on {backend}, expected once"
                    )
                by_op.setdefault(op, []).append(entry)
        for op, entries in by_op.items():
            if not any(entry.precision.bit_stable_on_same_hardware for entry in entries):
                raise FuelValueError(f"{op}: no entry is bit-stable, expected at least one")
            if not any(entry._cost for entry in entries):
                raise FuelValueError(f"{op}: no entry has a cost, expected at least one")

    def keys(self) -> Iterator[TableKey]:
        """Iterates over the registered `(op, dtypes, backend)` keys."""
        return iter(list(self._entries))

    def lookup_alternatives(self, op: str, dtypes: Sequence[Any], backend: str = "cpu") -> list[Entry]:
        """Returns all of a key's entries in registration order, or an empty list for an unknown key."""
        return [entry for _, entry in self._entries.get(_key(op, dtypes, backend), ())]

    def lookup(self, op: str, dtypes: Sequence[Any], backend: str = "cpu") -> Entry:
        """Returns a key's first entry. Raises `NoBackendForOp` if the key is unknown."""
        for entry in self.lookup_alternatives(op, dtypes, backend):
            return entry
        backends = sorted({present for _, _, present in self._entries})
        raise NoBackendForOp(op, _key(op, dtypes, backend)[1], backends, list(self._entries))

    def precision(self, op: str, dtypes: Sequence[Any], backend: str = "cpu") -> Precision:
        """Returns the precision of a key's first entry. An unknown key gets no promises and the note "unaudited"."""
        entries = self.lookup_alternatives(op, dtypes, backend)
        return entries[0].precision if entries else Precision(False, notes="unaudited")

    def cost(
        self, op: str, dtypes: Sequence[Any], layouts: Sequence[Layout], params: Params = None, backend: str = "cpu"
    ) -> Cost:
        """Returns the cost of a key's first entry, or a `Cost` of zeros for an unknown key."""
        entries = self.lookup_alternatives(op, dtypes, backend)
        return entries[0].cost(layouts, params) if entries else Cost()

    def run(
        self,
        op: str,
        inputs: Sequence[Storage],
        outputs: Sequence[Storage],
        layouts: Sequence[Layout],
        params: Params = None,
        backend: str = "cpu",
    ) -> None:
        """Calls the first entry for the operands' dtypes. Any input that it cannot read in place is copied first."""
        with error_prefix(op):
            check_operands(inputs, outputs, layouts)
            entry = self.lookup(op, key_dtypes(op, inputs, outputs), backend)
            for layout in (x for x in layouts[len(inputs) :] if x.offset or not x.is_contiguous):
                raise FuelValueError(f"the output has {layout}, expected a contiguous one at offset 0")
            inputs, layouts = list(inputs), list(layouts)
            for at, (storage, layout) in enumerate(zip(inputs, layouts, strict=False)):
                if not (_spans_storage(storage, layout) and (layout.is_contiguous or entry.capabilities.strided_input)):
                    contiguize = vars(fuelcpu.byte_kernels)["contiguize_cpu"]
                    dense = contiguize(storage.bytes, layout, ITEM_BYTES[storage.dtype])
                    inputs[at], layouts[at] = Storage(dense, storage.dtype), Layout(layout.shape)
        entry(inputs, outputs, layouts, params)
