"""The table from ATen's ops to functions that call ours.

A function takes a `Site` and then the op's arguments, with a traced value for each tensor. The graph is functional, so
it may return any view with the right values. It raises `Unsupported`, or lets one of our ops refuse, to leave the call
to PyTorch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fuelcpu._core.dtypes import Dtype

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """Its message says why."""


def expect(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


class Site(NamedTuple):
    """What PyTorch has worked out about a call."""

    dtype: Dtype
    """Of its first result."""
    dtypes: list[Any]
    used: frozenset[int]
    """Which of several results are read."""
    node: Any


class Rule(NamedTuple):
    translate: Callable[..., Any]
    takes_empty: bool


TABLE: dict[Any, Rule] = {}
"""By an overload's name, such as "aten::add.Tensor", or by a Python function."""


def translates(ops: Any, takes_empty: bool = False) -> Callable[[Function], Function]:
    """`ops` is a function, or names with spaces between them, in which "add.Tensor,Scalar" is two overloads."""

    def register(translate: Function) -> Function:
        keys = [] if isinstance(ops, str) else [ops]
        for word in ops.split() if isinstance(ops, str) else ():
            name, _, overloads = (word if "::" in word else f"aten::{word}").partition(".")
            keys += [f"{name}.{overload}".rstrip(".") for overload in overloads.split(",")]
        TABLE.update(dict.fromkeys(keys, Rule(translate, takes_empty)))
        return translate

    return register


def rule_for(target: Any) -> Rule | None:
    return TABLE.get(target.name() if hasattr(target, "_schema") else target)
