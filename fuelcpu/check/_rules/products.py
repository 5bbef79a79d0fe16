"""Allowances for matrix products and convolutions.

The reference comes from our f64 kernels, which the tests hold to `fuelcpu.reference`. The same op on the operands'
magnitudes and squares gives each sum's bounds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._core.conv_geometry import parse_layout
from fuelcpu._core.dtypes import Array, as_dtype
from fuelcpu._core.native import lib
from fuelcpu._core.weight_formats import FORMATS, WHOLE_ROW
from fuelcpu.check._arguments import Arguments, finite, is_float, rule, wide
from fuelcpu.check._matrix_units import PROMOTED_TERMS, product_on
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Sum, limits, ulp
from fuelcpu.check._rules.elementwise import activation_error
from fuelcpu.check._rules.factors import factors_of
from fuelcpu.check._rules.units import Measured, measured, replayed

Terms = Callable[[tuple[int, ...]], Array]

LONG_CHAIN = (
    "a long chain of fp8 steps loses this much, as the hardware is built; "
    "promote the sums to f32 every 128 terms, as use_fast_accum=False does"
)
_MOST_TERMS, _CONVOLUTION_REPLAYS, _TERMS_OF_AN_INSTRUCTION = 1 << 22, 8, 32
_WINOGRAD_ADVICE = (
    "only Winograd's F(4x4) or an unlucky order of summation would err this much; "
    'if the device may use the first, pass profile="winograd" or a Profile with winograd=True'
)


def magnitudes(x: Any) -> Array:
    """Returns |x|. That is in f32, which is twice as fast, unless products of the squares would leave f32's range."""
    sizes = np.abs(x if is_float(x) and x.dtype == np.float32 else wide(x))
    if not math.isfinite(largest := float(sizes.max(initial=0))):
        return magnitudes(finite(sizes))
    fits = largest < 1e7 and not ((sizes < 1e-9) & (sizes > 0)).mean(dtype=float) > 0.01 if sizes.size else True
    return sizes.astype(np.float32 if fits else np.float64, copy=False)


def _bilinear(
    given: Arguments, product: Callable[[Array, Array], Array], pair: Sequence[Any], count: int, terms: Terms,
    replays: int, bias_axis: int = -1, extra: Callable[[Budget], Any] = lambda budget: 0.0,
) -> Expectation:  # fmt: skip
    """Builds the expectation of `product(*pair)`, followed by the call's bias, residual and activation.

    Each element is a sum of `count` products, which `terms` gives for one index. `extra` is any further error.
    """
    sums = plain = product(*map(wide, pair))
    sizes = [magnitudes(x) for x in pair]
    sizes = [x.astype(np.result_type(*sizes), copy=False) for x in sizes]
    magnitude, reach = product(*sizes), np.sqrt(product(*(x * x for x in sizes))) + np.abs(sums)
    bias, activation = given.get("bias"), given.get("activation")
    if bias is not None:
        bias = (
            wide(bias)[np.asarray(given["ids"], int)]
            if "ids" in given
            else wide(bias).reshape(-1, *[1] * (-1 - bias_axis))
        )
        sums, magnitude, reach = sums + bias, magnitude + np.abs(bias), reach + np.abs(bias)
    rounded: list[Array] = []  # The sums that the op itself may round to a narrow type on its way.
    if given.get("residual") is not None:
        before, residual = sums, wide(given["residual"])
        sums, magnitude, reach = sums + residual, magnitude + np.abs(residual), reach + np.abs(residual)
        if given.dtype.itemsize < 4:
            rounded = [before, sums] if activation else [before]
    value, total = getattr(ops, activation)(sums) if activation else sums, Sum(max(count, 2), magnitude, reach)
    factors = cache(lambda: factors_of(given) if value.size else None)

    @cache
    def on_unit(b: Budget) -> Measured | None:
        return measured(found, b) if b.unit and (found := factors()) else None

    def roundings(b: Budget) -> Any:
        """Returns the error from rounding sums to the result's type before the op has finished with them."""
        error = sum(ulp(finite(x), b.result) for x in rounded)
        if b.h and b.result.itemsize < 4:
            narrow = b.result if b.result.itemsize == 2 else as_dtype("bf16")
            early = [sums] * bool(activation) + ([] if bias is None else [plain])
            error = error + sum(ulp(finite(x), narrow) for x in early) * (0.6 if b.profile.gpu else 1.5)
        if b.unit and b.unit.has_short_accumulator and b.result == np.float16 and count <= _TERMS_OF_AN_INSTRUCTION:
            error = error + ulp(finite(reach), b.result)  # It may have an f16 accumulator.
        return error

    def allowance(b: Budget) -> Any:
        own = b.product_error(total)
        if found := on_unit(b):
            own = np.where(np.isinf(own), own, found.share * reach + b.underflow(count))
        error = own + extra(b) + roundings(b)
        return 1.13 * error + activation_error(b, activation, sums, value) if activation else error

    def overrides(b: Budget) -> dict[str, Any]:
        if not (b.unit or b.profile.truncating_accumulators):
            return {}
        roundoff = float(limits(b.result).epsneg)
        if not ((found := on_unit(b)) and (whole := factors())):
            balance = finite(np.abs(sums) / magnitude).mean() if sums.size else 0
            return {"extra_bias": (b.truncation(count, balance) - b.truncation(count, 0)) / roundoff / 2}
        is_only_a_sum = not (activation or np.any(extra(b)) or np.any(roundings(b)))
        return {
            "max_rms": found.max_rms if is_only_a_sum else max(found.max_rms, 0.4),
            "nonzero_share": float(np.mean(reach > 0)) if is_only_a_sum else 1.0,
            "extra_bias": 2 * found.bias / roundoff,
            "replay": lambda b, at: replayed(whole, b, int(np.ravel_multi_index(at, value.shape))),
        } | (
            {"advice": lambda _: LONG_CHAIN}
            if b.unit and b.unit.has_short_accumulator and count > PROMOTED_TERMS
            else {}
        )

    return Expectation(value, allowance, terms=lambda at: [terms(at)], replays=replays, overrides=overrides)


