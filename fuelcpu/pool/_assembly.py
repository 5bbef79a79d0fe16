"""The text form of a program: a line for each bundle, with its name and then `field=value`."""

import io
import re
import struct
from dataclasses import MISSING, fields

from fuelcpu._core.errors import FuelError, FuelValueError
from fuelcpu.pool._bundles import OPCODES, Bundle, decode, places, split
from fuelcpu.pool._fields import BundleError, Integer

_KINDS = {kind.__name__.lower(): kind for kind in OPCODES.values()}
_RESERVED = Integer(0, 512)


def field_texts(bundle: Bundle) -> dict[str, str]:
    """Formats a bundle's fields by name, leaving out those that have their default values."""
    texts = {}
    for item in fields(bundle):
        place = places(type(bundle)).get(item.name, _RESERVED)
        text = place.show(getattr(bundle, item.name))
        if item.default is MISSING or text != place.show(item.default):
            texts[item.name] = text
    return texts


def disassemble(program: bytes) -> str:
    """Returns a program's text, which `assemble` turns back into the same bytes.

    Bytes that are not a bundle become a line of `raw` hex.
    """
    lines = []
    for raw in split(program):
        try:
            bundle = decode(raw)
            lines.append(
                " ".join([type(bundle).__name__, *(f"{name}={text}" for name, text in field_texts(bundle).items())])
            )
        except BundleError:
            lines.append(f"raw {raw.hex()}")
    return "".join(f"{line}\n" for line in lines)


def _assemble_line(name: str, words: list[str]) -> bytes:
    if name == "raw":
        return bytes.fromhex("".join(words))
    if not (kind := _KINDS.get(name)):
        raise ValueError(f"{name!r} is no bundle, expected one of {', '.join(k.__name__ for k in _KINDS.values())}")
    known, values = places(kind) | {"reserved": _RESERVED}, {}
    for key, _, text in (word.partition("=") for word in words):
        if key not in known or key in values:
            raise ValueError(f"{key!r} is unknown or repeated, expected each of {', '.join(known)} at most once")
        try:
            values[key] = known[key].parse(text)
        except (ValueError, OverflowError, struct.error) as error:
            raise ValueError(f"{key} is {text!r}: {error}") from None
    if missing := [item.name for item in fields(kind) if item.default is MISSING and item.name not in values]:
        raise ValueError(f"{kind.__name__} lacks {', '.join(missing)}")
    return kind(**values).encode()


def assemble(text: str) -> bytes:
    """Encodes a program's text, without validating it. Letter case is ignored, and `#` starts a comment."""
    program = bytearray()
    for number, line in enumerate(io.StringIO(text.lower(), None), 1):
        if words := re.sub(r"\s*([=,*\[])\s*|\s+(?=\])", r"\1", line.partition("#")[0]).split():
            try:
                program += _assemble_line(words[0], words[1:])
            except (ValueError, FuelError) as error:
                raise FuelValueError(f"line {number}: {error}") from None
    return bytes(program)
