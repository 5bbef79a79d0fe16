"""The module names that pickles hold: public ones in new pickles, and private ones that have moved in old pickles."""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

MOVED = {
    "fuelcpu._conv_geometry": "fuelcpu._core.conv_geometry",
    "fuelcpu._interop": "fuelcpu._core.interop",
    "fuelcpu._layout": "fuelcpu._core.layout",
    **{f"fuelcpu.check._{name}": "fuelcpu.check" for name in ("arithmetic", "compare", "function")},
    "fuelcpu.graph._ir": "fuelcpu.graph",
}
"""From a module that pickles of version 0.1.0 name to the one that has its functions and classes today."""


def publish(module: str, names: Iterable[str]) -> None:
    """Makes `module` the `__module__` of its functions and classes with these names, and of those classes' methods."""
    for value in (getattr(sys.modules[module], name) for name in names):
        if isinstance(value, type | FunctionType):
            for member in vars(value).values() if isinstance(value, type) else ():
                if isinstance(member, FunctionType) and member.__module__ == value.__module__:
                    member.__module__ = module
            value.__module__ = module


class _MovedModules:
    """Imports each name in `MOVED` as an empty module that forwards to the new one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: getattr(import_module(MOVED[module.__name__]), name)


def forward_moved_modules() -> None:
    """The finder goes last, so it never hides a module that exists."""
    sys.meta_path.append(_MovedModules())
