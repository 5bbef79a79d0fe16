"""Views a product or a convolution as a stack of matrix products, from which elements or samples can be taken."""

import math
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import Arguments, is_float

_SAMPLED_ELEMENTS, _SAMPLED_SIDE = 1024, 32


class Factors:
    """The operands of addend + left @ right, whose elements are in the same order as those of the op's result."""

    def __init__(self, left: Array, right: Array, addend: Any = None) -> None:
        self.left, self.right, self.addend = left, right, np.asarray(0.0 if addend is None else addend)
        self.shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])

    def _columns(self, matrix: tuple[Any, ...], columns: Any) -> Any:
        return np.broadcast_to(self.right, self.shape[:-2] + self.right.shape[-2:])[matrix][:, columns]

    def _part(self, matrices: Any, rows: Any, columns: Any) -> "Factors":
        places = [np.unravel_index(matrix, self.shape[:-2]) for matrix in matrices]
        left, addend = (
            np.broadcast_to(self.left, self.shape[:-2] + self.left.shape[-2:]),
            np.broadcast_to(self.addend, self.shape),
        )
        return Factors(
            np.stack([left[at][rows] for at in places]),
            np.stack([self._columns(at, columns) for at in places]),
            np.stack([addend[at][np.ix_(rows, columns)] for at in places]),
        )

    def element(self, flat_index: int) -> "Factors":
        """Returns the 1x1 product that gives one element of the result."""
        matrix, row, column = np.unravel_index(flat_index, (math.prod(self.shape[:-2]), *self.shape[-2:]))
        return self._part([matrix], [row], [column])

    def _terms_of_columns(self) -> Any:
        """Counts the nonzero entries in each column of `right`."""
        return (self.right != 0).sum(-2)

    def sample(self) -> "Factors":
        """Returns a product of a few random rows and columns.

        They are drawn in proportion to their nonzero terms, since zeros make no rounding errors.
        """
        rng, (*batch, m, n) = np.random.default_rng(0), self.shape
        rows = min(m, _SAMPLED_ELEMENTS // min(n, _SAMPLED_SIDE))
        columns = min(n, _SAMPLED_ELEMENTS // rows)
        of_rows, of_columns = (
            np.broadcast_to(x, (*batch, x.shape[-1])).reshape(-1, x.shape[-1])
            for x in ((self.left != 0).sum(-1), self._terms_of_columns())
        )

        def drawn(weights: Array, count: int) -> Any:
            shares = weights / weights.sum() if weights.any() else None
            return rng.choice(len(weights), min(np.count_nonzero(weights) or 1, count), replace=False, p=shares)

        matrices = drawn(of_rows.mean(1) * of_columns.mean(1), _SAMPLED_ELEMENTS // (rows * columns))
        return self._part(matrices, drawn(of_rows[matrices].sum(0), rows), drawn(of_columns[matrices].sum(0), columns))


class Patches(Factors):
    """A convolution as one product for each image: the filters times its im2col matrix, which is built on demand.

    Along the summed axis, the channels of one filter tap are side by side.
    """

    def __init__(self, given: Arguments) -> None:
        self._images, filters = np.asarray(given["x"]), np.asarray(given["weight"])
        (count, _, *sides), taps = self._images.shape, math.prod(filters.shape[2:])
        numbers = np.arange(1.0, math.prod(sides) + 1).reshape(1, 1, *sides)
        sliding = {name: given[name] for name in ("stride", "padding", "dilation")}
        sources = ops.conv2d(numbers, np.eye(taps).reshape(taps, 1, *filters.shape[2:]), **sliding, winograd=False)
        self._sources = sources.reshape(taps, -1).astype(int) - 1
        """The pixel that each tap of each window reads, or -1 in the padding."""
        left, bias = np.moveaxis(filters, 1, -1).reshape(len(filters), -1), given["bias"]
        super().__init__(
            left, np.empty((count, 0, self._sources.shape[1])), None if bias is None else np.reshape(bias, (-1, 1))
        )

    def _terms_of_columns(self) -> Any:
        pixels = (self._images != 0).sum(1).reshape(len(self._images), -1)
        return sum(pixels[:, tap] * (tap >= 0) for tap in self._sources)

    def _columns(self, matrix: tuple[Any, ...], columns: Any) -> Any:
        image, sources = self._images[matrix], self._sources[:, columns]
        windows = np.where(sources < 0, 0, image.reshape(len(image), -1)[:, sources])
        return windows.swapaxes(0, 1).reshape(-1, len(columns))


def factors_of(given: Arguments) -> Factors | None:
    """Returns the call as `Factors`, or None unless it is a plain product or convolution of non-empty float arrays."""
    first, second = list[Any]([*given.values(), None])[:2]
    if not all(is_float(x) and x.size for x in (first, second)) or hasattr((given.whole or given).get("w"), "format"):
        return None
    if given.op == "linear":
        return Factors(first.reshape(-1, first.shape[-1]), second.T, given["bias"])
    if given.op in ("matmul", "fused_linear"):
        return Factors(np.atleast_2d(first), second[:, None] if second.ndim == 1 else second, given["bias"])
    return Patches(given) if given.op == "conv2d" and given["groups"] == 1 and given["layout"] is None else None
