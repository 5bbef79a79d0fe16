"""A plain float64 NumPy version of every op, with the signatures of `fuelcpu.ops` and none of its code.

Results are float64, or the op's own integer or bool type. The functions assume valid arguments.
"""

import typing as _typing

from fuelcpu.reference import (  # noqa: F401
    _attention,
    _bags,
    _channels,
    _choice,
    _common,
    _conv,
    _elementwise,
    _move,
    _products,
    _recurrent,
    _reduce,
    _resample,
    _rows,
    _scan,
    _volumes,
)

if _typing.TYPE_CHECKING:
    from fuelcpu.reference._attention import *
    from fuelcpu.reference._bags import *
    from fuelcpu.reference._channels import *
    from fuelcpu.reference._choice import *
    from fuelcpu.reference._conv import *
    from fuelcpu.reference._elementwise import *
    from fuelcpu.reference._move import *
    from fuelcpu.reference._products import *
    from fuelcpu.reference._recurrent import *
    from fuelcpu.reference._reduce import *
    from fuelcpu.reference._resample import *
    from fuelcpu.reference._rows import *
    from fuelcpu.reference._scan import *
    from fuelcpu.reference._volumes import *
else:
    __all__ = sorted(_common.OPS)
    globals().update(_common.OPS)
