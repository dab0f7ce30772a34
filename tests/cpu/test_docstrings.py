"""Every public callable explains each of its arguments, and what it returns."""

import inspect
import re

import pytest

import fluxlike as fl
from fluxlike.layers.initialisers import Initialiser
from tests.cpu.test_api import public


def callables():
    """Each one's name, its docstring and its signature. A class stands for its constructor."""
    for name, value in public().items():
        if isinstance(value, Initialiser):  # a user gives it its formula's options
            formula = inspect.signature(value._formula)
            options = list(formula.parameters.values())[2:]
            yield name, inspect.getdoc(value), formula.replace(parameters=options)
            continue
        if not isinstance(value, type):
            yield name, inspect.getdoc(value), inspect.signature(value)
            continue
        for member, method in inspect.getmembers(value, inspect.isfunction):
            if method is getattr(fl.Layer, member, None) and value is not fl.Layer:
                continue
            if member == "__init__":
                yield name, inspect.getdoc(value), inspect.signature(method)
            elif member == "__call__" or not member.startswith(("_", "tree_")):
                yield f"{name}.{member}", method.__doc__, inspect.signature(method)


def section(docstring, title):
    """The indented lines under a heading."""
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", inspect.cleandoc(docstring or ""), re.M)
    return found[1] if found else ""


def gaps(docstring, signature):
    explained = re.findall(r"^    \*{0,2}(\w+): \S", section(docstring, "Args"), re.M)
    names = [name for name in signature.parameters if name != "self"]
    if explained != names:
        yield f"Args has {explained}, and the signature {names}"
    if signature.return_annotation not in (None, "None") and not section(docstring, "Returns"):
        yield "there is no Returns"
    if not docstring:
        yield "there is no docstring"


@pytest.mark.parametrize(
    ("docstring", "signature"), [pytest.param(*rest, id=name) for name, *rest in callables()]
)
def test_a_public_callable_explains_its_arguments_and_its_result(docstring, signature):
    assert list(gaps(docstring, signature)) == []


def test_an_option_that_is_left_out_is_noticed():
    def scaled(x, *, by=2) -> float:
        """Multiply.

        Args:
            x: A number.
        """

    assert list(gaps(scaled.__doc__, inspect.signature(scaled))) == [
        "Args has ['x'], and the signature ['x', 'by']",
        "there is no Returns",
    ]
