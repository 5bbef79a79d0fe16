"""Allowances for pooling, resizing, the norms over channels, the delta rule and recurrent layers."""

import math
from typing import Any

import numpy as np

from fuelcpu import ops, reference
from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import Arguments, finite, rule, wide
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Sum


@rule(
    ops.avg_pool2d, ops.avg_pool3d, ops.adaptive_avg_pool2d, ops.avg_pool2d_backward, ops.adaptive_avg_pool2d_backward
)
def _average(given: Arguments) -> Expectation:
    name, value = next(iter(given)), given.run_reference()
    magnitude = given.changed(**{name: np.abs(finite(given[name]))}).run_reference()
    areas = math.prod(np.shape(given[name])[2:]) / max(math.prod(value.shape[2:]), 1)
    count = math.prod(np.broadcast_to(given["kernel"], value.ndim - 2)) if "kernel" in given else 4 * max(areas, 1)
    total = Sum(count + 4, magnitude, magnitude)
    return Expectation(value, lambda b: b.error(total) + 2 * b.h * magnitude + b.subnormal_error)


@rule(ops.resize)
def _resize(given: Arguments) -> Expectation:
    """A device rounds each source coordinate, and that error grows with the image's size."""
    value, x = given.run_reference(), np.abs(finite(given["x"]))
    if given["mode"] == "nearest" or not value.size:
        return Expectation(value)
    nearby = (
        ops.resize(ops.max_pool2d(x, 7, 1, 3), given["size"])
        if not given["align_corners"]
        else x.max((2, 3), keepdims=True)
    )
    return Expectation(value, lambda b: (b.u * (16 + 4 * sum(x.shape[2:])) + 4 * b.h) * nearby + b.subnormal_error)


def _per_channel(x: Array, vector: Any, usual: float) -> Any:
    """Reshapes a per-channel vector to broadcast against x. Returns `usual` if there is no vector."""
    return usual if vector is None else finite(vector).reshape(x.shape[1:2] + (1,) * (x.ndim - 2))


class _Normalised:
    """The statistics of x normalised over some axes, and the error bound of the normalised values."""

    def __init__(self, x: Array, axes: tuple[int, ...], eps: float, centred: bool = True) -> None:
        self.count = max(math.prod(x.shape[axis] for axis in axes), 1)
        self.mean = x.sum(axes, keepdims=True) / self.count * centred
        self.var = ((x - self.mean) ** 2).sum(axes, keepdims=True) / self.count
        self.inverse = 1 / np.sqrt(self.var + eps)
        self.size = np.abs(x - self.mean) * self.inverse

    def sum_error(self, b: Budget) -> Any:
        """Returns the error bound of a mean, relative to the mean magnitude of its terms."""
        return b.error(Sum(self.count, 1.0, 1.0)) / 2 + 4 * b.u

    def error(self, b: Budget) -> Any:
        """Returns each normalised value's error bound. Libraries fold the mean into the bias, so its size counts."""
        return (self.sum_error(b) + 4 * b.u + 2 * b.h) * (self.size + np.abs(self.mean) * self.inverse + 1)


@rule(ops.batch_norm)
def _batch_norm(given: Arguments) -> Expectation:
    x, mean = np.abs(finite(given["x"])), -np.abs(finite(given["mean"]))
    sizes = {name: None if given[name] is None else np.abs(finite(given[name])) for name in ("weight", "bias")}
    terms = given.changed(x=x, mean=mean, **sizes).run_reference()
    return Expectation(given.run_reference(), lambda b: (8 * b.u + 3 * b.h) * terms + b.subnormal_error)


@rule(ops.group_norm, ops.batch_norm_training)
def _norm_with_own_statistics(given: Arguments) -> list[Expectation]:
    x, results = finite(given["x"]), given.run_reference()
    if groups := given.get("groups"):
        normal, results = (
            _Normalised(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), (2,), given["eps"]),
            [results],
        )
    else:
        normal = _Normalised(x, (0, *range(2, x.ndim)), given["eps"])
    weight, bias = np.abs(_per_channel(x, given["weight"], 1)), np.abs(_per_channel(x, given["bias"], 0))
    spread, size = np.sqrt(normal.var).ravel(), np.abs(normal.mean).ravel()
    allowances = [
        lambda b: normal.error(b).reshape(x.shape) * weight + (4 * b.u + 2 * b.h) * bias + b.subnormal_error,
        lambda b: normal.sum_error(b) * (size + spread),
        lambda b: 4 * normal.sum_error(b) * spread * (size + spread) + (normal.sum_error(b) * size) ** 2,
    ]
    return [
        Expectation(value, allowance, normal.mean.size) for value, allowance in zip(results, allowances, strict=False)
    ]


def _sum_of(terms: Array, axes: tuple[int, ...]) -> Sum:
    reach = np.abs(terms.sum(axes)) + np.sqrt((terms**2).sum(axes))
    return Sum(math.prod(terms.shape[axis] for axis in axes) + 2, np.abs(terms).sum(axes), reach)


