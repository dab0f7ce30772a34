"""The public names and signatures. Their snapshot makes each change show in a review."""

import inspect

import optax
import pytest

import fluxlike as fl
from fluxlike.core.names import KNOWN, code
from tests.helpers import ROOT, python


def signature(function):
    """The parameters and their defaults, without annotations."""

    def plain(parameter):
        default = parameter.default
        shown = (
            default
            if default is parameter.empty
            else type("Code", (), {"__repr__": lambda _: code(default)})()
        )
        return parameter.replace(annotation=parameter.empty, default=shown)

    return str(
        inspect.Signature([plain(p) for p in inspect.signature(function).parameters.values()])
    )


def members(name, cls):
    for member in sorted(dir(cls)):
        owner = next(base for base in cls.__mro__ if member in vars(base))
        inherited = owner is fl.Layer and cls is not fl.Layer
        wanted = member in ("__init__", "__call__") or not member.startswith(("_", "tree_"))
        if wanted and owner.__module__.startswith("fluxlike") and not inherited:
            value = getattr(cls, member)
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def public():
    names = {name: getattr(fl, name) for name in fl.__all__} | {"onehot": fl.onehot.onehot}
    return names | {f"models.{name}": getattr(fl.models, name) for name in fl.models.__all__}


def api():
    for name, value in public().items():
        if isinstance(value, type):
            yield f"class {name}"
            yield from members(name, value)
        else:
            yield name + signature(value)
    for module in (fl.layers, fl.losses, fl.onehot, fl.device):
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    yield from (f"in files: {name}" for name in sorted(KNOWN) if not name.startswith("_"))


def test_the_public_api_is_that_of_the_snapshot():
    assert list(api()) == (ROOT / "tests/data/api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*api(), sep="\n")


def test_importing_starts_nothing_prints_nothing_and_changes_no_setting():
    code = """
import os, sys, threading, jax
before = dict(jax.config.values), dict(os.environ)
import fluxlike
assert before == ({name: jax.config.values[name] for name in before[0]}, dict(os.environ))
assert not {"torch", "onnx", "matplotlib", "huggingface_hub"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end has started
assert len(jax.devices()) == 3
"""
    assert python("-c", code) == ""


def test_a_name_from_flux_says_what_to_write():
    from fluxlike.core import other_names

    assert set(other_names._RENAMED.values()) <= set(fl.__all__)
    for name, call in other_names._OPTIMISERS.items():
        assert hasattr(optax, call.partition("(")[0])
        with pytest.raises(AttributeError, match=r"write optax\."):
            getattr(fl, name)
    with pytest.raises(AttributeError, match="inside trainstep"):
        _ = fl.trainmode
