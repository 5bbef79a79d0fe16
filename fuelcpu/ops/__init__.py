"""Kernels on arrays: NumPy's, ml_dtypes', and any CPU tensor that speaks DLPack. See docs/ops.md."""

import typing as _typing
from importlib import import_module as _import_module

from fuelcpu.ops._registry import LOADED as _LOADED

if _typing.TYPE_CHECKING:
    from fuelcpu.ops._attention import *
    from fuelcpu.ops._channels import *
    from fuelcpu.ops._choice import *
    from fuelcpu.ops._conv import *
    from fuelcpu.ops._elementwise import *
    from fuelcpu.ops._fill import *
    from fuelcpu.ops._index import *
    from fuelcpu.ops._logic import *
    from fuelcpu.ops._move import *
    from fuelcpu.ops._packed import *
    from fuelcpu.ops._products import *
    from fuelcpu.ops._quantize import *
    from fuelcpu.ops._reduce import *
    from fuelcpu.ops._resample import *
    from fuelcpu.ops._rows import *
    from fuelcpu.ops._scan import *
else:
    # The commonest come first, so that few programs pay for all.
    _FAMILIES = (
        "elementwise", "move", "packed", "products", "rows", "reduce", "attention", "quantize", "index", "fill", "conv",
        "logic", "choice", "channels", "resample", "scan",
    )  # fmt: skip

    def __getattr__(name: str) -> _typing.Any:
        """Loads families until one has the op."""
        if name == "__all__" or not name.startswith("_"):
            for family in _FAMILIES:
                found = vars(_import_module(f"{__name__}._{family}"))
                globals().update({op: found[op] for op in (found.keys() & _LOADED.keys()) - globals().keys()})
                if name in globals():
                    return globals()[name]
        if name == "__all__":
            return globals().setdefault(name, sorted(_LOADED))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
