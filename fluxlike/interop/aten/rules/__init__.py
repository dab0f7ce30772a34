"""One small function for each ATen operator, by family.

A rule takes its operator's arguments in the schema's order, without those on devices and memory.
Saved models name the operators, so a rule is never removed, and keeps its arguments.
"""

from fluxlike.interop.aten.rules import (
    elementwise,
    images,
    indexing,
    norms,
    products,
    random,
    reductions,
    resizing,
    sequences,
    shapes,
)
from fluxlike.interop.aten.rules.table import RULES

__all__ = [
    "RULES",
    "elementwise",
    "images",
    "indexing",
    "norms",
    "products",
    "random",
    "reductions",
    "resizing",
    "sequences",
    "shapes",
]
