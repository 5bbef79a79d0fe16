"""Finds the names that a function's code reads."""

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_LOADS = ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM", "IMPORT_NAME")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


def _only_logs(after: list[dis.Instruction]) -> bool:
    """After the load of x: `x.append`, `x += 1` or `x[0] += 1`."""
    if len(after) < 2:
        return False
    if after[0].opname in _LOADS and after[0].argval == "append":
        return after[0].opname in ("LOAD_ATTR", "LOAD_METHOD")
    indexed = after[0].opname in _CONSTANTS and [x.opname for x in after[1:3]] == ["COPY", "COPY"]
    constant, operation = [*after[4 * indexed :], *after[-1:] * 2][:2]
    return constant.opname in _CONSTANTS and type(constant.argval) is int and operation.argrepr == "+="


class Names(NamedTuple):
    used: frozenset[str]
    logged: frozenset[str]
    """Those that it only appends to or counts in."""
    bound: frozenset[str]
    """The globals that it assigns."""
    strings: frozenset[str]
    """Any may be an attribute's name."""


@lru_cache(4096)
def names_in(code: CodeType) -> Names:
    """Nested code counts too."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    loads = [
        (x.argval, _only_logs(instructions[at + 1 : at + 7])) for at, x in enumerate(instructions) if x.opname in _LOADS
    ]
    logged = {name for name, logs in loads if logs}
    stored = {
        x.argval for x in instructions if x.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "DELETE_ATTR")
    }
    used = {name for name, logs in loads if not logs} | (stored - logged)
    bound = {x.argval for x in instructions if x.opname == "STORE_GLOBAL"}
    strings = {x for each in code.co_consts for x in (each if type(each) is tuple else [each]) if type(x) is str}
    for inner in (names_in(x) for x in code.co_consts if isinstance(x, CodeType)):
        for ours, theirs in zip((used, logged, bound, strings), inner, strict=True):
            ours |= theirs
    return Names(*map(frozenset, (used, logged - used, bound, strings - logged)))
