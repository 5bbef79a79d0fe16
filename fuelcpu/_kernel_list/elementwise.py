"""Elementwise formulas and casts."""

from typing import NamedTuple

from fuelcpu._dtype_names import CASTABLE, ITEM_BYTES
from fuelcpu._geometry import Fields, ranked
from fuelcpu._kernel_list.entry import Flag, Operands, kernel, keys, per_element


class Formula(NamedTuple):
    """`formula_<name>` in kernels/elementwise/formulas.h."""

    name: str
    inputs: int
    cycles: int  # per vector, roughly; up to 2, the 16-bit types get loops of their own
    max_ulp: float
    flops: int = 1
    predicate: bool = False


FORMULAS = [
    Formula("add", 2, 1, 0.5),
    Formula("mul", 2, 1, 0.5),
    Formula("silu", 1, 10, 3, flops=10),
    Formula("silu_mul", 2, 10, 4, flops=11),
]


def _list(formula: Formula) -> None:
    inputs = ["input"] if formula.inputs == 1 else ["lhs", "rhs"]

    def preset(call: Operands) -> Fields:
        dtype = call.dtypes[0]
        count = call.elements(next(iter(call.buffers)), ITEM_BYTES[dtype])
        return {"formula": f"formula_{formula.name}", "dtype": dtype, "input_dtypes": [dtype] * 2, **ranked([count])}

    details = {"flops": per_element(formula.flops), "max_ulp": formula.max_ulp}
    kernel(formula.name, "map", " ".join([*inputs, "out"]), keys("T " * (formula.inputs + 1)), **details)(preset)


for _formula in FORMULAS:
    _list(_formula)


@kernel(
    "cast",
    "cast",
    "input out",
    tuple((source, target) for source in CASTABLE for target in CASTABLE if source != target),
    name="cast_{0}_to_{1}",
    moves_bytes=True,
    max_ulp=0.5,
    notes="fp8 targets saturate",
)
def _cast(call: Operands, *, saturate: Flag = True) -> Fields:
    source, target = call.dtypes
    return {"from": source, "to": target, "count": call.elements("input", ITEM_BYTES[source]), "saturate": saturate}
