"""Converts PyTorch's symbolic sizes to ours: a SymPy formula is printed as Python, and evaluated on our `Size`s."""

import math
from collections.abc import Sequence
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_MODULES = {"math": math, "torch": SimpleNamespace(sym_float=float, _sym_sqrt=math.sqrt)}
"""The modules that the printed formulas refer to."""


def _numbers(x: Any) -> tuple[Any, ...]:
    """Returns a tensor's sizes followed by its strides, or a number as a tuple of one."""
    return ((*x.shape, *x.stride()) if x.layout == torch.strided else ()) if isinstance(x, torch.Tensor) else (x,)


class GraphSymbols:
    """The symbols in a graph's inputs, and where to read the value of each in a call."""

    def __init__(self, examples: Sequence[Any]) -> None:
        sources: dict[Any, tuple[int, int | None]] = {}
        for at, given in enumerate(examples):
            for place, number in enumerate(_numbers(given)):
                if isinstance(number, SYMBOLIC) and number.node.expr.is_Symbol:
                    sources.setdefault(number.node.expr, (at, place if isinstance(given, torch.Tensor) else None))
        self._known = {*sources}
        self._sizes = {symbol.name: source for symbol, source in sources.items() if symbol.is_integer}
        """For each integer symbol, the index of its input and, for a tensor, its index in `_numbers` of that input."""
        self._floats = {symbol.name: at for symbol, (at, _) in sources.items() if not symbol.is_integer}
        self._code: dict[Any, CodeType] = {}

    def is_determined(self, value: Any) -> bool:
        """Whether the inputs' symbols determine a number, or a tensor's sizes and strides."""
        symbolic = (x.node.expr for x in _numbers(value) if isinstance(x, SYMBOLIC))
        return all(expression.free_symbols <= self._known for expression in symbolic)

    def formulas(self, value: Any) -> CodeType | tuple[Any, ...]:
        """Returns `_numbers(value)` if they are all constant, and otherwise code that evaluates to them."""
        numbers = _numbers(value)
        if not any(isinstance(x, SYMBOLIC) for x in numbers):
            return numbers
        key = tuple(x.node.expr if isinstance(x, SYMBOLIC) else x for x in numbers)
        if key not in self._code:
            self._code[key] = compile("".join(f"{PythonPrinter().doprint(x)}," for x in key), "<sizes>", "eval")
        return self._code[key]

    def sizes(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return (*[inputs[at] if place is None else _numbers(inputs[at])[place] for at, place in self._sizes.values()],)

    def floats(self, inputs: Sequence[Any]) -> list[str]:
        """Returns the symbolic floats' values for the cache key. They are strings, so that 0.0 and -0.0 differ."""
        return [repr(inputs[at]) for at in self._floats.values()]

    def names(self, inputs: Sequence[Any], sizes: Sequence[Any]) -> dict[str, Any]:
        """Returns the namespace in which the formulas are evaluated."""
        floats = {name: inputs[at] for name, at in self._floats.items()}
        return dict(zip(self._sizes, sizes, strict=True)) | floats | _MODULES
