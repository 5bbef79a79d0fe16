"""Finds the Python objects that a function can reach."""

import array
import collections
import functools
import io
import mmap
import operator
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import CpuStorageBytes, QuantizedWeight
from fuelcpu.graph._code_names import names_in
from fuelcpu.graph._trees import ATOMS

MISSING = object()

# What code that is not read may follow: PyTorch's modules, the standard wrappers, and an Event.
_ALWAYS = {"__wrapped__", "forward", "training", "func", "_flag"}
_MODULE_PARTS = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_COMPUTED_NAME = {"getattr", "attrgetter", "methodcaller"}
_ANY_NAME = {"getattr", "setattr", "vars", "__dict__", "attrgetter", "asdict", "astuple", "replace", "deepcopy"}
_INERT = {"__dict__", "__weakref__", "__doc__", "__module__", "__annotations__", "__slots__", "__dataclass_fields__"}
_HEAP_TYPE = 1 << 9


class Site(NamedTuple):
    """Places that hold objects: all the items of a container, or some `names` of a dict, a class or attributes."""

    holder: Any
    names: tuple[str, ...] | None = None

    @property
    def mapping(self) -> Any:
        """None if the names are attributes."""
        return (
            self.holder if type(self.holder) is dict else vars(self.holder) if isinstance(self.holder, type) else None
        )

    def contents(self) -> dict[Any, Any]:
        if self.names is None:
            return dict(self.holder if hasattr(self.holder, "keys") else enumerate(self.holder))
        get = functools.partial(getattr, self.holder) if self.mapping is None else self.mapping.get
        return {name: get(name, MISSING) for name in self.names}

    def put(self, key: Any, value: Any) -> None:
        by_item = self.names is None or type(self.holder) is dict
        if value is MISSING:
            (operator.delitem if by_item else delattr)(self.holder, key)
        else:
            setter: Any = setattr if isinstance(self.holder, type | threading.local) else object.__setattr__
            (operator.setitem if by_item else setter)(self.holder, key, value)

    def restore(self, contents: dict[Any, Any]) -> None:
        now = self.contents()
        changed = [key for key in now | contents if now.get(key, MISSING) is not contents.get(key, MISSING)]
        if changed and self.names is None and not hasattr(self.holder, "keys"):
            self.holder.clear()
            (getattr(self.holder, "extend", None) or self.holder.update)(contents.values())
        else:
            for key in changed:
                self.put(key, contents.get(key, MISSING))


def _package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _is_standard(module: Any) -> bool:
    return module != "builtins" and _package(module) in sys.stdlib_module_names


@functools.lru_cache(1024)
def _is_library(module: str) -> bool:
    """Its code is not read: it is Python's, ours, or installed code that does not use us."""
    names = getattr(sys.modules.get(module), "__dict__", {})
    if _is_standard(module) or _package(module) == "fuelcpu":
        return True
    sources = (
        x.__name__ if isinstance(x, types.ModuleType) else getattr(x, "__module__", "")
        for x in names.values()
        if isinstance(x, types.ModuleType | types.FunctionType | type)
    )
    return "-packages" in str(names.get("__file__")) and "fuelcpu" not in map(_package, sources)


def is_generator(x: Any) -> bool:
    """Of random numbers."""
    packages = {(base.__module__ or "").rpartition("._")[0] or base.__module__ for base in type(x).__mro__}
    is_torchs = type(x).__name__ == "Generator" and "torch" in packages
    return is_torchs or hasattr(type(x), "getrandbits") or any(str(x).startswith("numpy.random") for x in packages)


