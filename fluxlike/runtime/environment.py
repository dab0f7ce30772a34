"""What is around the program: a notebook, and the modules that extras install."""

import importlib
import sys
from types import ModuleType


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {module}, which comes with fluxlike's '{extra}' extra: "
            f'run `pip install ".[{extra}]"` in a clone of fluxlike'
        ) from error
