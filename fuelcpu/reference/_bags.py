"""Bags of embeddings, and scatters that reduce."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, plain, wide


def _bags(
    rows: int, indices: Any, offsets: Any, weights: Any, include_last_offset: bool, padding_index: int | None
) -> Iterator[tuple[Array, Array]]:
    """Yields each bag's row indices, and their weights as a column."""
    indices = plain(indices).astype(np.intp)
    weights = np.ones(indices.size) if weights is None else wide(weights).ravel()
    if offsets is None:
        edges = np.arange(len(indices) + 1) * indices.shape[1]
    else:
        edges = np.array([*plain(offsets), *[indices.size] * (not include_last_offset)], np.intp)
    for bag in map(slice, edges[:-1], edges[1:]):
        kept = indices.ravel()[bag] != (-1 if padding_index is None else padding_index % rows)
        yield indices.ravel()[bag][kept], weights[bag][kept, None]


def _first_maxima(rows: Array) -> Array:
    """Returns the first row with each column's maximum. As in PyTorch, a NaN wins only if it is in the first row."""
    return np.asarray(np.where(np.isnan(rows[0]), 0, np.where(np.isnan(rows), -np.inf, rows).argmax(0)))


@op
def embedding_bag(
    table: Any,
    indices: Any,
    offsets: Any = None,
    mode: str = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_index: int | None = None,
) -> Any:
    table = wide(table)
    bags = [*_bags(len(table), indices, offsets, per_sample_weights, include_last_offset, padding_index)]
    result, columns = np.zeros((len(bags), table.shape[1])), np.arange(table.shape[1])
    for at, (rows, weights) in enumerate(bags):
        if len(rows) and mode == "max":
            result[at] = table[rows[_first_maxima(table[rows])], columns]
        elif len(rows):
            result[at] = (table[rows] * weights).sum(0) / (len(rows) if mode == "mean" else 1)
    return result


@op
def embedding_bag_backward(
    grad: Any,
    table: Any,
    indices: Any,
    offsets: Any = None,
    mode: str = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_index: int | None = None,
) -> Any:
    table = wide(table)
    result, columns = np.zeros(table.shape), np.arange(table.shape[1])
    bags = _bags(len(table), indices, offsets, per_sample_weights, include_last_offset, padding_index)
    for of_bag, (rows, weights) in zip(wide(grad), bags, strict=True):
        if len(rows) and mode == "max":
            result[rows[_first_maxima(table[rows])], columns] += of_bag
        elif len(rows):
            np.add.at(result, rows, of_bag * weights / (len(rows) if mode == "mean" else 1))
    return result


@op
def scatter_reduce(base: Any, indices: Any, src: Any, axis: int, reduce: str, include_self: bool = True) -> Any:
    base, src, indices = wide(base), wide(src), plain(indices).astype(np.intp)
    places = np.indices(src.shape)
    places[axis] = indices if indices.ndim == src.ndim else indices.reshape(-1, *[1] * (src.ndim - 1 - axis % src.ndim))
    counts = np.zeros(base.shape)
    np.add.at(counts, tuple(places), 1)
    combine, neutral = {"max": (np.maximum, -np.inf), "min": (np.minimum, np.inf)}.get(reduce[-3:], (np.add, -0.0))
    result = np.where(include_self | (counts == 0), base, neutral)
    combine.at(result, tuple(places), src)
    return result / np.maximum(counts + include_self, 1) if reduce == "mean" else result
