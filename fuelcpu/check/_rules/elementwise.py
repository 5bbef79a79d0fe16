"""Allowances for ops with no long sum."""

from typing import Any

import numpy as np

from fuelcpu import ops, reference
from fuelcpu.check._arguments import Arguments, finite, rule, wide
from fuelcpu.check._rules.arithmetic import Budget, Expectation, limits


def activation_error(budget: Budget, activation: str | None, x: Any, y: Any) -> Any:
    """Returns the error bound of y = activation(x). It scales with x, as 1 + erf and 1 + tanh cancel for negative x."""
    factor = {"gelu_tanh": 16, "gelu_erf": 16, "silu": 8}.get(activation or "", 0)
    return factor * budget.u * np.abs(x) + (8 * budget.u * np.abs(y) if activation == "silu" else 0)


def exact(given: Arguments) -> Expectation:
    """The default rule for an op whose result must be exact."""
    return Expectation(given.run_reference())


def inexact(given: Arguments) -> Expectation:
    """The default rule for an inexact op: a few roundoffs of each value."""
    op, value = given.op, given.run_reference()
    size, x = np.abs(value), finite(next(iter(given.values())))
    if not (given.definition.elementwise or op == "max_to_backward"):
        size = np.abs(finite(value)).max(initial=0)  # A sum may cancel, and only a rule of its own could say how far.

    def allowance(budget: Budget) -> Any:
        underflow = float(limits(budget.working).tiny)
        if op in ("add", "sub", "mul", "sqr"):  # Only a narrow result may be rounded twice.
            return size * (3 * budget.u if budget.dtype.itemsize < 4 else 2.0**-53)
        if op.startswith("powi"):
            return size * ((2 * abs(given["n"]) + 8) * budget.u + (abs(given["n"]) + 2) * budget.h) + underflow
        if op == "pow" and budget.h and np.isin(wide(given["b"]), (3, -2)).all():  # The square may be rounded.
            return size * (given.definition.roundoffs * budget.u + 2 * budget.h) + underflow
        if op == "affine":
            return (3 * budget.u + 2 * budget.h) * np.abs(x * given["mul"]) + 3 * budget.u * size
        if op in ("silu", "gelu_tanh", "gelu_erf"):
            return activation_error(budget, op, x, value) + underflow
        # Libraries take the sigmoid from tanh and erf from its tail, and reduce an angle by a rounded pi.
        floor = {"sigmoid": 4.0, "erf": 12.0, "sin": np.minimum(np.abs(x), 1), "cos": 1.0}.get(op, 0.0)
        return budget.u * (given.definition.roundoffs * size + floor) + underflow * (
            op not in ("div", "recip", "sqrt", "rem")
        )

    return Expectation(value, allowance)


@rule(ops.silu_mul)
def _silu_mul(given: Arguments) -> Expectation:
    value, gate, up = given.run_reference(), finite(given["gate"]), np.abs(finite(given["up"]))
    return Expectation(
        value, lambda b: (activation_error(b, "silu", gate, 0) + b.tiny) * up + (10 * b.u + 2 * b.h) * np.abs(value)
    )


@rule(ops.bias_gelu)
def _bias_gelu(given: Arguments) -> Expectation:
    x = np.abs(finite(given["x"]) + finite(given["bias"]))
    return Expectation(given.run_reference(), lambda b: (18 * b.u + 2 * b.h) * x + b.tiny)


@rule(ops.silu_backward, ops.gelu_backward)
def _activation_gradient(given: Arguments) -> Expectation:
    """Libraries subtract a sigmoid or a tanh from 1, so the error scales with the terms and not with their sum."""
    x, grad = np.minimum(np.abs(finite(given["x"])), 20), np.abs(finite(given["grad"]))
    terms = 1 + x + (x**3 / 8 if given.op == "gelu_backward" else 0)
    return Expectation(given.run_reference(), lambda b: (8 * b.u * terms + 2 * b.h) * grad + b.tiny)


@rule(ops.floor_div)
def _floor_div(given: Arguments) -> Expectation:
    value = given.run_reference()
    return Expectation(value, lambda b: 4 * b.u * np.abs(value))


@rule(ops.rope)
def _rope(given: Arguments) -> Expectation:
    straight, turned = (
        np.abs(given.changed(**{table: np.zeros_like(given[table])}).run_reference()) for table in ("sin", "cos")
    )
    return Expectation(
        given.run_reference(), lambda b: (3 * b.u + 2 * b.h) * (straight + turned) + 2 * b.subnormal_error
    )


@rule(ops.hadamard)
def _hadamard(given: Arguments) -> Expectation:
    """The transform preserves each run's norm, so that norm bounds every intermediate sum."""
    value, size = given.run_reference(), given["size"]
    norms = np.linalg.norm(value.reshape(-1, size), axis=1).repeat(size).reshape(value.shape)
    return Expectation(value, lambda b: (10 * b.u + 2 * b.h) * norms + size * b.subnormal_error)


@rule(ops.dequantize)
def _dequantize(given: Arguments) -> Expectation:
    """Some formats subtract a minimum, which may cancel, so the error scales with the row's largest value."""
    value = given.run_reference()
    return Expectation(value, lambda b: 4 * b.u * np.abs(value).max(-1, keepdims=True, initial=0))


@rule(ops.index_select)
def _index_select(given: Arguments) -> Expectation:
    return _dequantize(given) if getattr(given["x"], "format", None) else exact(given)


@rule(ops.quantize)
def _quantize(given: Arguments) -> Expectation:
    """A quantiser is free to choose its codes, so its error is only held to a few times that of ours."""
    value = reference.contiguize(given["w"])
    errors = np.abs(wide(ops.quantize(**given)) - value)
    bound = np.maximum(
        4 * np.sqrt(np.mean(errors**2, -1, keepdims=True)), 2.5 * errors.max(-1, keepdims=True, initial=0)
    )
    return Expectation(value, lambda budget: bound, lossy=True)
