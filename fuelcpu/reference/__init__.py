"""Every op in plain float64, with the signatures of `fuelcpu.ops` and none of its code.

Results are float64, or the op's own integer or bool type. The functions assume valid arguments.
"""

import typing as _typing

from fuelcpu.reference import _attention, _common, _conv, _elementwise, _move, _products, _reduce, _rows, _scan  # noqa: F401

if _typing.TYPE_CHECKING:
    from fuelcpu.reference._attention import *
    from fuelcpu.reference._conv import *
    from fuelcpu.reference._elementwise import *
    from fuelcpu.reference._move import *
    from fuelcpu.reference._products import *
    from fuelcpu.reference._reduce import *
    from fuelcpu.reference._rows import *
    from fuelcpu.reference._scan import *
else:
    __all__ = sorted(_common.OPS)
    globals().update(_common.OPS)
