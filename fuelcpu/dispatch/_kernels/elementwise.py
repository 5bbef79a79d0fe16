"""Elementwise formulas and casts."""

from functools import partial
from itertools import permutations
from typing import Annotated, Any

from fuelcpu._core import routines
from fuelcpu._core.dtypes import CASTABLE, INTEGERS, ITEM_BYTES
from fuelcpu._core.geometry import Fields, ranked
from fuelcpu.dispatch._kernels.entry import (
    Flag,
    Int32,
    Operands,
    Real,
    Size,
    kernel,
    keys,
    per_element,
    with_parameters,
)
from fuelcpu.ops._fill import COUNTING_TYPES, arange_fields
from fuelcpu.ops._formulas import FORMULAS, Formula

# Checked where it is used, since the dtype says what it may be.
Number = Annotated[Any, lambda name, value: value, "float"]


def _map_fields(formula: Formula, dtype: str, shape: list[int], *values: Any) -> Fields:
    return {"call": formula.fields(dtype, [dtype] * 2, *values), **ranked(shape)}


def _details(formula: Formula) -> dict[str, Any]:
    return {"flops": per_element(formula.flops), "max_ulp": formula.max_ulp, "notes": formula.notes}


def _register_formula(formula: Formula) -> None:
    parameters = {
        "exp" if kind is int else name: Int32 if kind is int else Real for name, kind in formula.scalar_types.items()
    }

    def flat(call: Operands, **params: Any) -> Fields:
        count = call.elements(next(iter(call.buffers)), ITEM_BYTES[call.dtypes[0]])
        return _map_fields(formula, call.dtypes[0], [count], *(params[name] for name in parameters))

    name, inputs = formula.name, formula.buffers or ("input" if formula.inputs == 1 else "lhs rhs")
    listed: Any = partial(kernel, **_details(formula))
    preset = with_parameters(flat, parameters)
    pattern, spelling = (
        "T " * formula.inputs + ("u8" if formula.predicate else "T"),
        "{op}_{0}" + "_u8" * formula.predicate,
    )
    listed(
        name, routines.MAP, f"{inputs} out", keys(pattern), keys(pattern, INTEGERS * formula.integers), name=spelling
    )(preset)
    if formula.inputs == 1 and formula.in_place and not formula.predicate:
        op = "inplace_affine" if name == "affine" else f"{name}_inplace"
        listed(op, routines.MAP, "out", keys("T T"), name=f"{name}_inplace_{{0}}", slots="out out")(preset)


for _formula in FORMULAS.values():
    if _formula.op.name != "bias_gelu":
        _register_formula(_formula)


@kernel(
    "cast",
    routines.CAST,
    "input out",
    tuple(permutations(CASTABLE, 2)),
    tuple(key for key in permutations(CASTABLE + INTEGERS, 2) if not set(key) <= set(CASTABLE)),
    name="cast_{0}_to_{1}",
    max_ulp=0.5,
    notes="fp8 targets saturate",
)
def _cast(call: Operands, *, saturate: Flag = True) -> Fields:
    source, target = call.dtypes
    return {"from": source, "to": target, "count": call.elements("input", ITEM_BYTES[source]), "saturate": saturate}


@kernel("arange", routines.ARANGE, "out", keys("T T", COUNTING_TYPES), name=None, max_ulp=0.5)
def _arange(call: Operands, start: Number = 0, step: Number = 1) -> Fields:
    return arange_fields(call.dtype, call.elements("out", ITEM_BYTES[call.dtype]), start, step)


@kernel("bias_gelu", routines.MAP, "x bias out", keys("T T T"), name=None, **_details(FORMULAS["bias_gelu"]))
def _bias_gelu(call: Operands, outer_count: Size, last_dim: Size, *, exact: Flag = False) -> Fields:
    formula = FORMULAS["bias_gelu_erf" if exact else "bias_gelu"]
    return _map_fields(formula, call.dtype, [outer_count, last_dim]) | {"broadcast": [0, 0b01]}


for _op in ("and", "or", "xor", "not"):
    _inputs = "input" if _op == "not" else "lhs rhs"
    kernel(
        f"logical_{_op}",
        routines.LOGICAL,
        f"{_inputs} out",
        (("u8",) * (len(_inputs.split()) + 1),),
        name=None,
        max_ulp=0,
    )(with_parameters(partial(lambda op, call: {"op": op, **ranked([call.elements("out", 1)])}, _op), {}))


@kernel("where", routines.SELECT, "cond a b out", keys("u8 T T T"), name="where_{1}", max_ulp=0)
def _where(call: Operands) -> Fields:
    return {"item_bytes": ITEM_BYTES[call.dtype], **ranked([call.elements("cond", 1)])}
