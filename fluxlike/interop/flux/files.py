"""Telling JLD2 from BSON, and picking the variable that holds the model."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from fluxlike.core.errors import CheckpointError, listed
from fluxlike.interop.flux import bson_jl, jld2
from fluxlike.interop.flux.records import Budget, Record, described, holds_arrays, spelled

_HDF5 = b"\x89HDF\r\n\x1a\n"
_JLD2_HEADER = 512  # bytes of text before HDF5's signature
_BSON_TYPES = b"\x01\x02\x03\x04\x05\x08\x0a\x10\x12"  # those that BSON.jl writes


def _opener(path: str) -> Any:
    """The `variables` function for a file's format, which its first bytes tell."""
    with open(path, "rb") as file:
        start, size = file.read(_JLD2_HEADER + len(_HDF5)), os.fstat(file.fileno()).st_size
    Budget().allocate(size)
    if start.startswith((b"HDF5-based Julia", _HDF5)) or start[_JLD2_HEADER:] == _HDF5:
        return jld2.variables
    if size > 4 and start[4] in _BSON_TYPES and int.from_bytes(start[:4], "little") == size:
        return bson_jl.variables
    raise CheckpointError(
        "it is truncated, or is neither a JLD2 nor a BSON.jl file. In Julia, write one with "
        'jldsave("model.jld2"; state=Flux.state(cpu(model)))'
    )


def _only_model(variables: Mapping[str, Callable[[], Any]]) -> tuple[str, Any]:
    values = {name: read() for name, read in variables.items()}
    models = [name for name, x in values.items() if isinstance(x, Record) and x.holds_arrays]
    if len(models) > 1:
        raise CheckpointError(
            f"{listed(models)} all hold arrays; pick one, as in name={models[0]!r}"
        )
    if not models:
        found = listed([f"{name} ({described(value)})" for name, value in values.items()])
        raise CheckpointError(
            f"none of its variables is a model: it has {found or 'none'}. "
            "Save Flux.state(cpu(model))"
        )
    return models[0], values[models[0]]


def _named(variables: Mapping[str, Callable[[], Any]], name: str) -> Any:
    """A variable, or what a dotted path leads to inside one."""
    place, *steps = [name] if name in variables else name.replace("/", ".").split(".")
    if place not in variables:
        raise CheckpointError(f"it has no variable {place!r}, only {listed(variables)}")
    value = variables[place]()
    for step in steps:
        fields = value.fields if isinstance(value, Record) else {}
        if spelled(step) not in fields:
            raise CheckpointError(
                f"{place} has no field {step!r}; it has {listed(fields) or 'none'}"
            )
        place, value = f"{place}.{step}", fields[spelled(step)]
    if not holds_arrays(value):
        raise CheckpointError(f"{name} holds no arrays; it is {described(value)}")
    return value


def read(path: str, name: str | None) -> tuple[str, Any]:
    """The name and value of a file's variable `name`, or of the only one that could be a model."""
    try:
        with _opener(path)(path) as variables:
            return _only_model(variables) if name is None else (name, _named(variables, name))
    except CheckpointError as error:
        raise CheckpointError(f"cannot load {path}: {error}") from None
