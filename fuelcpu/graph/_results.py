"""Builds a call's return value from the slots that its program fills. Results share memory as the eager ones would."""

import itertools
from collections.abc import Iterator
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import to_torch
from fuelcpu._compiler import Buffer, Form, Kind, Value, form_of
from fuelcpu._core.dtypes import Array, Dtype
from fuelcpu._core.native import span_of
from fuelcpu.graph._arguments import Arguments, is_array, is_leaf
from fuelcpu.graph._errors import TracingError
from fuelcpu.graph._traced import Traced
from fuelcpu.graph._traced_size import TracedSize, unwrapped
from fuelcpu.graph._tracer import Tracer
from fuelcpu.graph._trees import ATOMS, flatten, unflatten
from fuelcpu.ops._runner import allocator
from fuelcpu.ops._tracing import tracing


class _Origin(NamedTuple):
    """Where one leaf of the return value comes from.

    If `among` is "slots" or "leaves", `at` is an index into the call's slots or its arguments' leaves. If `among` is
    "fixed", `at` is the object itself. `kind` is the class to return an array as.
    """

    among: str
    at: Any
    view: tuple[int, Dtype] | None = None
    """If the leaf is a view of that array: the slot with the view's shape, strides and offset, and its dtype."""
    kind: type | None = None


def _kind_of(result: Any) -> type:
    kind: type = result._kind if type(result) is Traced else type(result)
    return kind if issubclass(kind, np.generic) or hasattr(kind, "untyped_storage") else np.ndarray


def _allocate(allocate: Any, dtype: Dtype, shape: tuple[int, ...]) -> Any:
    return allocate(shape, dtype)


class Results:
    """The structure of what a traced function returned, and how to rebuild it after each run of the program."""

    def __init__(self, tracer: Tracer, returned: Any) -> None:
        """Also records, in the tracer's graph, the copies into the call's output arrays."""
        places, leaves = {id(x): at for at, x in enumerate(tracer.leaves)}, list[Any]()
        try:
            self._structure = flatten(returned, leaves, lambda x: id(x) in places or is_leaf(x))
        except Exception as error:
            raise TracingError(
                f"its result cannot be copied, expected arrays and objects that pickle: {error}"
            ) from None
        if any(type(x) is FunctionType and x.__closure__ and id(x) not in places for x in leaves):
            raise TracingError("it returns a closure, which may hold traced values: return arrays instead")
        self.outputs: list[tuple[int, Form]] = []
        """The slot and the form of each array that a call allocates."""
        with tracing(tracer):
            made = {id(x): x for x in leaves if id(x) not in places and (type(x) is Traced or _is_plain_array(x))}
            origins = dict(zip(made, self._array_origins(tracer, [*made.values()]), strict=True))
        self._origins = [origins.get(id(x)) or _other_origin(tracer, x, places) for x in leaves]
        tracer.graph.returned.update(slot for slot, _ in self.outputs)
        only = self._origins[0] if self._structure is None else None
        self._only_slot = only.at if only and only[2:] == (None, np.ndarray) else None

    def _new_output(self, tracer: Tracer, value: Value) -> int:
        form = form_of(value.shape, value.dtype)
        allocate = allocator(2**62 if form.is_symbolic else form.nbytes)
        tracer.copy(value, output := tracer.new_result(form, partial(_allocate, allocate, form.dtype), form.shape))
        self.outputs.append((slot := output.buffer.slot or 0, form))
        return slot

    def _array_origins(self, tracer: Tracer, arrays: list[Any]) -> Iterator[_Origin]:
        """Allocates an output for each returned array, and yields where a call finds that array.

        An array that shares memory with an argument or another result is returned as a view. It still gets an output of
        its own, which `for_numba` needs.
        """
        values = [*map(tracer.value_of, arrays)]
        slots = [self._new_output(tracer, value) for value in values]
        self.shown_outputs = len(slots)
        """Any after these only lie behind results that overlap."""
        bases: dict[Buffer, int | None] = {x.buffer: x.buffer.slot for x in tracer.arguments}
        made = [(x, slot) for x, slot in zip(values, slots, strict=True) if x.buffer.kind is Kind.TEMPORARY]
        bases |= {x.buffer: slot for x, slot in reversed(made) if x.is_whole}
        for (a, _), (b, _) in itertools.combinations(made, 2):
            if a.buffer not in bases and a.overlaps(b):
                bases[a.buffer] = self._new_output(tracer, Value(a.buffer, form_of((a.buffer.nbytes,), np.dtype("u1"))))
        for array, value, slot in zip(arrays, values, slots, strict=True):
            if (base := bases.get(value.buffer, slot)) == slot:
                yield _Origin("slots", slot, None, _kind_of(array))
            else:
                yield _Origin("slots", base, (tracer.slot_for((*value.geometry,)), value.dtype), _kind_of(array))

    def of(self, slots: list[Any], given: Arguments) -> Any:
        """Builds the return value of one call."""
        if self._only_slot is not None:
            return slots[self._only_slot]
        return unflatten(self._structure, (_fetch_leaf(origin, slots, given) for origin in self._origins))


def _is_plain_array(x: Any) -> bool:
    return is_array(x) and x.dtype != object


def _other_origin(tracer: Tracer, leaf: Any, places: dict[int, int]) -> _Origin:
    if type(leaf) is TracedSize:
        return _Origin("slots", tracer.slot_for(unwrapped(leaf)))
    if type(leaf) not in ATOMS and id(leaf) in places:
        return _Origin("leaves", places[id(leaf)])
    return _Origin("fixed", leaf)


def _fetch_leaf(origin: _Origin, slots: list[Any], given: Arguments) -> Any:
    among, at, view, kind = origin
    x: Array = slots[at] if among == "slots" else given.leaves[at] if among == "leaves" else at
    if view:
        (shape, strides, offset), dtype = slots[view[0]], view[1]
        source = given.sources[at] if at < len(given.sources) else None
        if type(source) is kind and hasattr(source, "as_strided") and dtype == x.dtype:
            # Only PyTorch's own view follows a storage that moves.
            steps = [stride // x.itemsize for stride in strides]
            return source.as_strided(shape, steps, source.storage_offset() + offset // x.itemsize)  # type: ignore[attr-defined]
        x = form_of(shape, dtype, strides).at(span_of(x)[0] + offset, x, x.flags.writeable)
    return x if kind in (None, np.ndarray) else x[()] if issubclass(kind, np.generic) else to_torch(x)  # type: ignore[arg-type]
