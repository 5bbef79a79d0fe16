"""From the command's FILE arguments to arrays of the types that the device worked in."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.array_files import Loaders, from_raw, open_arrays
from fuelcpu._core.dtypes import CASTABLE, NUMPY_NAMES, Array, as_dtype, short_name
from fuelcpu._core.errors import FuelValueError, blaming
from fuelcpu.check._arguments import is_float
from fuelcpu.ops._formulas import FORMULAS
from fuelcpu.ops._runner import INTEGRAL_OPERANDS

DTYPES = {*NUMPY_NAMES, *NUMPY_NAMES.values(), "bool"}
_ON_INTEGERS = {"matmul", "argmax", "argmin", *(formula.op.name for formula in FORMULAS.values() if formula.predicate)}
_INTEGRAL = {*INTEGRAL_OPERANDS, "packed"}
_KEPT_WIDE = {"absmax", "initial_state"}  # These are f32 beside narrow data.


class Found(NamedTuple):
    role: str
    """A parameter of the op, or "got"."""
    array: Array
    path: Path
    name: str = ""
    dtype: str | None = None
    """As given after the file's name."""
    raw: bool = False

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    @property
    def integral(self) -> bool:
        additive = self.role == "mask" and (self.array.itemsize == 2 or self.array.dtype.kind in "fV")
        return self.role in _INTEGRAL and not additive

    @property
    def follows_the_rest(self) -> bool:
        """Whether a dtype that is said of several arrays is meant for this one."""
        return not self.integral and self.role not in _KEPT_WIDE


def _split(argument: str) -> tuple[Path, list[str]]:
    name, tags = argument, list[str]()
    while not Path(name).exists() and ":" in name:
        name, _, tag = name.rpartition(":")
        tags.insert(0, tag)
    return Path(name), tags


def _chosen(loaders: Loaders, tags: list[str]) -> tuple[list[str], str | None]:
    """The arrays that the tags mean, and their dtype. A name may hold colons, or look like a dtype."""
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
    """The one array that the argument means. Given `names`, a file may hold several of those, beside any `results`."""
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
        return [one._replace(dtype=dtype) if one.follows_the_rest else one for one in found]


def _misfit(array: Array, dtype: str) -> str | None:
    """Says which value of a float array `dtype` cannot hold."""
    with np.errstate(all="ignore"):
        lost = (array.astype(np.float32, copy=False).astype(as_dtype(dtype)).astype(np.float32) != array) & ~np.isnan(
            array
        )
    if not lost.any():
        return None
    return f"it holds {short_name(array.dtype)} values such as {array.flat[lost.argmax()]!s}, which {dtype} cannot hold"


def _converts(array: Array, dtype: str | None) -> bool:
    return (
        is_float(array) and bool(dtype) and as_dtype(dtype) != array.dtype and short_name(as_dtype(dtype)) in CASTABLE
    )


def _converted(array: Array, dtype: str) -> Array:
    if misfit := _misfit(array, dtype):
        raise FuelValueError(
            f"{misfit}. Save them after rounding, or keep the type with FILE:{short_name(array.dtype)}"
        )
    return array.astype(np.float32, copy=False).astype(as_dtype(dtype))


def _is_bits(array: Array) -> bool:
    """NumPy saves bf16 and fp8 as void, and people often save them as integers."""
    return not is_float(array) and (array.dtype.kind == "V" or (array.dtype.kind in "iu" and array.itemsize <= 2))


def _typed(one: Found, op: str, default: str | None) -> Array:
    array, found, integral = one.array, one.array.dtype, one.integral
    if found.kind in "SUMm" or found.names:
        raise FuelValueError(f"it holds {found}, expected numbers")
    if one.dtype and _converts(array, one.dtype):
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


def _narrowed(files: list[Found], default: str) -> set[int]:
    """Which files hold `default` widened, as `.float().numpy()` saves it."""
    plain = [(at, x) for at, x in enumerate(files) if not x.dtype and x.follows_the_rest]
    wide = [
        (at, x) for at, x in plain if _converts(x.array, default) and x.array.itemsize >= as_dtype(default).itemsize
    ]
    misfits = {at for at, x in wide if _misfit(x.array, default)}
    # Beside raw bits, the dtype may be meant for those alone, as for a bf16 weight with f32 activations.
    if any(files[at].role != "got" for at in misfits) and any(x.raw or _is_bits(x.array) for _, x in plain):
        return set()
    # A result may really be wider, as a loss is.
    return {at for at, x in wide if x.role != "got" or at not in misfits}


def typed(files: list[Found], op: str, default: str | None) -> list[Array]:
    """`default` is what --dtype says."""
    narrowed, arrays = _narrowed(files, default) if default else set(), []
    for at, one in enumerate(files):
        with blaming(str(one)):
            arrays.append(_typed(one._replace(dtype=default) if at in narrowed else one, op, default))
    return arrays
