"""The rules that translate ATen's ops into ours. Importing a module adds its family of rules to the table."""

from fuelcpu.torch._aten import convolution, indexing, movement, norms, pointwise, products, reductions, views
from fuelcpu.torch._aten.table import TABLE, Site, Unsupported, rule_for

__all__ = [
    "TABLE", "Site", "Unsupported", "convolution", "indexing", "movement", "norms", "pointwise", "products",
    "reductions", "rule_for", "views",
]  # fmt: skip
