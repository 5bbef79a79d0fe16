"""Bags of embeddings."""

from __future__ import annotations

from typing import Any

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields
from fuelcpu.ops._elementwise import cast
from fuelcpu.ops._index import embedding_backward, index_select
from fuelcpu.ops._packed import PackedWeight, Weight
from fuelcpu.ops._quantized import QuantizedWeight
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, run
from fuelcpu.ops._samples import Sample
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._types import Indices, Operand, Out

_op = family("movement", axes="")

_BAGS = "b:bags=512 j:size=20 m:rows=20000 n:width=64"


@Planner("table indices offsets? per_sample_weights? grad?")
def _bags(
    table: Spec, indices: Spec, offsets: Spec | None, weights: Spec | None, grad: Spec | None, *rest: Any
) -> Call:
    mode, include_last_offset, padding_index, rows_gathered_from = rest
    table.expect_rank(2)
    indices.expect_rank(1 if offsets else 2)
    rows, width = table.shape[0] if rows_gathered_from is None else rows_gathered_from, table.shape[1]
    fields: Fields = {"dtype": table.tag(), "index_dtype": indices.index_tag(), "indices": indices.size}
    fields |= {"reduction": scalars.one_of("mode", mode, ("sum", "mean", "max")), "bags": indices.shape[0]}
    fields |= {"rows": rows, "width": width, "gathered": rows_gathered_from is not None, "padding": -1}
    if offsets:
        offsets.expect_rank(1)
        bags = offsets.size - scalars.flag("include_last_offset", include_last_offset)
        fields |= {"offsets_dtype": offsets.index_tag(), "offsets": offsets.size}
        fields["bags"] = scalars.size("the number of bags", bags)
    if padding_index is not None:
        fields["padding"] = scalars.integer("padding_index", padding_index, -rows, rows - 1) % rows
    if weights:
        if mode != "sum":
            raise FuelValueError(f"mode is {mode!r}, expected 'sum', since there are per_sample_weights")
        weights.expect_like(table._replace(shape=indices.shape))
    if not grad:
        return Call(routines.EMBEDDING_BAG, fields, (fields["bags"], width), table.dtype)
    grad.expect_like(table._replace(shape=(fields["bags"], width)))
    return Call(routines.EMBEDDING_BAG, fields, (*indices.shape, width), table.working_dtype())


@_op(Sample(_BAGS, axes="mn bj:m", mode="sum"))
def embedding_bag(
    table: Weight,
    indices: Indices,
    offsets: Indices | None = None,
    mode: str = "mean",
    per_sample_weights: Operand | None = None,
    include_last_offset: bool = False,
    padding_index: int | None = None,
    *,
    out: Out = None,
) -> Array:
    """Looks up bags of the table's rows and reduces each by "sum", "mean" or "max", as PyTorch does.

    `indices` is `[bags, size]`, or is flat, with `offsets` giving the start of each bag. Indices equal to
    `padding_index` are skipped. An empty bag gives zeros.
    """
    rows = None
    if isinstance(table, PackedWeight | QuantizedWeight):
        indices = as_operand("indices", indices)
        rows, table = table.shape[0], index_select(table, indices.reshape(indices.size))
    options = mode, include_last_offset, padding_index, rows
    return run(_bags, options, out, table, indices, offsets, per_sample_weights, None)


@_op(Sample(_BAGS, axes="bn mn bj:m", mode="sum"), key="embedding_bag")
def embedding_bag_backward(
    grad: Operand,
    table: Operand,
    indices: Indices,
    offsets: Indices | None = None,
    mode: str = "mean",
    per_sample_weights: Operand | None = None,
    include_last_offset: bool = False,
    padding_index: int | None = None,
    *,
    out: Out = None,
) -> Array:
    """The gradient of `embedding_bag` for its table. In "max" mode, it goes to the bag's first row with the maximum."""
    table, options = as_operand("table", table), (mode, include_last_offset, padding_index, None)
    of_rows = run(_bags, options, None, table, indices, offsets, per_sample_weights, grad)
    if of_rows.dtype == table.dtype:
        return embedding_backward(of_rows, indices, table.shape[0], out=out)
    return cast(embedding_backward(of_rows, indices, table.shape[0]), table.dtype, out=out)
