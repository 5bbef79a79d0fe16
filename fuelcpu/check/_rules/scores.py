"""Attention's scores for a few rows, where the whole matrix would be too large."""

from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import Arguments, finite, is_float, wide
from fuelcpu.check._rules.arithmetic import Budget

LARGE_SCORES = "the scores are so large that rounding them may change a probability by half; scale q down"


def relative_p_error(budget: Budget, score_error: Any) -> Any:
    """Returns the relative error of a probability whose score errs by `score_error`. It holds for large errors too."""
    return np.expm1(np.minimum(score_error * (1 + budget.lenient * np.minimum(2 * score_error, 1)), 40))


def with_f32_scores(budget: Budget) -> dict[str, Any]:
    """Tightens the RMS limit if scores stay in f32 and only probabilities are rounded, which errs well within its
    bound.
    """
    return {"max_rms": 0.18} if budget.h and not budget.score_h else {}


def scale_of(given: Arguments) -> float:
    return float(max(np.shape(given["q"])[-1], 1) ** -0.5 if given["scale"] is None else given["scale"])


def windows(given: Arguments, rows: Array, live: int) -> tuple[Any, Any, Any]:
    """Returns three columns: each query row's position, and the start and the end of the keys that it may see.

    `live` is the number of keys that are not padding.
    """
    positions = rows[:, None] + (live - np.shape(given["q"])[2]) * (given["align"] != "top_left")
    left, right = (np.inf if side is None else float(side) for side in given["window"] or (None, None))
    return (
        positions,
        np.maximum(positions - left, 0),
        np.minimum(positions + (0 if given["causal"] else right) + 1, live),
    )


class Scores:
    """The masks, biases and scale that turn dot products into scores, for some query rows of one head."""

    def __init__(self, given: Arguments, example: int, head: int, rows: Array) -> None:
        (batch, heads, queries, _), allocated = np.shape(given["q"]), np.shape(given["k"])[2]
        lengths = given.get("k_len")
        live = allocated if lengths is None else int(np.broadcast_to(lengths, batch)[example])
        self.scale, self.cap, keys = scale_of(given), given["softcap"], np.arange(allocated)
        positions, first, end = windows(given, rows, live)
        self.visible = (first <= keys) & (keys < end)
        self.bias: Any = (
            0.0 if given["alibi_slopes"] is None else wide(given["alibi_slopes"])[head] * (keys - positions)
        )
        if given["mask"] is not None:
            mask = np.broadcast_to(given["mask"], (batch, heads, queries, allocated))[example, head, rows]
            self.visible &= wide(mask) != (-np.inf if is_float(mask) else 0)
            self.bias = self.bias + finite(mask) if is_float(mask) else self.bias

    def of(self, q: Array, k: Array) -> tuple[Any, Any]:
        """Returns the scaled dot products, and the scores after soft-capping, biases and masking."""
        dots = self.scale * (q @ k.T)
        capped = self.cap * np.tanh(dots / self.cap) if self.cap else dots
        return dots, np.where(self.visible, capped + self.bias, -np.inf)


def for_rows(given: Arguments, rows: Array) -> Arguments:
    """Returns the attention call for those query rows alone. All that depends on their positions goes into its mask."""
    q = np.asarray(given["q"])
    scores = [[Scores(given, example, head, rows) for head in range(q.shape[1])] for example in range(len(q))]
    mask = np.array([[np.where(x.visible, x.bias, -np.inf) for x in heads] for heads in scores])
    return given.changed(q=q[:, :, rows], mask=mask, causal=False, window=(None, None), alibi_slopes=None, k_len=None)
