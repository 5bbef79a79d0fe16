"""Says whether a device's result for one op is right.

A FILE is a .npy, .npz or safetensors. After it may come, each behind a colon: the name of one of its arrays, a dtype to
read its bits as, and for raw bytes a shape. So: x.npy, w.safetensors:layer.weight, x.npy:bf16, x.bin:f16:4x8.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fuelcpu._core import scalars
from fuelcpu._core.cli import Parser
from fuelcpu._core.dtypes import NUMPY_NAMES, Array, as_dtype, short_name
from fuelcpu._core.errors import FuelValueError, blaming
from fuelcpu.check._arithmetic import PROFILES
from fuelcpu.check._compare import compare
from fuelcpu.check._files import from_raw, read_arrays
from fuelcpu.ops._formulas import FORMULAS
from fuelcpu.ops._registry import OPS
from fuelcpu.ops._runner import INTEGRAL_OPERANDS

_DTYPES = {*NUMPY_NAMES, *NUMPY_NAMES.values(), "bool"}
_ON_INTEGERS = {"matmul", "argmax", "argmin", *(formula.op.name for formula in FORMULAS.values() if formula.predicate)}


def _typed(array: Array, dtype: str | None, default: str | None, may_be_integers: bool) -> Array:
    """NumPy saves bf16 and fp8 as void, and people often save them as integers."""
    array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
    found = array.dtype
    void = found.kind == "V" and "float" not in found.name
    bits = void or (found.kind in "iu" and found.itemsize <= 2)
    dtype = dtype or (default if bits else None) or ("bf16" if void and found.itemsize == 2 else None)
    if dtype and as_dtype(dtype) != found:
        if as_dtype(dtype).itemsize != found.itemsize or not (void or found.kind in "iu"):
            raise FuelValueError(f"it holds {short_name(found)}, expected {dtype} or its raw bits")
        return array.view(as_dtype(dtype))
    if bits and not dtype and (void or not may_be_integers):
        choices = "bf16 or f16" if found.itemsize == 2 else "f8e4m3 or f8e5m2"
        raise FuelValueError(
            f"it holds {found}, which is ambiguous. Say whether that is {choices}, with --dtype or FILE:DTYPE"
        )
    return array


def _read(argument: str, role: str, args: argparse.Namespace) -> dict[str, Array]:
    """The one array that the argument means, under `role`, or several under their own names."""
    name, tags = argument, list[str]()
    while not Path(name).exists() and ":" in name:
        name, _, tag = name.rpartition(":")
        tags.append(tag)
    dtype = next((tag.lower() for tag in tags if tag.lower() in _DTYPES), None)
    sizes = next((tag for tag in tags if re.fullmatch(r"\d+([x,]\d+)*", tag)), None)
    with blaming(name):
        arrays = read_arrays(Path(name))
        if isinstance(arrays, bytes):
            return {role: from_raw(arrays, dtype or args.dtype, sizes and [*map(int, re.split("[x,]", sizes))] or None)}  # noqa: RUF021
        for key in (tag for tag in tags if tag.lower() != dtype):
            arrays = {key: arrays[scalars.one_of("the array's name", key, arrays)]}
        arrays = {role: next(iter(arrays.values()))} if len(arrays) == 1 else arrays
        integral = {key: key in INTEGRAL_OPERANDS or key == "packed" for key in arrays}
        return {
            key: _typed(x, dtype, None if integral[key] else args.dtype, integral[key] or args.op in _ON_INTEGERS)
            for key, x in arrays.items()
        }


def _one(argument: str, role: str, args: argparse.Namespace) -> Array:
    if list(arrays := _read(argument, role, args)) != [role]:
        raise FuelValueError(f"{argument} is ambiguous: it holds {list(arrays)}. Name one, as in FILE:NAME")
    return arrays[role]


def _option(text: str) -> Any:
    words = re.sub(r"(?i)\b(true|false|none|null)\b", lambda word: word[0].lower().replace("none", "null"), text)
    for attempt in (words.replace("(", "[").replace(")", "]"), f"[{words}]" * ("," in words)):
        try:
            return json.loads(attempt)
        except ValueError:
            pass
    try:
        return float(text)
    except ValueError:
        return text


def _command(args: argparse.Namespace) -> int:
    op = scalars.one_of("the op", args.op, sorted(OPS))
    names, given = list(OPS[op].parameters), dict[str, Any]()
    for at, argument in enumerate(args.inputs):
        role, named, source = argument.partition("=")
        if OPS[op].roles.get("arrays"):
            given.setdefault("arrays", []).append(_one(argument, "x", args))
        elif named and role in names:
            given[role] = _one(source, role, args)
        elif at >= len(names):
            raise FuelValueError(f"got {len(args.inputs)} inputs, expected at most {len(names)}")
        elif len(args.inputs) == 1 and (arrays := _read(argument, names[0], args)).keys() & names:
            given |= {name: x for name, x in arrays.items() if name in names and name != "out"}
        else:
            given[names[at]] = _one(argument, names[at], args)
    for name, equals, text in (setting.partition("=") for setting in args.set):
        if not equals or name not in names:
            raise FuelValueError(f"--set {name} is not NAME=VALUE, with a name out of {', '.join(names)}")
        given[name] = _option(text)
    report = compare(op, tuple(_one(file, "got", args) for file in args.got), profile=args.profile, **given)
    for path in args.save:
        report.save(path)
    print(report.to_json() if args.json else report)
    return int(not report)


def main(arguments: Sequence[str] | None = None) -> int:
    """The `fuelcpu-check` command."""
    parser = Parser(
        "fuelcpu-check", __doc__, epilog="The exit status is 0 for a pass, and 1 for a fail or an inconclusive check."
    )
    parser.add_argument("op", help="a name in fuelcpu.ops")
    parser.add_argument(
        "inputs", nargs="+", metavar="FILE", help="in the op's order, as NAME=FILE, or one file of named arrays"
    )
    parser.add_argument(
        "--got", action="append", required=True, metavar="FILE", help="the result; repeat it for several"
    )
    parser.add_argument("--profile", choices=PROFILES, default="ieee")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="a keyword, such as causal=true"
    )
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=sorted(_DTYPES),
        metavar="DTYPE",
        help="of all void, raw and small integer data",
    )
    parser.add_argument("--save", action="append", default=[], metavar="REPORT", help="a .html or .json to write")
    return parser.run(_command, arguments)
