"""Loads the FILE arguments of `fuelcpu-check`, as arrays of the dtypes that the device worked in."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.array_files import Loaders, from_raw, open_arrays
from fuelcpu._core.dtypes import CASTABLE, NUMPY_NAMES, Array, as_dtype, short_name
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu.check._arguments import is_float
from fuelcpu.ops._formulas import FORMULAS
from fuelcpu.ops._runner import INTEGRAL_OPERANDS

DTYPES = {*NUMPY_NAMES, *NUMPY_NAMES.values(), "bool"}
_ON_INTEGERS = {"matmul", "argmax", "argmin", *(formula.op.name for formula in FORMULAS.values() if formula.predicate)}
_INTEGRAL = {*INTEGRAL_OPERANDS, "packed"}
_KEPT_WIDE = {"absmax", "initial_state"}  # These are f32 beside narrow data.


class Found(NamedTuple):
    """One array that was read from a file, before its dtype is settled."""

    role: str
    """A parameter of the op, or "got"."""
    array: Array
    path: Path
    name: str = ""
    dtype: str | None = None
    """The dtype that was given after the file's name, if any."""
    raw: bool = False

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    @property
    def integral(self) -> bool:
        """Whether the op expects integers or bools here."""
        additive = self.role == "mask" and (self.array.itemsize == 2 or self.array.dtype.kind in "fV")
        return self.role in _INTEGRAL and not additive

    @property
    def takes_shared_dtype(self) -> bool:
        """Whether a dtype that is given for several arrays at once applies to this one."""
        return not self.integral and self.role not in _KEPT_WIDE


def _split(argument: str) -> tuple[Path, list[str]]:
    """Splits FILE:TAG:TAG into the path and the tags. The path itself may hold colons."""
    name, tags = argument, list[str]()
    while not Path(name).exists() and ":" in name:
        name, _, tag = name.rpartition(":")
        tags.insert(0, tag)
    return Path(name), tags


def _chosen(loaders: Loaders, tags: list[str]) -> tuple[list[str], str | None]:
    """Returns the names of the arrays that the tags select, and the dtype among the tags.

    A name may hold colons, or look like a dtype.
    """
    if not loaders:
        raise FuelValueError("it holds no arrays")
    at = next((at for at in reversed(range(len(tags))) if tags[at].lower() in DTYPES), None)
    dtype, rest = (
        (None, tags) if at is None or ":".join(tags) in loaders else (tags[at].lower(), tags[:at] + tags[at + 1 :])
    )
    if rest and "" in loaders:
        raise FuelValueError(f"{rest[0]!r} follows the name of a .npy, expected only one of {', '.join(NUMPY_NAMES)}")
    return [scalars.one_of("the array's name", ":".join(rest), loaders)] if rest else list(loaders), dtype


def _raw(data: Array, role: str, path: Path, tags: list[str], default: str | None) -> Found:
    dtype = next((tag.lower() for tag in tags if tag.lower() in DTYPES), None)
    shapes = [tag.lower() for tag in tags if tag.lower() != dtype]
    if not (dtype or default) or len(shapes) != 1 or not re.fullmatch(r"\d+([x,]\d+)*", shapes[0]):
        raise FuelValueError(
            "it is no .npy, .npz or safetensors. For raw bytes, write FILE:DTYPE:SHAPE, as in x.bin:bf16:4x8"
        )
    array = from_raw(data, dtype or str(default), [*map(int, re.split("[x,]", shapes[0]))])
    return Found(role, array, path, dtype=dtype, raw=True)


def read(
    argument: str, role: str, default: str | None, names: Collection[str] = (), results: Iterable[Found] = ()
) -> list[Found]:
    """Loads the array that one FILE argument names, for the parameter `role`. `default` is the value of --dtype.

    If `names` is given, the file may instead hold several arrays with those names, beside any of the `results`.
    """
    path, tags = _split(argument)
    with open_arrays(path) as (kind, loaders):
        if not kind:
            return [_raw(loaders[""](), role, path, tags, default)]
        chosen, dtype = _chosen(loaders, tags)
        if len(chosen) == 1:
            return [Found(role, loaders[chosen[0]](), path, chosen[0], dtype)]
        if not set(chosen) & set(names):
            raise FuelValueError(f"it is ambiguous: it holds {chosen}. Name one, as in FILE:NAME")
        ignored = {"out", *(x.name for x in results if x.path.samefile(path))}
        if unknown := [name for name in chosen if name not in (*names, *ignored)]:
            raise FuelValueError(
                f"it holds {', '.join(unknown)}, which the op does not take, expected names out of {', '.join(names)}. "
                "Rename or remove that, or give each input as NAME=FILE:NAME"
            )
        found = [Found(name, loaders[name](), path, name) for name in chosen if name in names]
        return [one._replace(dtype=dtype) if one.takes_shared_dtype else one for one in found]


