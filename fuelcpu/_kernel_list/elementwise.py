"""Elementwise formulas and casts."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from fuelcpu._dtype_names import CASTABLE, COMPARISONS, ITEM_BYTES
from fuelcpu._geometry import Fields, ranked
from fuelcpu._kernel_list.entry import Flag, Int32, Operands, Real, Size, kernel, keys, per_element


def _no_scalars(call: Operands) -> Fields:
    return {}


def _affine(call: Operands, mul: Real, add: Real) -> Fields:
    return {"scalars": [mul, add]}


def _clamp(call: Operands, min: Real, max: Real) -> Fields:
    return {"scalars": [min, max]}


def _powi(call: Operands, exp: Int32) -> Fields:
    return {"exponent": exp}


class Formula(NamedTuple):
    """`formula_<name>` in kernels/elementwise/formulas.h."""

    name: str
    inputs: int
    cycles: int  # per vector, roughly; up to 5, the 16-bit types get loops of their own
    max_ulp: float | None  # in f32 and f64
    flops: int = 1
    predicate: bool = False
    scalars: Callable[..., Fields] = _no_scalars
    buffers: str = ""  # the inputs' names, if not the usual ones
    notes: str = ""


_GELU_NOTE = "for x < 0, add 4 unit roundoffs of the working type times |x|"

FORMULAS = [
    *(Formula(name, 2, 1, 0.5) for name in ("add", "sub", "mul")),
    Formula("div", 2, 4, 0.5),
    Formula("pow", 2, 35, 4, flops=10),
    Formula("rem", 2, 8, 0.5),
    *(Formula(name, 2, 1, 0) for name in ("maximum", "minimum")),
    *(Formula(name, 2, 3, 0) for name in ("maximum_propagate", "minimum_propagate")),
    *(Formula(name, 2, 2, 0, predicate=True) for name in COMPARISONS),
    *(Formula(name, 1, 1, 0) for name in ("neg", "abs", "relu")),
    *(Formula(name, 1, 3, 0) for name in ("step", "sign", "floor", "ceil", "round")),
    Formula("sqr", 1, 1, 0.5),
    Formula("sqrt", 1, 5, 0.5),
    Formula("recip", 1, 4, 0.5),
    Formula("rsqrt", 1, 9, 1.5),
    Formula("exp", 1, 6, 3, flops=10),
    Formula("log", 1, 8, 3, flops=10),
    Formula("sin", 1, 7, 3, flops=10),
    Formula("cos", 1, 7, 3, flops=10),
    Formula("tanh", 1, 12, 3, flops=10),
    Formula("erf", 1, 14, 3, flops=10),
    Formula("sigmoid", 1, 8, 3, flops=10),
    Formula("silu", 1, 8, 3, flops=10),
    Formula("gelu", 1, 10, 3, flops=10, notes=_GELU_NOTE),
    Formula("gelu_erf", 1, 14, 3, flops=10, notes=_GELU_NOTE),
    Formula("softplus", 1, 18, 3, flops=10),
    Formula("affine", 1, 1, None, flops=2, scalars=_affine),
    Formula("clamp", 1, 1, 0, flops=2, scalars=_clamp),
    Formula("powi", 1, 4, None, flops=2, scalars=_powi),
    Formula("powi_backward", 2, 5, None, flops=2, scalars=_powi, buffers="x upstream"),
    Formula("relu_backward", 2, 1, 0, buffers="y upstream"),
    Formula("silu_mul", 2, 9, 4, flops=11, buffers="gate up"),
    Formula("bias_gelu", 2, 10, None, flops=11),
    Formula("bias_gelu_erf", 2, 14, None, flops=11),
]


def _list(formula: Formula) -> None:
    @wraps(formula.scalars)
    def preset(call: Operands, **params: Any) -> Fields:
        dtype = call.dtypes[0]
        count = call.elements(next(iter(call.buffers)), ITEM_BYTES[dtype])
        fields = {"formula": f"formula_{formula.name}", "dtype": dtype, "input_dtypes": [dtype] * 2}
        return fields | ranked([count]) | formula.scalars(call, **params)

    name, inputs = formula.name, formula.buffers or ("input" if formula.inputs == 1 else "lhs rhs")
    details = {"flops": per_element(formula.flops), "max_ulp": formula.max_ulp, "notes": formula.notes}
    if formula.predicate:
        kernel(name, "map", f"{inputs} out", keys("T T u8"), name="{op}_{0}_u8", **details)(preset)
    elif not name.startswith("bias_"):
        kernel(name, "map", f"{inputs} out", keys("T " * (formula.inputs + 1)), **details)(preset)
    if formula.inputs == 1 and name not in ("step", "softplus"):
        op = "inplace_affine" if name == "affine" else f"{name}_inplace"
        kernel(op, "map", "out", keys("T T"), name=f"{name}_inplace_{{0}}", slots="out out", **details)(preset)


for _formula in FORMULAS:
    _list(_formula)


@kernel(
    "cast",
    "cast",
    "input out",
    tuple((source, target) for source in CASTABLE for target in CASTABLE if source != target),
    name="cast_{0}_to_{1}",
    works_in="f32",
    max_ulp=0.5,
    notes="fp8 targets saturate",
)
def _cast(call: Operands, *, saturate: Flag = True) -> Fields:
    source, target = call.dtypes
    return {"from": source, "to": target, "count": call.elements("input", ITEM_BYTES[source]), "saturate": saturate}


@kernel("bias_gelu", "map", "x bias out", keys("T T T"), name=None, flops=per_element(11), notes=_GELU_NOTE)
def _bias_gelu(call: Operands, outer_count: Size, last_dim: Size, *, exact: Flag = False) -> Fields:
    formula = "formula_bias_gelu_erf" if exact else "formula_bias_gelu"
    fields = {"formula": formula, "dtype": call.dtype, "input_dtypes": [call.dtype] * 2, "broadcast": [0, 0b01]}
    return fields | ranked([outer_count, last_dim])


@kernel(
    "where",
    "select",
    "cond a b out",
    keys("u8 T T T"),
    works_in="f32",
    name="where_{1}",
    flops=per_element(1),
    max_ulp=0,
)
def _where(call: Operands) -> Fields:
    return {"item_bytes": ITEM_BYTES[call.dtype], **ranked([call.elements("cond", 1)])}
