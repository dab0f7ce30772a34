"""The rules for JAX's primitives, one file a family. Importing a file registers its rules."""

from fluxlike.interop.onnx.rules import (
    bits,
    control,
    elementwise,
    indexing,
    layout,
    products,
    reductions,
)

__all__ = ["bits", "control", "elementwise", "indexing", "layout", "products", "reductions"]
