"""Keeps pickles loadable when code moves: new pickles name public modules, and old private names are forwarded."""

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
"""Maps each moved module that pickles of version 0.1.0 name to the module that now has its contents."""


def publish(module: str, names: Iterable[str]) -> None:
    """Sets `__module__` to `module` on the named functions and classes of that module, and on the classes' methods."""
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
    """Installs the finder for `MOVED`. It goes last, so it never hides a module that exists."""
    sys.meta_path.append(_MovedModules())