class Walk:
    """Follows closures, globals, containers, and the attributes whose names occur in the code that it meets."""

    def __init__(self, roots: Iterable[Any], names: Iterable[str] = (), follows_logs: bool = False) -> None:
        self.roots, self.names, self._follows_logs, count = list(roots), {*_ALWAYS, *names}, follows_logs, 0
        while count != (count := len(self.names)):
            self.children: dict[int, list[Any]] = {}
            self.sites: list[Site] = []
            self.logs: list[Site] = []
            """What the code only appends to or counts in."""
            self.sized: list[Any] = []
            self.arrays: list[Any] = []
            self.generators: list[Any] = []
            self._consumables: list[Any] = []
            pending = self.roots.copy()
            while pending:
                if type(x := pending.pop()) not in ATOMS and id(x) not in self.children:
                    self.children[id(x)] = found = [*self._parts(x)]
                    pending += found

    @property
    def consumable(self) -> Any:
        """An iterator or a queue, which a trace would use up. One that only a library's object holds is its own."""
        reached, pending = set(), self.roots.copy() if self._consumables else []
        while pending:
            if id(x := pending.pop()) not in reached:
                reached.add(id(x))
                if (
                    _is_standard(module := str(type(x).__module__))
                    or not _is_library(module)
                    or _package(module) == "fuelcpu"
                ):
                    pending += self.children.get(id(x), ())
        return next((x for x in self._consumables if id(x) in reached), None)

    def _watch(self, holder: Any, names: Iterable[str] | None = None) -> Iterable[Any]:
        site = Site(holder, None if names is None else tuple(names))
        if site.names != ():
            self.sites.append(site)
        values = site.contents().values()
        if names is not None:
            self.names.update([x.__name__ for x in values if type(x) is type])  # It may be called.
        return values

    def _log(self, holder: Any, names: Iterable[str]) -> Iterator[Any]:
        """Only a plain container or counter is a log. Anything else has code of its own behind `append` and `+=`."""
        for name in names:
            value = (site := Site(holder, (name,))).contents()[name]
            contains = type(value) in (list, collections.deque) or isinstance(value, dict)
            if self._follows_logs or not (contains or type(value) in ATOMS):
                self.names.add("append")
                yield from self._watch(holder, [name])
            else:
                self.logs += [site, Site(value)] if contains else [site]
                yield from (x for x in (Site(value).contents().values() if contains else ()) if type(x) is np.ndarray)

    def _named(self, holder: Any, held: Iterable[Any], every: bool = False) -> Iterable[Any]:
        values = self._watch(holder, [x for x in held if type(x) is str and (every or x in self.names)])
        if "getattr" in self.names:
            self.names.update(x for x in values if type(x) is str and x.isidentifier())
        return values

    def _parts(self, x: Any) -> Iterable[Any]:
        kind = type(x)
        if kind is weakref.ref:
            return [x()]
        if kind is np.ndarray and x.dtype == object:
            return self._watch(x.reshape(-1))
        if issubclass(kind, np.ndarray | bytearray | array.array | mmap.mmap | memoryview) or hasattr(kind, "data_ptr"):
            self.arrays.append(x)
        elif kind is types.FunctionType:
            return self._function_parts(x)
        elif issubclass(kind, type):
            return self._class_parts(x) if x.__flags__ & _HEAP_TYPE and not _is_library(str(x.__module__)) else ()
        elif issubclass(kind, types.ModuleType):
            return () if _is_library(x.__name__) else self._named(vars(x), vars(x))
        elif kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            return getattr(x, "__func__", None), x.__self__
        elif issubclass(kind, functools.partial | functools.partialmethod):
            return x.func, *x.args, *x.keywords.values()
        elif issubclass(kind, property | staticmethod | classmethod):
            return [getattr(x, name, None) for name in ("fget", "fset", "__func__")]
        elif _package(kind.__module__) == "fuelcpu":
            ours = x._parts if kind is QuantizedWeight else [x._allocation.data] if kind is CpuStorageBytes else []
            return *ours, getattr(x, "__wrapped__", None)
        elif is_generator(x):
            self.generators.append(x)
        else:
            return self._object_parts(x, kind)
        return ()

    def _function_parts(self, x: types.FunctionType) -> Iterator[Any]:
        module, logged, shared = str(x.__globals__.get("__name__")), frozenset[str](), x.__globals__
        if not _is_library(module) or (x is self.roots[0] and _package(module) != "fuelcpu"):
            used, logged, loaded, bound, strings = names_in(x.__code__)
            self.names |= used | strings
            present = {name for name in loaded | bound if name in shared}
            yield from self._log(shared, logged & present)
            yield from self._watch(shared, shared if "globals" in used else used & (present | bound))
            yield from (sys.modules[name] for name in used - present if name in sys.modules)
            yield from self._watch(x, ["__code__", "__defaults__", "__kwdefaults__"])
        elif _package(module) == "fuelcpu":
            return
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is empty.
                _ = cell.cell_contents
                yield from (self._log if name in logged else self._watch)(cell, ["cell_contents"])
        self.sized.append(vars(x))
        yield from self._named(vars(x), vars(x))

    def _class_parts(self, x: type) -> Iterator[Any]:
        special = (
            {name for name in vars(x) if name[:2] == "__"}
            - _INERT
            - ({"__init__"} if x.__name__ not in self.names else set())
        )
        self.sized.append(vars(x))
        every = not self.names.isdisjoint(_COMPUTED_NAME)
        yield from (
            *self._named(x, [name for name in vars(x) if name[:2] != "__"], every),
            *self._named(x, (vars(x).keys() & _INERT)),
            *self._watch(x, special),
            *x.__bases__,
        )

    def _object_parts(self, x: Any, kind: type) -> Iterator[Any]:
        if (hasattr(kind, "__next__") and not issubclass(kind, io.IOBase)) or hasattr(kind, "get_nowait"):
            self._consumables.append(x)
        if issubclass(kind, list | set | collections.deque | dict | types.MappingProxyType):
            self.sized.append(x)
            yield from self._watch(x)
        if issubclass(kind, tuple | frozenset | dict):
            yield from x
        yield kind
        # Code that is not read may use any attribute.
        is_plain = kind.__module__ in ("types", "argparse") or not _is_library(str(kind.__module__))
        every = not self.names.isdisjoint(_ANY_NAME) if is_plain else not _is_standard(kind.__module__)
        if issubclass(kind, collections.UserDict | collections.UserList | collections.ChainMap):
            every = True
        elif hasattr(kind, "named_parameters"):
            self.names.update(_MODULE_PARTS)
        elif is_plain and hasattr(kind, "__getattr__"):
            every = True
        if issubclass(kind, threading.local):
            yield from self._named(x, vars(x), every)
        elif kind.__dictoffset__:
            self.sized.append(vars(x))
            yield from self._named(vars(x), vars(x), every)
        for base in (base for base in kind.__mro__ if "__slots__" in vars(base)):
            yield from self._named(
                x, [n for n, y in vars(base).items() if type(y) is types.MemberDescriptorType], every
            )
