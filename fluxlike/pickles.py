"""Keeping the first release's pickles open: the names that they use, and their older fields."""

import importlib
import sys
from collections.abc import Iterator
from typing import Any

import jax

from fluxlike import flat, values
from fluxlike.core import arrays, blueprint, edit, errors, layer, mode, paths, tree
from fluxlike.models import gpt_family, transformer
from fluxlike.training_pass import in_training

_MOVED = {
    "core.backends": "platforms",
    "core.init": "init",
    "core.seeding": "seeding",
    "interop.torch_functions": "interop.torch.functions",
    "interop.torch_modules": "interop.torch.modules",
    "interop.torch_weights": "interop.torch.weights",
    "training.data": "data.loader",
}


class _Structure:
    """A skeleton and its paths, with the ties as a treedef and the first use of each leaf."""

    skeleton: tree.Skeleton
    paths: tuple[str, ...]
    treedef: Any
    sources: tuple[int, ...]

    def fields(self) -> dict[str, Any]:
        routes = [] if self.treedef is None else list(_routes(self.treedef, ()))
        ties = tuple(
            (routes[i], routes[first]) for i, first in enumerate(self.sources) if i != first
        )
        return {"skeleton": self.skeleton, "paths": self.paths, "ties": ties}


def _routes(treedef: Any, route: blueprint.Route) -> Iterator[blueprint.Route]:
    if treedef == jax.tree.structure(0):
        yield route
    for index, child in enumerate(treedef.children()):
        yield from _routes(child, (*route, index))


def _load_blueprint(self: blueprint.Blueprint, state: dict[str, Any]) -> None:
    if "structure" in state:
        marks = {name: state[name] for name in ("frozen", "testmode", "arguments")}
        state = state["structure"].fields() | marks | {"scope": None}
    vars(self).update(state)


def _load_form(self: paths.Form, state: dict[str, Any]) -> None:
    if "structure" in state:
        outside = blueprint.Blueprint(**state["structure"].fields())
        state = {"outside": outside, "treedef": state["treedef"]}
    vars(self).update(state)


def _load_restructure(self: flat.Restructure, state: dict[str, Any]) -> None:
    if isinstance(state["_kept"], list):
        state = state | {"_kept": flat.untrained(state["_form"], state["_kept"])}
    vars(self).update(state)


for _old, _new in _MOVED.items():
    sys.modules[f"fluxlike.{_old}"] = importlib.import_module(f"fluxlike.{_new}")

for _owner, _name, _value in [
    (arrays, "IntegerOverflow", errors.IntegerOverflow),
    *((edit, name, getattr(values, name)) for name in ("bf16", "f16", "f32", "f64", "replace")),
    *((paths, name, getattr(values, name)) for name in ("fmap", "params", "state")),
    (layer, "Blueprint", blueprint.Blueprint),
    (layer, "_unflatten", blueprint.unflatten_layer),
    (mode, "in_training", in_training),
    *((transformer, name, getattr(gpt_family, name)) for name in ("GPT2", "gpt2")),
    (tree, "Structure", _Structure),
    (blueprint.Blueprint, "__setstate__", _load_blueprint),
    (paths.Form, "__setstate__", _load_form),
    (flat.Restructure, "__setstate__", _load_restructure),
]:
    setattr(_owner, _name, _value)
