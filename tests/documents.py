"""Running the code in the manual and in the docstrings."""

import ast
import asyncio
import contextlib
import doctest
import importlib
import inspect
import io
import pkgutil
import re

import jax
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import ROOT

PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
# These need PyTorch, onnx or downloads, or train for long.
HEAVY_PAGES = [
    *(f"docs/{name}.md" for name in ("importing", "tracing", "models", "exporting")),
    *(f"docs/{name}.md" for name in ("generating", "fine-tuning", "quantising")),
    *(f"docs/examples/{name}.md" for name in ("pinn", "unet", "graph")),
]
MODULES = [found.name for found in pkgutil.walk_packages(fl.__path__, "fluxlike.")]
HEAVY_MODULES = [name for name in MODULES if name.startswith("fluxlike.interop")]


def blocks(page):
    """Each block of code, with the output that is shown right after it, or "" if none is."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```output\n(.*?)^```)?"
    return re.findall(pattern, (ROOT / page).read_text(), re.M | re.S)


def words_and_decimals(text):
    """A page may wrap its lines, and a trained model's figures vary with the machine."""
    parts = re.split(r"(-?\d+\.\d+)", text)
    return [part.split() for part in parts[::2]], [float(part) for part in parts[1::2]]


def run_page(page):
    """Run a page's blocks in order, with JAX's usual settings, and check what they print."""
    names = {"__name__": "page"}
    for index, (code, shown) in enumerate(blocks(page)):
        with jax.numpy_rank_promotion("allow"), contextlib.redirect_stdout(io.StringIO()) as out:
            exec(compile(code, f"{page}, block {index + 1}", "exec"), names)
        if shown:
            words, decimals = words_and_decimals(shown)
            expected = words, pytest.approx(decimals, abs=0.03)
            assert words_and_decimals(out.getvalue()) == expected, out.getvalue()


def examples(module_name):
    """The docstrings with examples in a module. doctest's own search misses the initialisers."""
    module = importlib.import_module(module_name)
    names = {"fl": fl, "np": np, "jax": jax, "jnp": jax.numpy, "optax": optax, "asyncio": asyncio}
    tree = ast.parse(inspect.getsource(module))
    nodes = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    ]
    parse = doctest.DocTestParser().get_doctest
    tests = [
        parse(ast.get_docstring(node) or "", names, node.name, module.__file__, node.lineno)
        for node in nodes
    ]
    return [test for test in tests if test.examples]


def failures(module_name):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    return [test.name for test in examples(module_name) if runner.run(test).failed]
