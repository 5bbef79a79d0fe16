"""Turns a C formula in kernels/elementwise/formulas.h into an op, with the `@formula` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import FLOATS, NUMBERS, Array
from fuelcpu._core.errors import FuelError, prefix_error
from fuelcpu._core.geometry import Fields, ranked
from fuelcpu._core.routines import MAP
from fuelcpu.ops._registry import OPS, Function, OpDef, family
from fuelcpu.ops._runner import Call, Planner, as_operand, run
from fuelcpu.ops._samples import MATRIX, Sample
from fuelcpu.ops._spec import PYTHON_SCALARS, Spec, common_shape, integer_like, rounded
from fuelcpu.ops._tracing import tracers


class Formula(NamedTuple):
    """Describes the C function `formula_<name>`, which is what `op` computes when it is called with `options`."""

    name: str
    op: OpDef
    cycles: int  # per vector, roughly; up to 5, the 16-bit types get loops of their own
    max_ulp: float | None  # in f32 and f64
    flops: int = 1
    predicate: bool = False
    buffers: str = ""  # its byte kernel's inputs, if not the usual ones
    notes: str = ""
    in_place: bool = True  # whether it has such a byte kernel too, if it has one input
    integers: bool = False  # whether kernels/integers/map.c has it too
    options: Mapping[str, Any] = {}

    @property
    def inputs(self) -> int:
        return len(self.op.operands)

    @property
    def scalar_types(self) -> dict[str, type]:
        """The op's scalar options: up to two floats and an int, which C gets as `first`, `second` and `exponent`."""
        kinds = {float: float, float | None: float, int: int}
        return {name: kinds[p.annotation] for name, p in self.op.parameters.items() if p.annotation in kinds}

    def fields(self, dtype: str, input_dtypes: list[str], *values: Any) -> Fields:
        """Builds the C struct `fc_formula_call`."""
        given = [*zip(self.scalar_types.items(), values, strict=True)]
        reals = [scalars.real(name, value) for (name, kind), value in given if kind is float]
        exponent = sum(scalars.int32(name, value) for (name, kind), value in given if kind is int)
        dtypes = {"dtype": dtype, "input_dtypes": input_dtypes}
        return {"formula": f"formula_{self.name}", **dtypes, "scalars": reals, "exponent": exponent}


FORMULAS: dict[str, Formula] = {}


def plan_formula(inputs: tuple[Spec, ...], name: str, scalar_at: int | None, *values: Any, **more: int) -> Call:
    chosen, like, shape = FORMULAS[name], inputs[scalar_at == 0], common_shape(*inputs)
    dtype = (like.number_tag if chosen.predicate else like.tag)(NUMBERS if chosen.integers else FLOATS)
    if scalar_at is None:
        inputs[-1].expect_dtype_of(like)
    call = chosen.fields(dtype, [x.number_tag(NUMBERS) for x in inputs], *values) | more
    fields = {"call": call, "broadcast": [x.broadcast_to(shape) for x in inputs], **ranked(shape)}
    fields["from_bool"] = like.dtype == np.bool_
    return Call(MAP, fields, shape, np.dtype(bool) if chosen.predicate else like.dtype)


@functools.cache
def planner(names: str) -> Planner:
    count = len(names.split())
    return Planner(names)(lambda *given: plan_formula(given[:count], *given[count:]))


_X, _A_B = planner("x"), planner("a b")


def unary(name: str, x: Any, out: Any, *values: Any) -> Array:
    return run(_X, (name, None, *values), out, x)


def binary(name: str, a: Any, b: Any, out: Any, plan: Planner = _A_B, *values: Any) -> Array:
    if type(a) not in PYTHON_SCALARS and type(b) not in PYTHON_SCALARS:
        return run(plan, (name, None, *values), out, a, b)
    # A Python scalar is taken at the working precision of the other operand.
    operands, at = [a, b], int(type(b) in PYTHON_SCALARS)
    operands[1 - at] = other = as_operand(plan.names[1 - at], operands[1 - at])
    if other.dtype.kind in "iub" and FORMULAS[name].integers:
        operands[at] = integer_like(plan.names[at], operands[at], other.dtype)
        return run(plan, (name, at, *values), out, *operands)
    working = np.float64 if other.itemsize == 8 else np.float32
    small = -1e38 < operands[at] < 1e38
    operands[at] = (
        np.array(operands[at], working) if small else rounded(scalars.real(plan.names[at], operands[at]), working)
    )
    return run(plan, (name, at, *values), out, *operands)


def _default_body(name: str, declared: Callable[..., Any]) -> Any:
    def of_one(x: Any, *, out: Any = None) -> Array:
        return unary(name, x, out)

    def of_two(a: Any, b: Any, *, out: Any = None) -> Array:
        return binary(name, a, b, out)

    return functools.wraps(declared)(of_one if "x" in declared.__annotations__ else of_two)


def _with_fast_path(name: str, public: Any) -> Any:
    """Adds a fast path that skips the general wrapper and the body, which take a quarter of a small call's time."""
    options = (name, None)

    def of_one(x: Any, *, out: Any = None) -> Any:
        if tracers:
            return public(x) if out is None else public(x, out=out)
        try:
            return run(_X, options, out, x)
        except FuelError as error:
            prefix_error(public.__name__, error)
            raise

    def of_two(a: Any, b: Any, *, out: Any = None) -> Any:
        if tracers or type(a) in PYTHON_SCALARS or type(b) in PYTHON_SCALARS:
            return public(a, b) if out is None else public(a, b, out=out)
        try:
            return run(_A_B, options, out, a, b)
        except FuelError as error:
            prefix_error(public.__name__, error)
            raise

    return functools.wraps(public)(of_one if "x" in public.__annotations__ else of_two)


def formula(
    cycles: int,
    max_ulp: float | None,
    *samples: Sample,
    also: tuple[str, int, dict[str, Any]] | None = None,
    **fields: Any,
) -> Callable[[Function], Function]:
    """Returns a decorator that defines an elementwise op. An op that takes only `x`, or `a` and `b`, needs no body.

    `fields` are those of `Formula` and `OpDef`. `also` is the name, cycles and options of a second formula.
    """

    def define(declared: Function) -> Function:
        own = {key: fields.pop(key) for key in fields.keys() & Formula._fields}
        name = fields.get("key", declared.__name__)
        variants = [Sample(MATRIX), Sample(MATRIX, *also[2].values(), keys=also[0], **also[2])] if also else []
        op = family("elementwise", elementwise=True, exact=max_ulp == 0)(*(samples or variants), **fields)
        has_body = bool(declared.__code__.co_names)
        public: Function = op(declared) if has_body else _with_fast_path(name, op(_default_body(name, declared)))
        FORMULAS[name] = first = Formula(name, OPS[declared.__name__], cycles, max_ulp, **own)
        if also:
            FORMULAS[also[0]] = first._replace(name=also[0], cycles=also[1], options=also[2])
        return public

    return define
