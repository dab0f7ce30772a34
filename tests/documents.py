"""Running the code in the manual and in the docstrings."""

import ast
import asyncio
import doctest
import importlib
import inspect
import pkgutil
import re

import jax
import numpy as np
import optax

import fluxlike as fl
from tests.helpers import ROOT

# These need PyTorch, onnx or downloads.
HEAVY_PAGES = ["docs/importing.md", "docs/tracing.md", "docs/models.md", "docs/exporting.md"]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
MODULES = [found.name for found in pkgutil.walk_packages(fl.__path__, "fluxlike.")]
HEAVY_MODULES = [name for name in MODULES if name.startswith("fluxlike.interop")]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run_page(page):
    """Run a page's blocks in order, with JAX's usual settings."""
    names = {"__name__": "page"}
    with jax.numpy_rank_promotion("allow"):
        for index, block in enumerate(blocks(page)):
            exec(compile(block, f"{page}, block {index + 1}", "exec"), names)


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
