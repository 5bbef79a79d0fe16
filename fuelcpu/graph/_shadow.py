"""Copies of a function and its objects, which lead to other arrays in place of its state."""

import copy
import functools
from collections.abc import Callable, Collection
from contextlib import suppress
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fuelcpu import to_torch
from fuelcpu._core.dtypes import Array
from fuelcpu._core.interop import as_view
from fuelcpu._core.native import span_of
from fuelcpu.graph._ir import form_of
from fuelcpu.graph._memory import Memory, memory_of
from fuelcpu.graph._traced import Traced
from fuelcpu.graph._walk import Site, Walk

_MOST_POISONED_BYTES = 256 << 20


def poison(scale: float, array: Array) -> None:
    """Large and varied values, which change any sum or extreme that NumPy takes of them, and most comparisons."""
    values = 100 + np.arange(1021) * 7 % 23
    with np.errstate(all="ignore"):
        pattern = (values * scale if "float" in array.dtype.name or scale == scale else values % 2).astype(array.dtype)
    if array.flags.c_contiguous and array.size > len(pattern):
        flat = array.reshape(-1)[: _MOST_POISONED_BYTES // array.itemsize]
        whole = len(flat) // len(pattern) * len(pattern)
        flat[:whole].reshape(-1, len(pattern))[:], flat[whole:] = pattern, pattern[: len(flat) - whole]
    else:
        array[...] = np.resize(pattern, array.shape)


class _Watched(np.ndarray):
    """Notes the arithmetic that NumPy does on it and on its views, and the elements that are taken from it."""

    reads: list[bool]

    def __array_finalize__(self, source: Any) -> None:
        self.reads = getattr(source, "reads", [])

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if Traced in map(type, inputs):
            return NotImplemented
        self.reads.append(True)
        options |= {"out": tuple(map(np.asarray, options["out"]))} if "out" in options else {}
        return getattr(ufunc, method)(*(np.asarray(x) if type(x) is _Watched else x for x in inputs), **options)

    def __getitem__(self, index: Any) -> Any:
        if type(part := super().__getitem__(index)) is not _Watched:
            self.reads.append(True)
        return part


def _rebuilt(x: Any, get: Callable[[Any], Any]) -> Any:
    """A shallow copy, with `get` applied to its parts."""
    if isinstance(x, FunctionType):
        cells = [
            c if get(part := getattr(c, "cell_contents", None)) is part else CellType(get(part))
            for c in x.__closure__ or ()
        ]
        new: Any = FunctionType(
            x.__code__, {k: get(v) for k, v in x.__globals__.items()}, None, get(x.__defaults__), tuple(cells)
        )
        new.__kwdefaults__ = get(x.__kwdefaults__)
    elif isinstance(x, MethodType):
        return MethodType(get(x.__func__), get(x.__self__))
    elif isinstance(x, functools.partial):
        return functools.partial(get(x.func), *map(get, x.args), **{k: get(v) for k, v in x.keywords.items()})
    elif isinstance(x, tuple):
        return tuple.__new__(type(x), map(get, x))
    elif isinstance(x, type):
        changed = {k: get(v) for base in reversed(x.__mro__) for k, v in vars(base).items() if get(v) is not v}
        return type(x)(x.__name__, (x,), {"__slots__": (), **changed})
    elif hasattr(x, "__del__"):
        return x
    else:
        new = ModuleType(x.__name__) if isinstance(x, ModuleType) else copy.copy(x)
        sites = [Site(new)] * hasattr(new, "append") if not isinstance(new, dict) else [Site(new)]
        for site in [*sites, Site(new, tuple(getattr(x, "__slots__", ())))]:
            for key, value in site.contents().items():
                if get(value) is not value:
                    site.put(key, get(value))
        if get(type(x)) is not type(x):
            object.__setattr__(new, "__class__", get(type(x)))
    if hasattr(x, "__dict__"):
        vars(new).update({k: get(v) for k, v in vars(x).items()})
    return new


class Shadow:
    def __init__(self, walk: Walk, state: Collection[Memory], scale: float) -> None:
        self._walk, self._made = walk, dict[int, Any]()
        self.doubles: dict[Memory, Memory] = {}
        self.reads: list[bool] = []
        for x in walk.arrays:
            if hasattr(x, "__dlpack__") and getattr(x, "is_cpu", True) and (memory := memory_of(x)) in state:
                if not (double := self.doubles.get(memory)):
                    double = self.doubles[memory] = memory_of(np.zeros(len(memory.data), np.uint8))
                    double.changing = True
                array = as_view("state", x)
                address = double.address + span_of(array)[0] - memory.address
                poison(scale, view := form_of(array.shape, array.dtype, array.strides).at(address, double.owner))
                (watched := view.view(_Watched)).reads = self.reads
                self._made[id(x)] = watched if isinstance(x, np.ndarray) else to_torch(view)

    def swap(self, x: Any) -> Any:
        made = self._made
        if id(x) not in made:
            made[id(x)] = x
            if sum(self.swap(part) is not part for part in self._walk.children.get(id(x), ())):
                with suppress(Exception):  # What cannot be copied goes unexamined.
                    made[id(x)] = _rebuilt(x, lambda part: made.get(id(part), part))
        return made[id(x)]