def _unrepresentable(array: Array, dtype: str) -> str | None:
    """Returns a message about a value of the float array that `dtype` cannot hold, or None if all fit."""
    with np.errstate(all="ignore"):
        lost = (array.astype(np.float32, copy=False).astype(as_dtype(dtype)).astype(np.float32) != array) & ~np.isnan(
            array
        )
    if not lost.any():
        return None
    return f"it holds {short_name(array.dtype)} values such as {array.flat[lost.argmax()]!s}, which {dtype} cannot hold"


def _needs_conversion(array: Array, dtype: str | None) -> bool:
    return (
        is_float(array) and bool(dtype) and as_dtype(dtype) != array.dtype and short_name(as_dtype(dtype)) in CASTABLE
    )


def _converted(array: Array, dtype: str) -> Array:
    if misfit := _unrepresentable(array, dtype):
        raise FuelValueError(
            f"{misfit}. Save them after rounding, or keep the type with FILE:{short_name(array.dtype)}"
        )
    return array.astype(np.float32, copy=False).astype(as_dtype(dtype))


def _is_bits(array: Array) -> bool:
    """Whether the array may hold a float's raw bits.

    NumPy saves bf16 and fp8 as void, and people often save them as integers.
    """
    return not is_float(array) and (array.dtype.kind == "V" or (array.dtype.kind in "iu" and array.itemsize <= 2))


def _typed(one: Found, op: str, default: str | None) -> Array:
    """Returns one array in the dtype that is meant, by converting its values or by viewing its bits."""
    array, found, integral = one.array, one.array.dtype, one.integral
    if found.kind in "SUMm" or found.names:
        raise FuelValueError(f"it holds {found}, expected numbers")
    if one.dtype and _needs_conversion(array, one.dtype):
        return _converted(array, one.dtype)
    bits = _is_bits(array) and not one.raw
    void = bits and found.kind == "V"
    dtype = (
        one.dtype or (default if bits and not integral else None) or ("bf16" if void and found.itemsize == 2 else None)
    )
    if dtype and as_dtype(dtype) != found:
        if as_dtype(dtype).itemsize != found.itemsize or not (void or found.kind in "iu"):
            raise FuelValueError(f"it holds {short_name(found)}, expected {dtype} or its raw bits")
        return array.view(as_dtype(dtype))
    if bits and not dtype and (void or not (integral or op in _ON_INTEGERS)):
        choices = "bf16 or f16" if found.itemsize == 2 else "f8e4m3 or f8e5m2"
        raise FuelValueError(
            f"it holds {found}, which is ambiguous. Say whether that is {choices}, with --dtype or FILE:DTYPE"
        )
    return array


def _saved_widened(files: list[Found], default: str) -> set[int]:
    """Returns the indices of the files that hold `default` values in a wider type, as `.float().numpy()` saves them."""
    plain = [(at, x) for at, x in enumerate(files) if not x.dtype and x.takes_shared_dtype]
    wide = [
        (at, x)
        for at, x in plain
        if _needs_conversion(x.array, default) and x.array.itemsize >= as_dtype(default).itemsize
    ]
    misfits = {at for at, x in wide if _unrepresentable(x.array, default)}
    # Beside raw bits, the dtype may be meant for those alone, as for a bf16 weight with f32 activations.
    if any(files[at].role != "got" for at in misfits) and any(x.raw or _is_bits(x.array) for _, x in plain):
        return set()
    # A result may really be wider, as a loss is.
    return {at for at, x in wide if x.role != "got" or at not in misfits}


def typed(files: list[Found], op: str, default: str | None) -> list[Array]:
    """Returns each file's array in the dtype that the device used. `default` is the value of --dtype."""
    narrowed, arrays = _saved_widened(files, default) if default else set(), []
    for at, one in enumerate(files):
        with error_prefix(str(one)):
            arrays.append(_typed(one._replace(dtype=default) if at in narrowed else one, op, default))
    return arrays
