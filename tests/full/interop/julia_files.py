"""Writing files of the structure that JLD2 and BSON.jl give theirs.

A dict stands for a named tuple, a list for a vector and a string for a symbol.
"""

import itertools

import bson
import h5py
import numpy as np

from tests.full.interop.julia import Struct


def state(value):
    """`Flux.state`: only containers, arrays and plain values, with `()` for all else."""
    if isinstance(value, Struct):
        return state(value.fields) if value.fields and "Random" not in value.kind else ()
    if isinstance(value, dict):
        return {name: state(item) for name, item in value.items()}
    return type(value)(map(state, value)) if isinstance(value, tuple | list) else value


def _stored_type(dtype):
    """HDF5's type for NumPy's. JLD2 stores a Bool, here a uint8, as a bit field."""
    if not dtype.names:
        return h5py.h5t.STD_B8LE if dtype == np.uint8 else h5py.h5t.py_create(dtype, logical=True)
    compound = h5py.h5t.create(h5py.h5t.COMPOUND, dtype.itemsize)
    for name, (field, offset) in dtype.fields.items():
        compound.insert(name.encode(), offset, _stored_type(field))
    return compound


class _Jld2:
    def __init__(self, file, options):
        self.group, self.options = file.create_group("_types"), options
        self.names, self.references = map(str, itertools.count()), {}

    def _reference(self, value):
        if id(value) not in self.references:
            if isinstance(value, list):
                data, options = np.array([*map(self._reference, value)], h5py.ref_dtype), {}
            elif isinstance(value, np.ndarray):
                data, options = value.T, self.options
            else:
                data, options = self.scalar(value), {}
            dataset = self.group.create_dataset(next(self.names), data=data, **options)
            self.references[id(value)] = dataset.ref
        return self.references[id(value)]

    def _inline(self, value):
        """A field's type and data, or None if it holds nothing."""
        if isinstance(value, np.ndarray | list):
            return h5py.ref_dtype, self._reference(value)
        if isinstance(value, str):
            return h5py.string_dtype(), value
        if isinstance(value, dict | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value, 1)
            fields = {str(name): field for name, item in items if (field := self._inline(item))}
            types = [(name, dtype) for name, (dtype, _) in fields.items()]
            return (np.dtype(types), tuple(data for _, data in fields.values())) if fields else None
        if value is None:
            return None
        return np.uint8 if isinstance(value, bool) else np.asarray(value).dtype, value

    def scalar(self, value):
        field = self._inline(value)
        return h5py.Empty("V1") if field is None else np.array(field[1], field[0])


def save_jld2(path, variables, **options):
    with h5py.File(path, "w", userblock_size=512) as file:
        writer = _Jld2(file, options)
        for name, value in variables.items():
            data = writer.scalar(state(value))
            file.create_dataset(name, (), h5py.Datatype(_stored_type(data.dtype).copy()))[()] = data
    with open(path, "r+b") as file:
        file.write(b"HDF5-based Julia Data Format, version 0.2.0\0")


def datatype(name, *parameters):
    return {"tag": "datatype", "name": name.split("."), "params": list(parameters)}


def _number_type(dtype):
    return datatype(f"Core.{dtype.name.title().replace('Ui', 'UI')}")


def lowered(value, shared):
    """A value as BSON.jl's documents. Every array goes to `shared`, as those used twice do."""
    if isinstance(value, np.ndarray):
        array = {"tag": "array", "type": _number_type(value.dtype), "size": list(value.shape)}
        entry = (len(shared) + 1, array | {"data": value.tobytes("F")})
        return {"tag": "backref", "ref": shared.setdefault(id(value), entry)[0]}
    if isinstance(value, np.generic):
        return {"tag": "struct", "type": _number_type(value.dtype), "data": value.tobytes()}
    if isinstance(value, str):
        return {"tag": "symbol", "name": value}
    if isinstance(value, list):
        return [lowered(item, shared) for item in value]
    if isinstance(value, tuple):
        return {"tag": "tuple", "data": lowered(list(value), shared)}
    if isinstance(value, dict):
        kind = datatype("Core.NamedTuple", lowered(tuple(value), shared), datatype("Core.Tuple"))
        return {"tag": "struct", "type": kind, "data": lowered([*value.values()], shared)}
    if isinstance(value, Struct):
        data = lowered([*value.fields.values()], shared)
        return {"tag": "struct", "type": datatype(value.kind), "data": data}
    return value


def save_bson(path, variables):
    shared = {}
    document = {name: lowered(value, shared) for name, value in variables.items()}
    path.write_bytes(bson.encode(document | {"_backrefs": [x for _, x in shared.values()]}))


def save_bson_state(path, variables):
    save_bson(path, state(variables))
