"""A traced module's program, which a model keeps as one string of JSON.

Checkpoints hold that string, so its form changes only with `VERSION`:

    {"version", "positional": [name], "inputs": {name: pattern}, "parts": {path: description},
     "floats": type, "constants": [[type, shape, base64]], "test": graph, "train": graph}

A pattern is described in `patterns.py`. "floats" is the type of most parameters. "train" is null if
it equals "test", and a message if the module's training could not be traced. A graph is

    {"shapes": [[formula]], "types": [type], "conditions": [formula], "may_be_one": [size],
     "steps": [[operator, [argument], [call]]], "results": [argument], "output": pattern}

Values are numbered: the inputs, and then each step's result. A call is `[path, count]`, and a step
lists those of the modules that it ran in, outermost first. An argument is plain JSON, a list of
arguments, or an object with one of the keys that `Run.argument` reads.
"""

import base64
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_fixed
from fluxlike.core.errors import CheckpointError, ShapeError
from fluxlike.interop.aten.rules import RULES
from fluxlike.interop.aten.sizes import Formula, names_in, text_of, value_of

VERSION = 1
# Steps that are not operators: one of several results, and a new value for a buffer.
ITEM, WRITE = "item", "write"


class Step(NamedTuple):
    """One call of an operator in a traced graph."""

    number: int
    operator: str
    arguments: list
    calls: list


@dataclasses.dataclass
class Block:
    """What one call of a module did, and the values that went in and came out."""

    path: str
    count: int
    body: list["Step | Block"]
    inputs: list[int]
    outputs: list[int]

    @property
    def own_steps(self) -> list[Step]:
        return [step for step in self.body if isinstance(step, Step)]

    @functools.cached_property
    def outline(self) -> list:
        """Its own operators and their settings, to compare with a block of another graph."""
        return [
            [step.operator, *(x for x in step.arguments if not [*values_in(x)])]
            for step in self.own_steps
        ]

    def blocks(self) -> Iterator["Block"]:
        yield self
        for inner in self.body:
            yield from inner.blocks() if isinstance(inner, Block) else ()


def values_in(argument: Any) -> Iterator[int]:
    """The numbers of the values that an argument refers to."""
    if isinstance(argument, dict) and "value" in argument:
        yield argument["value"]
    for item in argument if isinstance(argument, list) else ():
        yield from values_in(item)


def _block(call: Sequence, steps: list[Step], depth: int, last_use: dict[int, int]) -> Block:
    body: list[Step | Block] = []
    for inner, group in itertools.groupby(steps, lambda step: step.calls[depth : depth + 1]):
        run = list(group)
        body += [_block(inner[0], run, depth + 1, last_use)] if inner else run
    made = {step.number for step in steps}
    used = {number for step in steps for number in values_in(step.arguments)}
    end = max(made, default=0)
    outputs = [number for number in sorted(made) if last_use.get(number, -1) > end]
    return Block(call[0], call[1], body, sorted(used - made), outputs)


class Graph:
    """What a module does in one mode, for the sizes that meet some conditions."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.shapes: list[list[Formula]] = data["shapes"]
        self.types, self.conditions = data["types"], data["conditions"]
        self.may_be_one: list[str] = data["may_be_one"]
        self.results, self.output = data["results"], data["output"]
        steps = [Step(i, *step) for i, step in enumerate(data["steps"], len(self.shapes))]
        if unknown := {step.operator for step in steps} - {*RULES, ITEM, WRITE}:
            raise CheckpointError(f"it needs the operator {min(unknown)}; upgrade fluxlike")
        self.last_use = {n: step.number for step in steps for n in values_in(step.arguments)}
        self.last_use |= dict.fromkeys(values_in(self.results), len(self.shapes) + len(steps))
        self.writers = {s.arguments[0].rpartition(".")[0] for s in steps if s.operator == WRITE}
        self.root = _block(["", 0], steps, 0, self.last_use)
        self.blocks = {(block.path, block.count): block for block in self.root.blocks()}

    def sizes(self, shapes: dict[str, tuple]) -> dict[str, Any]:
        """The free sizes, from the inputs' shapes by name. Shapes that do not fit are an error."""
        sizes: dict[str, Any] = {}
        for (name, shape), formulas in zip(shapes.items(), self.shapes, strict=True):
            if len(shape) != len(formulas):
                raise _misfit(name, shape, formulas)
            for size, formula in zip(shape, formulas, strict=True):
                if isinstance(formula, str):
                    sizes.setdefault(formula, size)
        for (name, shape), formulas in zip(shapes.items(), self.shapes, strict=True):
            if tuple(shape) != tuple(value_of(formula, sizes) for formula in formulas):
                raise _misfit(name, shape, formulas)
        # The conditions never allow a size of 1. One that was seen to work so is tested as 2.
        ones = (name for name in self.may_be_one if not is_fixed(sizes[name]) or sizes[name] == 1)
        usual = sizes | {name: jax.core.max_dim(sizes[name], 2) for name in ones}
        for condition in self.conditions:
            if not value_of(condition, usual):
                given = ", ".join(f"{n} is {sizes[n]}" for n in dict.fromkeys(names_in(condition)))
                raise ShapeError(
                    f"the module was traced for {text_of(condition)}, and may do something else "
                    f"where {given}. If it takes that size, trace it with such an example"
                )
        return sizes


def _misfit(name: str, shape: tuple, formulas: list[Formula]) -> ShapeError:
    expected = ", ".join(map(text_of, formulas))
    return ShapeError(
        f"expected {name} in the shape ({expected}), in PyTorch's layout; got {tuple(shape)}. "
        "A size is fixed if the module takes it as a plain number, as len(x), int(n), math.sqrt(n) "
        "and loops do: write x.size(0) and n ** 0.5. If it was 1, trace it with a larger example"
    )


class TracedProgram:
    """A module's inputs, and its graphs for test mode and training."""

    def __init__(self, text: str) -> None:
        data = json.loads(text)
        if data["version"] > VERSION:
            raise CheckpointError("a later fluxlike traced this module; upgrade fluxlike")
        self.positional: list[str] = data["positional"]
        self.inputs: dict[str, Any] = data["inputs"]
        self.parts: dict[str, str] = data["parts"]
        self.floats: str = data["floats"]
        self.constants = [
            np.frombuffer(base64.b64decode(content), jnp.dtype(dtype)).reshape(shape)
            for dtype, shape, content in data["constants"]
        ]
        self.test = Graph(data["test"])
        train = data["train"]
        # None stands for the test graph, and a string says why training could not be traced.
        self.train: Graph | str = Graph(train) if isinstance(train, dict) else train or self.test


def constant(array: np.ndarray) -> list:
    """An array, as an entry of "constants"."""
    return [array.dtype.name, list(array.shape), base64.b64encode(array.tobytes()).decode()]


parsed = functools.lru_cache(maxsize=32)(TracedProgram)