@rule(ops.batch_norm_backward)
def _batch_norm_backward(given: Arguments) -> list[Expectation]:
    grad, eps = finite(given["grad"]), given["eps"]
    normal = finite(reference.batch_norm(given["x"], given["mean"], given["var"], eps=eps))
    axes, count = (0, *range(2, grad.ndim)), max(grad.size // max(grad.shape[1], 1), 1)
    inverse = 1 / np.sqrt(_per_channel(grad, given["var"], 1) + eps)
    size = np.abs(normal) + np.abs(_per_channel(grad, given["mean"], 0)) * inverse
    products, gradients, loose = _sum_of(grad * normal, axes), _sum_of(grad, axes), (np.abs(grad) * size).sum(axes)

    def for_weight(b: Budget) -> Any:
        return b.error(products) + (8 * b.u + 2 * b.h) * loose

    def for_x(b: Budget) -> Any:
        own, sums = 12 * b.u + 3 * b.h, [for_weight(b), b.error(gradients) + (12 * b.u + 3 * b.h) * gradients.reach]
        shared = (size * _per_channel(grad, sums[0] + own * products.reach, 0) + _per_channel(grad, sums[1], 0)) / count
        return (own * np.abs(grad) + shared) * inverse * np.abs(
            _per_channel(grad, given["weight"], 1)
        ) + b.subnormal_error

    allowances = for_x, for_weight, lambda b: b.error(gradients)
    return [Expectation(*pair, grad.shape[1]) for pair in zip(given.run_reference(), allowances, strict=True)]


@rule(ops.layer_norm_backward_weights, ops.rms_norm_backward_weight)
def _norm_weights(given: Arguments) -> list[Expectation]:
    x, grad, centred = finite(given["x"]), finite(given["grad"]), given.op.startswith("layer")
    normal, axes = _Normalised(x, (x.ndim - 1,), given["eps"], centred), tuple(range(x.ndim - 1))
    products, gradients = _sum_of(grad * (x - normal.mean) * normal.inverse, axes), _sum_of(grad, axes)
    results = given.run_reference() if centred else [given.run_reference()]
    allowances = [
        lambda b: b.error(products) + 2 * np.sqrt(((grad * normal.error(b)) ** 2).sum(axes)),
        lambda b: b.error(gradients),
    ]
    return [Expectation(*pair) for pair in zip(results, allowances, strict=False)]


def _largest(x: Any, axes: tuple[int, int]) -> Any:
    return np.abs(finite(x)).max(axes, initial=0)


def _longest(x: Array, l2norm: bool) -> Any:
    """Returns the largest norm of any query or key, as `[batch, heads]`."""
    lengths = np.sqrt((x * x).sum(-1)).max(1, initial=0)
    return lengths / np.sqrt(lengths**2 + 1e-6) if l2norm else lengths


@rule(ops.gated_delta_rule)
def _delta_rule(given: Arguments) -> list[Expectation]:
    """Every step mixes the state's rows, so errors scale with a head's largest values and with how slowly it decays."""
    out, state = given.mapped(wide).run()
    length, decays = out.shape[1], np.abs(finite(given["g"]))
    memory = np.minimum(1 + length / decays.sum(1), length)
    # A chunked form takes its decays from differences of running sums.
    roundoffs = 32 + 4 * math.sqrt(state.shape[2]) + 4 * decays.sum(1) * min(64 / max(length, 1), 1)

    # An update may cancel the state, and a query may cancel its rows, so the terms' sizes count too.
    q, k = (
        _longest(finite(given[name]), given["l2norm"]).repeat(out.shape[2] // max(np.shape(given["q"])[2], 1), 1)
        for name in "qk"
    )
    q = q * abs(max(state.shape[2], 1) ** -0.5 if given["scale"] is None else given["scale"])
    written = _largest(finite(given["v"]) * finite(given["beta"])[..., None], (1, 3)) * k
    initial = 0 if given["initial_state"] is None else _largest(given["initial_state"], (2, 3))
    held = np.fmax(np.maximum(np.maximum(written, initial), _largest(state, (2, 3))), finite(_largest(out, (1, 3)) / q))

    # Where beta |k|^2 exceeds 2, a step magnifies the errors before it. Perturbing the inputs shows by how much.
    noise, amount = np.random.default_rng(0), 2.0**-30
    perturbed = [
        given.mapped(lambda x: wide(x) * (1 + amount * noise.choice([-1, 1], x.shape))).run() for _ in range(2)
    ]

    diverges = held > 1e6 * np.maximum(written, initial)
    advice = "the state grows without bound, which hides errors; keep beta |k|^2 under 2, as l2norm and beta < 2 do"

    def expectation(which: int, value: Array, axes: tuple[int, int], terms: Array) -> Expectation:
        terms = np.maximum(terms, sum(_largest(other[which] - value, axes) for other in perturbed) / (8 * amount))
        largest = np.expand_dims(np.where(diverges, np.inf, np.maximum(_largest(value, axes), terms)), axes)

        def allowance(b: Budget) -> Any:
            factor = b.u * (roundoffs + (4 * memory if b.lenient else 8 * np.sqrt(memory))) + (
                4 * b.h + b.operand_error
            )
            return largest * np.nan_to_num(factor).reshape(largest.shape) + b.tiny

        return Expectation(value, allowance, largest.size, advice=lambda b: advice if diverges.any() else None)

    return [
        expectation(0, out, (1, 3), held * q / math.sqrt(max(state.shape[2], 1))),
        expectation(1, state, (2, 3), held),
    ]


@rule(ops.lstm, ops.gru)
def _recurrent(given: Arguments) -> list[Expectation]:
    """A step may magnify or damp earlier errors. Perturbing the inputs shows by how much, for each example."""
    noise, amount = np.random.default_rng(0), 2.0**-30
    perturbed = [
        given.mapped(lambda x: wide(x) * (1 + amount * noise.choice([-1, 1], x.shape))).run() for _ in range(2)
    ]

    def expectation(which: int, value: Array) -> Expectation:
        sensitivity = sum(_largest(other[which] - value, (0, 2)) for other in perturbed) / amount
        size = (np.maximum(_largest(value, (0, 2)), 1) + sensitivity)[:, None]
        return Expectation(value, lambda b: size * (32 * b.u + 4 * b.h + 4 * b.operand_error) + b.tiny, value.shape[1])

    return [expectation(*parts) for parts in enumerate(given.mapped(wide).run())]
