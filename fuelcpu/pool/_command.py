"""Disassembles, assembles, checks and runs programs of batch-norm bundles."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from fuelcpu._core.cli import Parser
from fuelcpu._core.errors import error_prefix
from fuelcpu.pool._assembly import disassemble
from fuelcpu.pool._bundles import decode, split
from fuelcpu.pool._engine import Engine
from fuelcpu.pool._fields import BundleError
from fuelcpu.pool._files import load_image, read_program, save_image
from fuelcpu.pool._rules import validate

_FORMAT_VERSION = 1


def _errors_in(program: bytes, arch: int | None) -> list[BundleError]:
    """Lists the program's errors at level `arch`. If `arch` is None, only decoding errors are listed."""
    errors = []
    for index, raw in enumerate(split(program)):
        try:
            validate(raw, arch) if arch else decode(raw)
        except BundleError as error:
            errors.append(error.at(index))
    return errors


def _execute(program: bytes, args: argparse.Namespace) -> list[BundleError]:
    engine = Engine(args.arch)
    if args.memory:
        load_image(engine, args.memory)
    try:
        engine.run(program)
    except BundleError as error:
        return [error]
    if args.out:
        save_image(engine, args.out)
    return []


def _command(args: argparse.Namespace) -> int:
    data = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
    with error_prefix("standard input" if args.file == "-" else args.file):
        program = read_program(data, readable=args.action == "asm")
    bundles, errors, text = split(program), [], ""
    if args.action == "asm":
        text = "".join(f"{raw.hex(' ', -4)}\n" for raw in bundles)
    elif args.action == "disasm":
        text, errors = disassemble(program), _errors_in(program, None)
    else:
        errors = _errors_in(program, args.arch) if args.action == "check" else _execute(program, args)
    if args.out and args.action in ("asm", "disasm"):
        args.out.write_bytes(program if args.action == "asm" and args.out.suffix.lower() != ".hex" else text.encode())
    if args.json:
        found = [{"index": e.index, "rule": e.rule, "field": e.field, "message": str(e)} for e in errors]
        print(
            json.dumps(
                {
                    "format_version": _FORMAT_VERSION,
                    "bundles": len(bundles),
                    "lines": text.splitlines(),
                    "errors": found,
                }
            )
        )
    else:
        summary = {
            "check": f"{len(bundles)} bundles are valid at level {args.arch}\n",
            "run": f"ran {len(bundles)} bundles\n",
        }
        print(summary.get(args.action, "") * (not errors) or text * (not args.out), end="")
        for error in errors:
            print(error, file=sys.stderr)
    return int(bool(errors))


def main(arguments: Sequence[str] | None = None) -> int:
    """The `fuelcpu-pool` command."""
    parser = Parser("fuelcpu-pool", __doc__)
    parser.add_argument("action", choices=["disasm", "asm", "check", "run"])
    parser.add_argument("file", help="a binary or hex program, or for asm its text; - is standard input")
    parser.add_argument("--arch", type=int, default=30, choices=[20, 30, 40, 50])
    parser.add_argument(
        "--memory", type=Path, metavar="IMAGE.npz", help="for run: arrays named sbuf, psum and registers"
    )
    parser.add_argument(
        "-o", "--out", type=Path, help="the text, the program (hex if it ends in .hex), or the last image"
    )
    return parser.run(_command, arguments)
