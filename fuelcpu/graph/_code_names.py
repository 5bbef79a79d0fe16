"""Finds the names that a function's code reads."""

import dis
import re
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_LOADS = ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM", "IMPORT_NAME")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


def _only_logs(load: dis.Instruction, after: list[dis.Instruction]) -> bool:
    """For a global or closed-over x: `x.append`, `x += 1` or `x[0] += 1`."""
    if len(after) < 2 or load.opname not in ("LOAD_DEREF", "LOAD_GLOBAL"):
        return False
    if after[0].opname in _LOADS and after[0].argval == "append":
        return after[0].opname in ("LOAD_ATTR", "LOAD_METHOD")
    indexed = after[0].opname in _CONSTANTS and [x.opname for x in after[1:3]] == ["COPY", "COPY"]
    constant, operation = [*after[4 * indexed :], *after[-1:] * 2][:2]
    return constant.opname in _CONSTANTS and type(constant.argval) is int and operation.argrepr == "+="


def _gets_a_literal_name(load: dis.Instruction, after: list[dis.Instruction]) -> bool:
    """`getattr(x.y, "name", default)`, which reads no more than `x.y.name` does."""
    if load.argval != "getattr":
        return False
    letters = "".join(
        "s" if x.opname == "LOAD_CONST" and type(x.argval) is str
        else "." if x.opname == "LOAD_ATTR"
        else "x" if x.opname.startswith("LOAD_") and type(x.argval) is not tuple
        else ")" if x.opname in ("PRECALL", "CALL")
        else "?"
        for x in after
    )  # fmt: skip
    return bool(re.match(r"x\.*s[xs]?\)", letters))


class Names(NamedTuple):
    used: frozenset[str]
    logged: frozenset[str]
    """Those that it only appends to or counts in."""
    loaded: frozenset[str]
    """The globals that it loads."""
    bound: frozenset[str]
    """The globals that it assigns."""
    strings: frozenset[str]
    """Any may be an attribute's name."""


@lru_cache(4096)
def names_in(code: CodeType) -> Names:
    """Nested code counts too."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    found = [(x, instructions[at + 1 : at + 9]) for at, x in enumerate(instructions) if x.opname in _LOADS]
    loads = [(x.argval, _only_logs(x, after)) for x, after in found if not _gets_a_literal_name(x, after)]
    logged = {name for name, logs in loads if logs}
    stored = {x.argval for x in instructions if x.opname in ("STORE_DEREF", "STORE_GLOBAL")} - logged
    stored |= {x.argval for x in instructions if x.opname in ("STORE_ATTR", "DELETE_ATTR")}
    used = {name for name, logs in loads if not logs} | stored
    loaded = {x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    bound = {x.argval for x in instructions if x.opname == "STORE_GLOBAL"}
    strings = {x for each in code.co_consts for x in (each if type(each) is tuple else [each]) if type(x) is str}
    for inner in (names_in(x) for x in code.co_consts if isinstance(x, CodeType)):
        for ours, theirs in zip((used, logged, loaded, bound, strings), inner, strict=True):
            ours |= theirs
    return Names(*map(frozenset, (used, logged - used, loaded, bound, strings)))
