"""Export to ONNX, by translating the program that JAX traces rather than layer classes.

`export` drives it: `translate` walks the program, `rules` turn each primitive into nodes of a
`graph`, `serialise` writes that graph, and `verify` runs the result against JAX.
"""

from fluxlike.interop.onnx.export import export_onnx

__all__ = ["export_onnx"]
