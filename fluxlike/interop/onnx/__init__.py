"""Export to ONNX, by translating the program that JAX traces rather than layer classes.

`export` drives it. `axes` says which sizes are free, and `ranges` finds the values that the model
takes for them, which `guard` makes the file insist on. `translate` walks the program, `rules` turn
each primitive into nodes of a `graph`, `serialise` writes that graph, and `verify` runs the result
against JAX.
"""

from fluxlike.interop.onnx.axes import dynamic
from fluxlike.interop.onnx.export import export_onnx

__all__ = ["dynamic", "export_onnx"]
