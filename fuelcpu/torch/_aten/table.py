"""The table of rules, each of which translates an ATen op into calls of our ops.

A rule takes a `Site` and then the op's arguments, with a traced value for each tensor. The graph is functional, so a
rule may return any view with the right values. To leave the call to PyTorch, it raises `Unsupported`, or lets one of
our ops refuse.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fuelcpu._core.dtypes import Dtype

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """Raised to leave an op or a graph to PyTorch. The message is the reason that `explain` shows."""


def expect(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


class Site(NamedTuple):
    """What PyTorch's tracing found out about one call of an op."""

    dtype: Dtype
    """The dtype of the first result."""
    dtypes: list[Any]
    used: frozenset[int]
    """The indices of the results that the graph reads, for an op that has several."""
    node: Any


class Rule(NamedTuple):
    translate: Callable[..., Any]
    takes_empty: bool


TABLE: dict[Any, Rule] = {}
"""The rules, by an overload's name, such as "aten::add.Tensor", or by a Python function."""


def translates(ops: Any, takes_empty: bool = False) -> Callable[[Function], Function]:
    """Returns a decorator that registers a rule for `ops`, which is a Python function or names separated by spaces.

    "add.Tensor,Scalar" names two overloads, and an empty overload, as in "eye.,m", is the default one. Without
    `takes_empty`, a call with an empty operand is left to PyTorch.
    """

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
