"""Sizes that are symbols when a graph is compiled, and numbers when it is called."""

import math
from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _numbers(x: Any) -> tuple[Any, ...]:
    return ((*x.shape, *x.stride()) if x.layout == torch.strided else ()) if isinstance(x, torch.Tensor) else (x,)


class Symbols:
    def __init__(self, examples: Sequence[Any]) -> None:
        self._sources: dict[Any, tuple[int, int]] = {}
        """The input that has each symbol, and its place among that input's numbers."""
        for at, given in enumerate(examples):
            for place, number in enumerate(_numbers(given)):
                if isinstance(number, SYMBOLIC) and number.node.expr.is_Symbol:
                    self._sources.setdefault(number.node.expr, (at, place))
        self._code: dict[Any, CodeType] = {}

    def decide(self, value: Any) -> bool:
        """Whether the inputs' sizes decide a number, or a tensor's sizes and strides."""
        symbolic = (x.node.expr for x in _numbers(value) if isinstance(x, SYMBOLIC))
        return all(symbol in self._sources for expression in symbolic for symbol in expression.free_symbols)

    def formulas(self, value: Any) -> CodeType | tuple[Any, ...]:
        """For a number, or for a tensor's sizes and then its strides."""
        numbers = _numbers(value)
        if not any(isinstance(x, SYMBOLIC) for x in numbers):
            return numbers
        key = tuple(x.node.expr if isinstance(x, SYMBOLIC) else x for x in numbers)
        if key not in self._code:
            self._code[key] = compile("".join(f"{PythonPrinter().doprint(x)}," for x in key), "<sizes>", "eval")
        return self._code[key]

    def values(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The names that the formulas need."""
        known = {symbol.name: _numbers(inputs[at])[place] for symbol, (at, place) in self._sources.items()}
        return known | {"math": math, "torch": torch}
