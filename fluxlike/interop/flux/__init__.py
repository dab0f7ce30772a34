"""Weights from the files that Flux.jl's users save.

`load` drives it: `files` picks a variable, which `jld2` or `bson_jl` reads into `records`. `twins`
walks the model beside it, with `kinds` for Flux's structs and `settings` for what must agree.
"""

from fluxlike.interop.flux.load import load_flux

__all__ = ["load_flux"]
