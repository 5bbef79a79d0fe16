"""Emulates how the matrix units (tensor cores) of GPUs add up a product. docs/gpus.md has the rule and its sources.

One step adds a block of products to the accumulator. A chain is a run of steps into one accumulator. To promote is to
end a chain, add its sum to an ordinary f32 total, and start a new one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelTypeError, FuelValueError, error_prefix
from fuelcpu._core.interop import as_array
from fuelcpu.check._arguments import is_float, on_host
from fuelcpu.ops._runner import Call, Planner, run
from fuelcpu.ops._spec import Spec

PROMOTED_TERMS = 128
"""cuBLAS starts a new chain of fp8 steps after this many, unless it is asked for fast accumulation."""

_SPLIT_TILE = 128
_EXACT_WINDOW = 48
_LEAST_EXPONENTS = {"f16": -14, "f8e4m3": -6, "f8e5m2": -14}


class Unit(NamedTuple):
    """The arithmetic of one GPU's matrix unit, for one input dtype. The fields are passed to C by name."""

    block: int
    """How many products one step adds to the accumulator."""
    window: int = _EXACT_WINDOW
    """How many bits each term keeps, below the step's largest exponent."""
    kept: int = 23
    """How many fraction bits the sum keeps."""
    least_top_exponent: int = -300
    """The lowest exponent that a step's terms are aligned to."""
    rounds: bool = False
    """Whether the sum is rounded to nearest. Otherwise it is truncated toward zero."""
    sum_least_exponent: int = -126

    @property
    def has_short_accumulator(self) -> bool:
        """Whether the accumulator keeps fewer fraction bits than f32, as for fp8 on Ada and Hopper."""
        return self.kept < 23

    def into_f16(self) -> "Unit":
        """Returns this unit with an f16 accumulator."""
        return self._replace(kept=10, rounds=True, sum_least_exponent=_LEAST_EXPONENTS["f16"])


def _by_type(half: Unit, tf32: Unit | None = None, fp8: Unit | None = None) -> dict[str, Unit]:
    units = {"f16": half, "bf16": half, "f32": tf32, "f8e4m3": fp8, "f8e5m2": fp8}
    return {name: unit for name, unit in units.items() if unit}


_AMPERE, _HOPPER = (Unit(8, 24, 23, -132), Unit(4, 24, 23, -132)), (Unit(16, 25, 23, -133), Unit(8, 25, 23, -133))
EMULATED = {
    "v100": {"f16": Unit(4, 23)},
    "a100": _by_type(*_AMPERE),
    "ada": _by_type(*_AMPERE, Unit(16, 13, 13)),
    "h100": _by_type(*_HOPPER, Unit(32, 13, 13)),
    "b200": _by_type(*_HOPPER, Unit(32, 25)),
}
"""The units that are emulated bit for bit, by GPU and input dtype."""
UNITS = EMULATED | {
    "mi250": _by_type(Unit(4, rounds=True)),
    "mi300": _by_type(*(Unit(block, 24, rounds=True) for block in (8, 4, 16))),
}
"""All known units. Those of AMD give errors of the right size, but not the hardware's exact bits."""

PLAIN_LOOP = Unit(1, rounds=True)
"""No matrix unit at all: fused multiply-adds in f32, one after another."""


@Planner("a b c")
def _product(a: Spec, b: Spec, c: Spec, unit: Any, types: Any, promote_every: int | None, splits: int) -> Call:
    matrices, m, k = a.shape
    split_terms = _SPLIT_TILE * max(math.ceil(k / (_SPLIT_TILE * splits)), 1)
    fields = dict(zip(Unit._fields, unit, strict=True)) | {"matrices": matrices, "m": m, "n": b.shape[2], "k": k}
    fields |= {
        f"{name}_least_exponent": _LEAST_EXPONENTS.get(kind, -126) for name, kind in zip("ab", types, strict=True)
    }
    fields |= {"split_terms": split_terms, "chain_terms": min(promote_every or split_terms, split_terms)}
    return Call(routines.MATRIX_UNIT, fields, c.shape, c.dtype)


def as_tf32(x: Array, nearest: bool = False) -> Array:
    """Zeroes the last 13 bits of each f32, which a matrix unit ignores. With `nearest` it rounds, as a kernel may."""
    bits = x.astype(np.float32).view(np.uint32) + np.uint32(nearest << 12)
    return np.where(np.isnan(x), np.float32(np.nan), (bits & np.uint32(0xFFFFE000)).view(np.float32))


