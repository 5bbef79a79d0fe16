"""Kernels on arrays: NumPy arrays, including ml_dtypes' types, and any CPU tensor that supports DLPack.

Most ops return a new array, or write into `out` and return that. The "working type" of a float type is the one that its
arithmetic is done in: f64 for f64, and otherwise f32. The "narrow" types are bf16, f16 and fp8. See docs/ops.md.
"""

import sys as _sys
import typing as _typing

from fuelcpu._core.pickled_names import publish as _publish
from fuelcpu.ops import (  # noqa: F401
    _attention,
    _bags,
    _bits,
    _channels,
    _choice,
    _conv,
    _elementwise,
    _fill,
    _index,
    _logic,
    _move,
    _packed,
    _products,
    _quantize,
    _recurrent,
    _reduce,
    _registry,
    _resample,
    _rows,
    _scan,
    _volumes,
)  # fmt: skip

if _typing.TYPE_CHECKING:
    from fuelcpu.ops._attention import *
    from fuelcpu.ops._bags import *
    from fuelcpu.ops._bits import *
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
    from fuelcpu.ops._recurrent import *
    from fuelcpu.ops._reduce import *
    from fuelcpu.ops._resample import *
    from fuelcpu.ops._rows import *
    from fuelcpu.ops._scan import *
    from fuelcpu.ops._volumes import *
else:
    __all__ = sorted(_registry.OPS)
    globals().update({name: getattr(_sys.modules[op.body.__module__], name) for name, op in _registry.OPS.items()})
    _publish(__name__, __all__)