def chain_errors(given: Arguments, budget: Budget, any_chain_length: bool = False) -> Iterator[Array]:
    """Yields the product's errors on each of the budget's matrix units, if its fp8 sums are never promoted to f32.

    With `any_chain_length`, it also yields those for rarer promotion and for split k. It yields nothing unless the call
    is a plain, long product and some unit has a short accumulator.
    """
    is_plain = (
        given.op != "conv2d"
        and not given.get("activation")
        and any(unit.has_short_accumulator for unit in budget.units)
    )
    if is_plain and (factors := factors_of(given)) and factors.left.shape[-1] > PROMOTED_TERMS:
        left, right = finite(factors.left), finite(factors.right)
        exact, k = ops.matmul(left, right), left.shape[-1]
        lengths = [PROMOTED_TERMS << doublings for doublings in range(1, 8) if PROMOTED_TERMS << doublings < k]
        others = [*((length, 1) for length in lengths), *((None, splits) for splits in (2, 3, 5))] * any_chain_length
        for way in [(None, 1), *others]:
            yield from (product_on(unit, left, right, 0, *way) - exact for unit in budget.units)


def _replays(count: int) -> int:
    return min(_MOST_TERMS // max(count, 1) + 1, 2048)


@rule(ops.matmul, ops.fused_linear)
def _matmul(given: Arguments) -> Expectation:
    a, b = np.asarray(given["a"]), np.asarray(given["b"])
    if a.dtype.char in "bB":
        return Expectation(given.run())
    rank = max(a.ndim, b.ndim, 2)
    left, right = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b[:, None] if b.ndim == 1 else b))

    def terms(at: tuple[int, ...]) -> Array:
        at = (*at, 0) if b.ndim == 1 else at
        *batch, row, column = (*at[:-1], 0, at[-1]) if a.ndim == 1 else at
        ours, theirs = (
            x[tuple(i * n // max(m, k) for i, n, m, k in zip(batch, x.shape, left.shape, right.shape, strict=False))]
            for x in (left, right)
        )
        return wide(ours[row]) * wide(theirs[:, column])

    return _bilinear(given, ops.matmul, (a, b), a.shape[-1], terms, _replays(a.shape[-1]))


@rule(ops.linear, ops.grouped_linear)
def _linear(given: Arguments) -> Expectation:
    x, w, ids = np.asarray(given["x"]), wide(given["w"]), given.get("ids")
    format, noise, spread = getattr((given.whole or given)["w"], "format", None), np.zeros(()), np.zeros(())

    def product(a: Array, b: Array) -> Array:
        return ops.linear(a, b) if ids is None else ops.grouped_linear(a, b, ids)

    def terms(at: tuple[int, ...]) -> Array:
        row = w[at[-1]] if ids is None else w[int(np.asarray(ids)[at[:-1]]), at[-1]]
        return wide(wide(x[at[: x.ndim - 1]]) * row)

    if x.size and (size := format and FORMATS[format].activation_block):
        size = x.shape[-1] if size == WHOLE_ROW else size
        # Activations may be quantised to 8 bits, in the format's own blocks. This is 8 standard deviations.
        steps = np.abs(finite(x)).reshape(*x.shape[:-1], -1, size).max(-1).repeat(size, -1) / 127
        noise = 8 * np.sqrt(product(steps**2, finite(w) ** 2) / 12)
    if x.size and format == "int16":  # The same for 16 bits, whose step follows a block's norm.
        starts = np.arange(0, x.shape[-1], lib.FC_INT16_BLOCK)
        squares = np.add.reduceat(finite(x) ** 2, starts, -1).repeat(lib.FC_INT16_BLOCK, -1)[..., : x.shape[-1]]
        noise = 8 * np.sqrt(product(squares / 32760**2, finite(w) ** 2) / 12)
    if format:  # Decoded weights may be rounded to the activations' type.
        spread = np.sqrt(product(finite(x) ** 2, finite(w) ** 2))
    fits = not format or given.dtype.itemsize > 2 or np.array_equal(w, wide(ops.cast(w, given.dtype)))

    def of_format(b: Budget) -> Any:
        return noise * (format == "int16" or b.quantizes_activations) + (6 * b.h * (not fits) + 4 * b.u) * spread

    return _bilinear(given, product, (x, w), x.shape[-1], terms, _replays(x.shape[-1]), extra=of_format)


def _rearranged(flat: Expectation, arranged: Callable[[Any], Array], place: Callable[[Any], Any]) -> Expectation:
    """Reshapes a 2D convolution's expectation with `arranged`. `place` maps a new index to the old one."""
    allowance, terms = flat.allowance, flat.terms
    assert allowance and terms  # noqa: PT018

    def overrides(budget: Budget) -> dict[str, Any]:
        fields = flat.overrides(budget)
        return fields | ({"replay": lambda b, at: fields["replay"](b, place(at))} if "replay" in fields else {})

    return flat._replace(
        value=arranged(flat.value),
        allowance=lambda b: arranged(allowance(b)),
        terms=lambda at: terms(place(at)),
        overrides=overrides,
    )


@rule(ops.conv1d)
def _conv1d(given: Arguments) -> Expectation:
    planes = {"x": np.asarray(given["x"])[:, :, None], "weight": wide(given["weight"])[:, :, None]}
    margins = ((0, 0), tuple(np.broadcast_to(given["padding"], 2).tolist()))
    flat = _convolution(given.changed("conv2d", **planes, stride=(1, given["stride"]), padding=margins))
    return _rearranged(flat, lambda images: images[:, :, 0], lambda at: (*at[:2], 0, at[2]))


@rule(ops.conv3d)
def _conv3d(given: Arguments) -> Expectation:
    """Judges the call as a 2D convolution, in which the depth slices of each window become further channels."""
    x, weight = np.asarray(given["x"]), wide(given["weight"])
    sliding = {name: np.broadcast_to(given[name], 3).tolist() for name in ("stride", "padding", "dilation")}
    (stride, margin, gap), taps = (values[0] for values in sliding.values()), weight.shape[2]
    x = np.pad(x, [(0, 0), (0, 0), (margin, margin), (0, 0), (0, 0)])
    slices = np.arange(0, x.shape[2] - (taps - 1) * gap, stride)[:, None] + np.arange(taps) * gap
    planes = {
        "x": x[:, :, slices].swapaxes(1, 2).reshape(len(x) * len(slices), x.shape[1] * taps, *x.shape[3:]),
        "weight": weight.reshape(len(weight), weight.shape[1] * taps, *weight.shape[3:]),
    }
    flat = _convolution(given.changed("conv2d", **planes, **{name: (*z[1:],) for name, z in sliding.items()}))

    def as_volumes(images: Any) -> Any:
        return np.reshape(images, (len(x), len(slices), *flat.value.shape[1:])).swapaxes(1, 2)

    return _rearranged(flat, as_volumes, lambda at: (at[0] * len(slices) + at[2], at[1], *at[3:]))


def _one_hot(shape: Sequence[int], at: tuple[int, ...]) -> Array:
    hot = np.zeros(shape)
    hot[at] = 1
    return hot


def _winograd_error(
    product: Callable[[Array, Array], Array], images: Array, filters: Array, channels: int
) -> Callable[[Budget], Any]:
    """Returns a function that gives the extra error of a Winograd convolution.

    The transforms mix every pixel of a tile with every filter tap, and the unwanted terms cancel only approximately.
    """

    @cache
    def spread(margin: int) -> Any:
        nearby = ops.max_pool2d(finite(images) ** 2, 2 * margin + 1, 1, margin)
        energy = np.broadcast_to((finite(filters) ** 2).sum((2, 3), keepdims=True), filters.shape)
        return np.sqrt(product(nearby, energy))

    def error(b: Budget) -> Any:
        reach = 10 * spread(3) if b.profile.winograd or b.lenient else 0.375 * spread(1)
        return b.error(Sum(channels + 16, reach, reach)) + b.profile.winograd * (2 * b.h + b.operand_error) * reach

    return error


@rule(ops.conv2d, ops.conv_transpose2d, ops.conv2d_backward_input, ops.conv2d_backward_weight)
def _convolution(given: Arguments) -> Expectation:
    op, orders = given.op, parse_layout(given.get("layout"))
    names = list(given)[:2]
    first, second = (wide(given[name]).transpose(np.argsort(order)) for name, order in zip(names, orders, strict=False))
    plain = {
        name: value
        for name, value in {"bias": None, "activation": None, "layout": None, "winograd": False}.items()
        if name in given
    }
    sliding, shape = {name: given[name] for name in ("stride", "padding", "dilation", "groups")}, list[int]()

    def product(a: Array, b: Array) -> Array:
        result: Array = given.changed(**dict(zip(names, (a, b), strict=True)), **plain).run()
        shape[:] = result.shape
        return result.transpose(orders.out_order)

    def terms(at: tuple[int, ...]) -> Array:
        """Returns one element's nonzero terms: the second operand, times the element's gradient for that operand."""
        at = tuple(at[axis] for axis in np.argsort(orders.out_order))
        if op == "conv2d_backward_weight":
            every = second * ops.conv2d(first, _one_hot(shape, at), **sliding, winograd=False)
        else:
            pair = [first[at[0]][None], _one_hot([1, *shape[1:]], (0, *at[1:]))]
            x, grad = pair if op == "conv2d" else pair[::-1]
            every = second * ops.conv2d_backward_weight(x, grad, second.shape, **sliding)
        return np.asarray(every[every != 0])

    channels = {"conv2d": second.shape[1], "conv2d_backward_weight": len(second)}.get(
        op, len(second) // given["groups"]
    )
    count = channels * math.prod(second.shape[2:])
    usual = given, product, (first, second), count, terms, _CONVOLUTION_REPLAYS, orders.out_order.index(1) - 4
    steps = {*np.ravel(given["stride"]), *np.ravel(given["dilation"])}
    if not (given.get("winograd") and second.shape[2:] == (3, 3) and steps == {1} and first.size):
        return _bilinear(*usual)
    expectation = _bilinear(*usual, _winograd_error(product, first, second, channels))
    return expectation._replace(advice=lambda budget: None if budget.profile.winograd else _WINOGRAD_ADVICE)


@rule(ops.causal_conv1d)
def _causal_conv1d(given: Arguments) -> Expectation:
    x, weight = wide(given["x"]), wide(given["weight"])
    history = weight.shape[1] - 1
    x = np.concatenate([np.zeros((*x.shape[:2], history)) if given["state"] is None else wide(given["state"]), x], 2)
    return _bilinear(
        given, lambda a, b: ops.causal_conv1d(a, b)[..., history:], (x, weight), history + 1,
        lambda at: x[at[:2]][at[2] :][: history + 1] * weight[at[1]], _replays(history), -2,
    )  # fmt: skip
