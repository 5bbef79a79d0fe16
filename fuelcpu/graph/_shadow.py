"""Copies of a function and its objects, which lead to other arrays in place of its state."""

import copy
import functools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fuelcpu import to_torch
from fuelcpu._core.dtypes import Array
from fuelcpu._core.interop import as_array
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


def _rebuilt(x: Any, get: Callable[[Any], Any], register: Callable[[Any], Any]) -> Any:
    """A shallow copy, with `get` applied to its parts. It is registered before that, so that cycles lead to it."""
    if isinstance(x, FunctionType):
        cells = [CellType() for _ in x.__closure__ or ()]
        new: Any = register(FunctionType(x.__code__, shared := dict(x.__globals__), None, None, tuple(cells)))
        for cell, old in zip(cells, x.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is empty.
                cell.cell_contents = get(old.cell_contents)
        shared |= {k: get(v) for k, v in shared.items()}
        new.__defaults__, new.__kwdefaults__ = get(x.__defaults__), get(x.__kwdefaults__)
    elif isinstance(x, MethodType):
        return MethodType(get(x.__func__), get(x.__self__))
    elif isinstance(x, functools.partial):
        return functools.partial(get(x.func), *map(get, x.args), **{k: get(v) for k, v in x.keywords.items()})
    elif isinstance(x, tuple):
        return tuple.__new__(type(x), map(get, x))
    elif isinstance(x, weakref.ref):
        return weakref.ref(get(x()))
    elif isinstance(x, type):
        changed = {k: get(v) for base in reversed(x.__mro__) for k, v in vars(base).items() if get(v) is not v}
        return type(x)(x.__name__, (x,), {"__slots__": (), **changed})
    else:
        kind = type(x)
        if hasattr(kind, "__del__"):  # The copy must not release what the original holds.
            new = object.__new__(kind := type(kind)(kind.__name__, (kind,), {"__del__": lambda _: None}))
        else:
            new = ModuleType(x.__name__) if isinstance(x, ModuleType) else copy.copy(x)
        if new is x:  # It is its own copy, as a function under `lru_cache` is, so it goes unexamined.
            return x
        register(new)
        sites = [Site(new)] * isinstance(new, list | dict | deque)
        for site in [*sites, Site(new, tuple(getattr(x, "__slots__", ())))]:
            for key, value in site.contents().items():
                if get(value) is not value:
                    site.put(key, get(value))
        if get(kind) is not kind:
            object.__setattr__(new, "__class__", get(kind))
    if hasattr(x, "__dict__"):
        vars(new).update({k: get(v) for k, v in vars(x).items()})
    return new


class Shadow:
    def __init__(self, walk: Walk, state: Collection[Memory], scale: float) -> None:
        self._walk, self._made = walk, dict[int, Any]()
        self.doubles: dict[Memory, Memory] = {}
        self.reads: list[bool] = []
        for x in walk.arrays:
            dense = getattr(x, "is_cpu", True) and str(getattr(x, "layout", "strided")).endswith("strided")
            if hasattr(x, "__dlpack__") and dense and (memory := memory_of(x)) in state:
                if not (double := self.doubles.get(memory)):
                    double = self.doubles[memory] = memory_of(np.zeros(len(memory.data), np.uint8))
                    double.changing = True
                array = as_array("state", x)
                address = double.address + span_of(array)[0] - memory.address
                poison(scale, view := form_of(array.shape, array.dtype, array.strides).at(address, double.owner))
                (watched := view.view(_Watched)).reads = self.reads
                self._made[id(x)] = watched if isinstance(x, np.ndarray) else to_torch(view)
        holders = defaultdict(list)
        for holder, parts in walk.children.items():
            for part in parts:
                holders[id(part)].append(holder)
        self._leads_to_state, pending = set[int](), [*self._made]
        while pending:
            if (at := pending.pop()) not in self._leads_to_state:
                self._leads_to_state.add(at)
                pending += holders[at]

    def swap(self, x: Any) -> Any:
        made = self._made
        if id(x) in self._leads_to_state and id(x) not in made:
            if isinstance(x, type):
                made[id(x)] = x

            def register(new: Any) -> Any:
                made[id(x)] = new
                return new

            try:
                register(_rebuilt(x, self.swap, register))
            except Exception:  # What cannot be copied goes unexamined.
                register(x)
        return made.get(id(x), x)
