"""The layers that `trace_torch` makes."""

import abc
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.arrays import is_half, is_inexact
from fluxlike.core.error_paths import call_member, observe, place_of, set_place
from fluxlike.core.errors import InputError, InputTypeError, TrainingError
from fluxlike.core.layer import Layer, scope_of
from fluxlike.core.walk import fields
from fluxlike.inputs.convert import as_array, as_float
from fluxlike.interop.aten.patterns import filled, tensors_in
from fluxlike.interop.aten.program import WRITE, Block, Graph, Step, TracedProgram, parsed
from fluxlike.interop.aten.rules import RULES
from fluxlike.interop.aten.rules.table import apply, as_tensor
from fluxlike.interop.aten.run import Run
from fluxlike.passes.mode_warning import training_or_warn

_RETRACE = "Make that change in PyTorch, and trace the module again"
_COMPLEX = {"complex64", "complex128"}


class TorchPart(Layer):
    """A submodule's parameters, buffers and children, under PyTorch's names."""

    _description: str

    def __init__(self, module: Any) -> None:
        raise InputTypeError("this layer is made by fluxlike.trace_torch")

    def __getitem__(self, key: int | str) -> Any:
        """A child, as in an `nn.Sequential`, a `ModuleList` or a `ModuleDict`."""
        names = [name for name, value in fields(self).items() if callable(value)]
        return getattr(self, names[key] if isinstance(key, int) else key)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise InputTypeError(
            "a part of a traced module runs only within it. For its output use "
            "activations(model, x, at=[path]), or trace that submodule by itself"
        )


class TorchModule(TorchPart):
    """A traced module, which takes and gives what the module does."""

    _program: str

    @property
    def __signature__(self) -> inspect.Signature:
        """The names of its inputs, so that a container hands on those keywords."""
        names = filter(str.isidentifier, parsed(self._program).inputs)
        return inspect.Signature(
            [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names]
        )

    @compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = _ModelRun(self)
        graph = run.graph()
        given = _given(run.program, args, kwargs)
        inputs = {
            name: run.typed(name, value, jnp.dtype(dtype))
            for (name, value), dtype in zip(given.items(), graph.types, strict=True)
        }
        results = run.results(graph, inputs)
        for path, array in run.written.items():
            owner, _, name = path.rpartition(".")
            if run.parts[owner].training:
                Layer.update(run.parts[owner], **{name: array})  # a child may be called `update`
        return filled(graph.output, results)


class AdaptedPart(Layer):
    """Stands in a traced module for `layer`, one of its `linear_parts`, and changes its weight.

    A linear step gets `change(x)` added to its result. Any other reads `weight`, which has it in.
    """

    layer: Any
    transposed: bool

    @property
    @abc.abstractmethod
    def weight(self) -> jax.Array: ...

    @abc.abstractmethod
    def change(self, x: jax.Array) -> jax.Array: ...


def _linear_use(step: Step) -> tuple[str, int] | None:
    """If a step is its input times a part's weight: that part, and which argument the weight is."""
    is_plain = step.operator == "linear" or (step.operator == "addmm" and step.arguments[4] == 1)
    at = 1 if step.operator == "linear" else 2
    if not is_plain or not isinstance(weight := step.arguments[at], dict):
        return None
    owner, _, name = weight.get("state", "").rpartition(".")
    return (owner, at) if owner and name == "weight" else None


def linear_parts(model: TorchModule) -> dict[str, bool]:
    """The paths of its linear layers, and for each whether the weight is `(outputs, inputs)`."""
    program = parsed(model._program)
    graphs = (graph for graph in (program.test, program.train) if isinstance(graph, Graph))
    steps = (step for graph in graphs for block in graph.root.blocks() for step in block.own_steps)
    return {use[0]: step.operator == "linear" for step in steps if (use := _linear_use(step))}