def product_on(unit: Unit, a: Array, b: Array, c: Any = 0, promote_every: int | None = None, splits: int = 1) -> Array:
    """Returns c + a @ b in f32, summed as `unit` does. Both a and b have at least two axes."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape, types = (*batch, a.shape[-2], b.shape[-1]), (short_name(a.dtype), short_name(b.dtype))
    c = np.broadcast_to(c, shape)
    if math.prod(b.shape[:-2]) == 1:  # All the rows make one product, and b is not repeated.
        rows, batch = math.prod(shape[:-1]), ()
        a, b, c = a.reshape(rows, a.shape[-1]), b.reshape(b.shape[-2:]), c.reshape(rows, shape[-1])
    whole = (np.ascontiguousarray(np.broadcast_to(x, batch + x.shape[-2:]), np.float32) for x in (a, b, c))
    stacks = (x.reshape(math.prod(batch), *x.shape[-2:]) for x in whole)
    return run(_product, ((*unit,), types, promote_every, splits), None, *stacks).reshape(shape)


def _unit_for(gpu: str, a: Array, b: Array, accumulator: str) -> Unit:
    units, types = EMULATED[scalars.one_of("gpu", gpu, EMULATED)], [short_name(x.dtype) for x in (a, b)]
    for name, kind in zip("ab", types, strict=True):
        if kind not in units:
            raise FuelTypeError(f"{name} has dtype {kind}, expected one that the {gpu} multiplies: {', '.join(units)}")
    if a.dtype != b.dtype and (a.itemsize, b.itemsize) != (1, 1):
        raise FuelTypeError(f"b has dtype {types[1]}, expected a's {types[0]}. Only the two fp8 types mix")
    unit = units[types[0]]
    if accumulator == "f32":
        return unit
    if types[0] in ("bf16", "f32"):
        raise FuelTypeError(f"a has dtype {types[0]}, expected f16 or fp8 with an f16 accumulator")
    least_top = unit.least_top_exponent if unit.has_short_accumulator else 4 - unit.window
    return unit.into_f16()._replace(least_top_exponent=least_top)


def _addend(c: Any, a: Array, b: Array) -> Array:
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise FuelValueError(f"a has shape {a.shape} and b {b.shape}, expected [..., m, k] and [..., k, n]")
    addend = as_array("c", on_host("c", 0.0 if c is None else c))
    if not is_float(addend):
        raise FuelTypeError(f"c has dtype {short_name(addend.dtype)}, expected a float")
    try:
        return np.broadcast_to(addend, (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))
    except ValueError:
        raise FuelValueError(
            f"a, b and c have shapes {a.shape}, {b.shape} and {addend.shape}, which do not broadcast"
        ) from None


def emulate_matmul(
    a: Any, b: Any, c: Any = None, gpu: str = "h100", accumulator: str = "f32", promote_every: int | None = None,
    split_k: int = 1,
) -> Array:  # fmt: skip
    """Computes c + a @ b on the CPU, with exactly the bits that a GPU's matrix unit (tensor core) gives.

    `a` is `[..., m, k]` and `b` is `[..., k, n]`, in f16, bf16, fp8 or f32. Operands in f32 are read as TF32. `gpu` is
    "v100", "a100", "ada", "h100" or "b200", and `accumulator` is "f32" or "f16".

    The accumulator starts from `c`. With `promote_every`, a new accumulator starts after that many terms. With
    `split_k`, the k axis is split into that many runs of whole 128-wide tiles, each with its own accumulator. With
    either option, the partial sums are added in f32 and the result is f32. Otherwise it has the accumulator's type.
    """
    with error_prefix("emulate_matmul"), np.errstate(over="ignore", invalid="ignore"):
        a, b = (as_array(name, on_host(name, x)) for name, x in (("a", a), ("b", b)))
        unit = _unit_for(gpu, a, b, scalars.one_of("accumulator", accumulator, ("f32", "f16")))
        held, splits = np.float16 if accumulator == "f16" else np.float32, scalars.integer("split_k", split_k, 1)
        if promote_every is not None:
            promote_every = scalars.integer("promote_every", promote_every, 1)
        addend, pair = _addend(c, a, b).astype(held), [as_tf32(x) if x.itemsize == 4 else x for x in (a, b)]
        result = product_on(unit, pair[0], pair[1], addend, promote_every, splits)
        return result if promote_every or splits > 1 else result.astype(held, copy=False)
