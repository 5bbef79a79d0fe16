"""Disassembles, assembles, checks and runs programs of batch-norm bundles."""

import argparse
import codecs
import json
import re
import sys
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.cli import Parser
from fuelcpu._core.errors import FuelValueError, blaming
from fuelcpu.pool._assembly import assemble, disassemble
from fuelcpu.pool._bundles import decode, split
from fuelcpu.pool._engine import Engine
from fuelcpu.pool._fields import BundleError
from fuelcpu.pool._memory import PARTITIONS, REGISTERS, memories
from fuelcpu.pool._rules import validate

_FORMAT_VERSION = 1


def _as_text(data: bytes) -> str | None:
    """None for binary data. A bundle's second byte is a control character, so it never passes for text."""
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if re.search(r"[\x00-\x08\x0e-\x1f]", text) else text


def _program_in(data: bytes) -> bytes:
    if (text := _as_text(data)) is None:
        return data
    digits = re.sub(r"#[^\r\n]*|\b0x|[\s,_]", "", text, flags=re.IGNORECASE)
    if stray := re.search("[^0-9a-fA-F]", digits):
        raise FuelValueError(f"the text holds {stray[0]!r}, expected hex digits. For the readable form, use asm first")
    if len(digits) % 2:
        raise FuelValueError(f"the text holds {len(digits)} hex digits, expected an even number")
    return bytes.fromhex(digits)


def _load_image(engine: Engine, path: Path) -> None:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as file:
            arrays = {name: np.asarray(file[name]) for name in file}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FuelValueError(f"it is not a readable .npz of plain arrays: {error}") from None
    scalars.one_of("format_version", arrays.pop("format_version", _FORMAT_VERSION), [_FORMAT_VERSION])
    registers = scalars.sizes("registers", arrays.pop("registers", []))
    if len(registers) > REGISTERS or max(registers, default=0) >= 2**32:
        raise FuelValueError(f"registers is {list(registers)}, expected at most {REGISTERS} words of 32 bits")
    engine.registers[: len(registers)] = registers
    for name, array in arrays.items():
        engine.write(name, 0, 0, array)


def _save_image(engine: Engine, path: Path) -> None:
    arrays: dict[str, Any] = {
        name: engine.read(name, 0, 0, (PARTITIONS, memory.usable), "u8")
        for name, memory in memories(engine.arch).items()
    }
    with path.open("wb") as file:
        np.savez_compressed(
            file, format_version=_FORMAT_VERSION, registers=np.array(engine.registers, np.uint32), **arrays
        )


def _errors_in(program: bytes, arch: int | None) -> list[BundleError]:
    """With no `arch`, only what cannot be decoded."""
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
        with blaming(str(args.memory)):
            _load_image(engine, args.memory)
    try:
        engine.run(program)
    except BundleError as error:
        return [error]
    if args.out:
        _save_image(engine, args.out)
    return []


def _command(args: argparse.Namespace) -> int:
    data = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
    with blaming(args.file):
        if args.action != "asm":
            program = _program_in(data)
        elif (source := _as_text(data)) is None:
            raise FuelValueError("it is binary, expected text")
        else:
            program = assemble(source)
    bundles, errors, text = split(program), [], ""
    if args.action == "asm":
        text = "".join(f"{raw.hex(' ', -4)}\n" for raw in bundles)
    elif args.action == "disasm":
        text, errors = disassemble(program), _errors_in(program, None)
    else:
        errors = _errors_in(program, args.arch) if args.action == "check" else _execute(program, args)
    if args.out and args.action in ("asm", "disasm"):
        args.out.write_bytes(program if args.action == "asm" and args.out.suffix != ".hex" else text.encode())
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
