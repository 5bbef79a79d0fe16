"""The loops that measure a machine's limits. They have no public name and no dispatch key."""

from fuelcpu._core import routines
from fuelcpu._core.geometry import Fields
from fuelcpu.dispatch._kernels.entry import Operands, Size, kernel


@kernel("probe", routines.PROBE, "data out", (), name=None)
def _probe(call: Operands, parts: Size, part_bytes: Size, rounds: Size) -> Fields:
    integers = call.dtype == "i8"
    sizes = {"parts": parts, "part_bytes": part_bytes, "rounds": rounds}
    return {"dtype": "f32" if integers else call.dtype, "integers": integers, **sizes}
