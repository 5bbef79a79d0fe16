"""Says whether a device's result for one op is right.

A FILE is a .npy, .npz or safetensors. After it may come, each behind a colon: the name of one of its arrays, the dtype
that its bits or values have, and for raw bytes a shape. So: x.npy, w.safetensors:lm.weight, x.npy:bf16, x.bin:f16:4x8.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fuelcpu._core import scalars
from fuelcpu._core.cli import Parser
from fuelcpu._core.errors import FuelError, FuelValueError
from fuelcpu.check._files import DTYPES, Found, read, typed
from fuelcpu.check._judge.compare import compare
from fuelcpu.check._rules.arithmetic import PROFILES
from fuelcpu.ops._registry import OPS

_LONGEST_SETTING = 64


def _parse_setting(text: str) -> Any:
    """Reads the VALUE of `--set NAME=VALUE` as a JSON or Python literal, a list or a float, or else as text."""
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


def _inputs(op: str, args: argparse.Namespace, results: list[Found]) -> list[Found]:
    """Loads the input files, and assigns each array to one of the op's parameters."""
    names = list(OPS[op].roles)
    if "arrays" in names:
        return [one for argument in args.inputs for one in read(argument, "arrays", args.dtype)]
    found: dict[str, Found] = {}
    for at, argument in enumerate(args.inputs):
        role, named, source = argument.partition("=")
        if named and role.isidentifier() and (role in names or not Path(argument.partition(":")[0]).exists()):
            arrays = read(source, scalars.one_of(f"the name in {argument}", role, names), args.dtype)
        elif at >= len(names):
            raise FuelValueError(f"{argument} is input {at + 1}, expected at most {len(names)}")
        else:
            arrays = read(argument, names[at], args.dtype, () if at else names, results)
        for one in arrays:
            if (first := found.setdefault(one.role, one)) is not one:
                raise FuelValueError(f"{one.role} is given as both {first} and {one}")
    return list(found.values())


def _command(args: argparse.Namespace) -> int:
    op = scalars.one_of("the op", args.op, sorted(OPS))
    names, given = list(OPS[op].parameters), dict[str, Any]()
    results = [one for argument in args.got for one in read(argument, "got", args.dtype)]
    files = []
    for one in _inputs(op, args, results):
        if OPS[op].roles[one.role] not in (None, "position"):
            files.append(one)
        elif one.array.size <= _LONGEST_SETTING:
            given[one.role] = one.array.tolist()
        else:
            raise FuelValueError(f"{one} is in the place of {one.role}, which is no array. Give it as NAME=FILE")
    files += results
    for one, array in zip(files, typed(files, op, args.dtype), strict=True):
        given[one.role] = [*given.get(one.role, []), array] if one.role in ("arrays", "got") else array
    for name, equals, text in (setting.partition("=") for setting in args.set):
        if not equals or name not in names:
            raise FuelValueError(f"--set {name} is not NAME=VALUE, with a name out of {', '.join(names)}")
        given[name] = _parse_setting(text)
    try:
        report = compare(op, tuple(given.pop("got")), profile=args.profile, **given)
    except FuelError as error:
        blamed = [f"{one.role} is {one}" for one in files if re.search(rf"\b{one.role}\S* (has|is|holds) ", str(error))]
        raise FuelValueError("; ".join([str(error), *blamed])) from None
    for path in args.save:
        report.save(path)
    print(report.to_json() if args.json else report)
    return int(not report)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `fuelcpu-check` command, and returns its exit status."""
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
        choices=sorted(DTYPES),
        metavar="DTYPE",
        help="the true dtype, such as bf16, of arrays that were saved as raw bits or as wider floats",
    )
    parser.add_argument("--save", action="append", default=[], metavar="REPORT", help="a .html or .json to write")
    return parser.run(_command, arguments)
