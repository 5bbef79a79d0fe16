"""The command's files: programs as bytes, hex or text, and images of the memories."""

import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.array_files import open_arrays
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu.pool._assembly import assemble
from fuelcpu.pool._engine import Engine
from fuelcpu.pool._memory import PARTITIONS, REGISTERS, memories

_IMAGE_VERSION = 1


def _from_hex(text: str) -> bytes:
    words = [
        (number, word)
        for number, line in enumerate(io.StringIO(text.lower(), None), 1)
        for word in line.partition("#")[0].replace("_", "").replace(",", " ").split()
    ]
    # Only in a list of bytes is it clear how many zeros 0x1 has dropped.
    of_bytes = all(len(word.removeprefix("0x")) <= 2 for _, word in words)
    program = ""
    for number, word in words:
        digits = word[2:].zfill(2 * of_bytes) if word.startswith("0x") and word != "0x" else word
        if stray := re.search("[^0-9a-f]", digits):
            found = "a byte that is not UTF-8" if stray[0] == "\ufffd" else repr(stray[0])
            raise FuelValueError(
                f"line {number} holds {found}, expected hex digits. For the readable form, use asm first"
            )
        # What is too long for a number is a stream of digits, which may be wrapped at any column.
        if len(digits) % 2 and not len(program) % 2 and (len(digits) < 16 or digits != word):
            raise FuelValueError(f"line {number}: {word} has an odd number of hex digits, expected two for each byte")
        program += digits
    if len(program) % 2:
        raise FuelValueError(f"the text holds {len(program)} hex digits, expected an even number")
    return bytes.fromhex(program)


def read_program(data: bytes, readable: bool) -> bytes:
    """Reads a program from assembly text if `readable`, and otherwise from binary or hex."""
    # The syntax is ASCII, so a comment may be in any code page.
    text = data.decode(json.detect_encoding(data), "replace")
    if re.search(r"[\x00-\x08\x0e-\x19]", text):  # A bundle's second byte is 0x10.
        if readable:
            raise FuelValueError("it is binary, expected text")
        return data
    if not (program := assemble(text) if readable else _from_hex(text)):
        raise FuelValueError("it is empty, expected at least one bundle")
    return program


def load_image(engine: Engine, path: Path) -> None:
    with open_arrays(path) as (kind, loaders):
        if kind not in (".npz", ".safetensors"):
            raise FuelValueError("it is not a readable .npz, expected one from numpy.savez")
        known = [*memories(engine.arch), "registers", "format_version"]
        arrays = {scalars.one_of("an array's name", name, known): load() for name, load in loaders.items()}
        scalars.one_of("format_version", arrays.pop("format_version", _IMAGE_VERSION), [_IMAGE_VERSION])
        registers = scalars.sizes("registers", arrays.pop("registers", []))
        if len(registers) > REGISTERS or max(registers, default=0) >= 2**32:
            raise FuelValueError(f"registers is {list(registers)}, expected at most {REGISTERS} words of 32 bits")
        engine.registers[: len(registers)] = registers
        for name, array in arrays.items():
            with error_prefix(name):
                if array.dtype.kind in "SU":
                    raise FuelValueError("it holds text, expected numbers")
                engine.write(name, 0, 0, array)


def save_image(engine: Engine, path: Path) -> None:
    arrays: dict[str, Any] = {
        name: engine.read(name, 0, 0, (PARTITIONS, memory.usable), "u8")
        for name, memory in memories(engine.arch).items()
    }
    with path.open("wb") as file:
        np.savez_compressed(
            file, format_version=_IMAGE_VERSION, registers=np.array(engine.registers, np.uint32), **arrays
        )