def _given(program: TracedProgram, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The tensors among a call's arguments, by name."""
    given = dict(zip(program.positional, args, strict=False))
    tensors = {name for name, pattern in program.inputs.items() if "fixed" not in pattern}
    if (
        len(args) > len(given)
        or given.keys() & kwargs
        or not (tensors <= (given | kwargs).keys() <= program.inputs.keys())
    ):
        raise InputTypeError(
            f"the module was traced with ({', '.join(program.inputs)}), and takes just those; got "
            f"{len(args)} by position and {list(kwargs)} by name. Trace it as you will call it"
        )
    given |= kwargs
    return {
        place: value
        for name, pattern in program.inputs.items()
        if name in given
        for place, value in tensors_in(given[name], name, pattern)
    }


class _ModelRun(Run):
    """A run that follows what was done to the model: replaced parts, test mode and casts."""

    def __init__(self, model: TorchModule) -> None:
        super().__init__(parsed(model._program), self._array, self._draw)
        self.model = model
        self.parts: dict[str, TorchPart] = {"": model}
        self.replaced: dict[str, Any] = {}
        self.adapted: dict[str, AdaptedPart] = {}
        for path, description in self.program.parts.items():  # parents come first
            parent, _, name = path.rpartition(".")
            if parent in self.parts:
                part = getattr(self.parts[parent], name)
                if isinstance(part, AdaptedPart) and type(part.layer) is TorchPart:
                    self.adapted[path], part = part, part.layer
                is_own = type(part) is TorchPart and part._description == description
                (self.parts if is_own else self.replaced)[path] = part
        floats = {x.dtype.name for x in jax.tree.leaves(model) if is_inexact(x)} - _COMPLEX
        halves = floats & {"float16", "bfloat16"}
        self.is_narrow = bool(halves)
        # Where the graph names the type that the parameters had, their new type is meant. But
        # float32 is also what a module asks for where half precision will not do.
        now = halves or floats
        if len(now) == 1 and not (halves and self.program.floats == "float32"):
            self.types = {self.program.floats: jnp.dtype(*now)}

    def graph(self) -> Graph:
        test, train = self.program.test, self.program.train
        if train is test:
            return test
        if not (training_or_warn(self.model) or any(x.training for x in self.parts.values())):
            return test
        if isinstance(train, str):
            raise TrainingError(f"{train}. To train it as it runs in eval(), use testmode(model)")
        return (
            test
            if self._stays_in_test_mode(train, "") and self._can_use_test_graph(train, train.root)
            else train
        )

    def typed(self, name: str, value: Any, dtype: Any) -> jax.Array:
        """An input in the type that the example had."""
        dtype = jax.dtypes.canonicalize_dtype(self.types.get(dtype.name, dtype))
        array = as_array(value, name)
        if jnp.issubdtype(dtype, jnp.inexact):
            return array if self.is_narrow and is_half(array) else as_float(array, dtype)
        if is_inexact(array):
            raise InputTypeError(
                f"{name} was traced as {dtype}, got {array.dtype}. Trace the module with that "
                f"type, or if the values mean the same, use astype({dtype})"
            )
        return array.astype(dtype if dtype.kind == "b" else jnp.promote_types(array.dtype, dtype))

    def _draw(self, shape: tuple) -> jax.Array:
        if scope_of(self.model) is None:
            raise TrainingError(
                "the module draws random values in eval() mode too, as F.dropout does unless it is "
                "given training=self.training. If that is meant, use predict(model, x, key=key)"
            )
        return jax.random.uniform(Layer.rng(self.model), shape, jnp.float32)

    def _array(self, path: str) -> jax.Array:
        owner, _, name = path.rpartition(".")
        if owner not in self.parts:
            raise InputError(f"{owner} was replaced, but {path} is read outside it. {_RETRACE}")
        is_changed = name == "weight" and owner in self.adapted
        return getattr(self.adapted[owner] if is_changed else self.parts[owner], name)

    def step(self, step: Step, values: dict[int, Any]) -> Any:
        owner, at = _linear_use(step) or ("", 0)
        adapter = self.adapted.get(owner)
        if adapter is None or adapter.transposed != (step.operator == "linear"):
            return super().step(step, values)
        arguments = [
            adapter.layer.weight if index == at else self.argument(x, values)
            for index, x in enumerate(step.arguments)
        ]
        y = as_tensor(apply(step.operator, arguments, self.uniform))
        return y + adapter.change(as_tensor(arguments[at - 1]).astype(y.dtype))

    def _stays_in_test_mode(self, graph: Graph, path: str) -> bool:
        """Whether a part stays in test mode: by `testmode`, or as its statistics are frozen."""
        part = self.parts.get(path)
        if part is None or part.training:
            return False
        return part._blueprint.testmode or path in graph.writers

    def _test_block(self, block: Block) -> Block | None:
        """The same call in test mode, if it can stand in for this one."""
        twin = self.program.test.blocks.get((block.path, block.count))
        if twin is None or len(twin.inputs) != len(block.inputs):
            return None
        return twin if len(twin.outputs) == len(block.outputs) else None

    def _has_modes(self, block: Block) -> bool:
        """Whether a block's own steps differ between training and test mode."""
        twin = self.program.test.blocks.get((block.path, block.count))
        if twin is None:  # it runs in training alone
            names = [step.operator for step in block.own_steps]
            return WRITE in names or any(RULES[name].draws for name in names if name in RULES)
        return twin.outline != block.outline

    def _can_use_test_graph(self, graph: Graph, block: Block) -> bool:
        """Whether nothing in a block needs the training graph."""
        own = (inner for inner in block.blocks() if inner.path in self.parts)
        return all(
            self._stays_in_test_mode(graph, inner.path) for inner in own if self._has_modes(inner)
        )

    def body(self, graph: Graph, block: Block, values: dict[int, Any]) -> None:
        if graph is self.program.test or not self._stays_in_test_mode(graph, block.path):
            super().body(graph, block, values)
        elif (twin := self._test_block(block)) and self._can_use_test_graph(graph, block):
            inner = dict(zip(twin.inputs, map(values.get, block.inputs), strict=True))
            super().body(self.program.test, twin, inner)
            values.update(zip(block.outputs, map(inner.get, twin.outputs), strict=True))
        elif self._has_modes(block):
            raise TrainingError(
                "this part is frozen or in test mode, but the trace has no test mode for it alone. "
                "Thaw it, or apply testmode to the whole module that holds it"
            )
        else:
            super().body(graph, block, values)

    def block(self, graph: Graph, block: Block, values: dict[int, Any]) -> None:
        if block.path not in self.parts:
            self._call_replacement(block, values)
            return
        part = self.parts[block.path]
        try:
            self.body(graph, block, values)
        except Exception as error:
            if place_of(error) is None:
                set_place(error, self.model, block.path, part._description)
            raise
        if scope_of(part):
            outputs = as_tensor([values[number] for number in block.outputs])
            for layer in filter(None, [part, self.adapted.get(block.path)]):
                observe(layer, "", layer, outputs[0] if len(outputs) == 1 else tuple(outputs))

    def _call_replacement(self, block: Block, values: dict[int, Any]) -> None:
        if block.path not in self.replaced:
            holder = next(path for path in self.replaced if block.path.startswith(f"{path}."))
            raise InputError(
                f"{holder} was replaced, but the module calls {block.path}, which was in it. "
                "Replace the parts that are called, one by one"
            )
        if (len(block.inputs), len(block.outputs)) != (1, 1):
            raise InputError(
                f"{block.path} was replaced, but only a part that takes one tensor and gives one "
                f"can be. {_RETRACE}"
            )
        x = as_tensor(values[block.inputs[0]])
        y = call_member(self.model, block.path, self.replaced[block.path], x)
        values[block.outputs[0]] = as_array(y, f"the output of {block.path}")
