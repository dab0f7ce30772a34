"""LoRA: training a small low-rank change to each weight, while the model stays as it is."""

import glob
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.arrays import at_least_f32, is_half, is_traced
from fluxlike.core.errors import InputError, listed, public, warn
from fluxlike.core.layer import Layer, remake
from fluxlike.core.paths import flatten, matches, matching
from fluxlike.core.tree import join
from fluxlike.core.walk import fields, layers_in
from fluxlike.editing.freeze import freeze, thaw
from fluxlike.editing.replace import map_layers
from fluxlike.editing.rewrite import uses_of_parts, with_marks
from fluxlike.inputs import checks
from fluxlike.kernels.precision import matmul
from fluxlike.layers import Dense, SpectralNorm, WeightNorm
from fluxlike.layers.basic import activate, input_of, plus_bias
from fluxlike.layers.initialisers import kaiming_uniform, param, zeros
from fluxlike.models.family import Configured
from fluxlike.runtime.seeding import checked_key

T = TypeVar("T")
_DOWN = kaiming_uniform(gain=3**-0.5)  # within one over the root of the inputs
# `lora` adds this to each layer's frozen names, alone and before each name that it found there.
# No array has such a name, so they freeze nothing, and they follow the layer through any edit.
_BEFORE = "before lora:"


class LoRA(Layer):
    """A `Dense` whose weight is `layer.weight + alpha / rank * down @ up`."""

    def __init__(self, layer: Dense, *, rank: int, alpha: float, key: Any = None) -> None:
        inputs, outputs = layer.weight.shape
        dtype = jnp.promote_types(layer.weight.dtype, jnp.float32)
        self.layer = layer
        self.down = _beside(param((inputs, rank), _DOWN, key=key, dtype=dtype), layer.weight)
        self.up = _beside(param((rank, outputs), zeros, dtype=dtype), layer.weight)
        self.scale = alpha / rank

    @property
    def weight(self) -> jax.Array:
        """With the change, so that code which reads a weight does not miss it."""
        change = self.scale * jnp.matmul(self.down, self.up, precision="highest")
        return (at_least_f32(self.layer.weight) + change).astype(self.layer.weight.dtype)

    @property
    def bias(self) -> jax.Array | None:
        return self.layer.bias

    def merged(self) -> Dense:
        return remake(self.layer, fields(self.layer) | {"weight": self.weight})

    @compiled
    def __call__(self, x: Any) -> jax.Array:
        weight = self.layer.weight
        x = input_of(weight, x)
        down, up = self.down.astype(weight.dtype), self.up.astype(weight.dtype)
        y = matmul(x, weight) + matmul(self.scale * matmul(x, down), up)
        return activate(self.layer.activation, plus_bias(y, self.layer.bias))


def _beside(array: jax.Array, weight: Any) -> jax.Array:
    """A new array, whole on each device that holds a weight."""
    if is_traced(array, weight) or not getattr(weight, "committed", False):
        return array
    mesh = getattr(weight.sharding, "mesh", None)
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P()) if mesh else weight.sharding)


def _obstacle(path: str, layers: dict[str, Layer]) -> str | None:
    """Why a `Dense` cannot be adapted, if it cannot."""
    if type(layers[path]).__call__ is not Dense.__call__:
        return "has a __call__ of its own"
    wrappers = [place for place, x in layers.items() if isinstance(x, WeightNorm | SpectralNorm)]
    if any(join(place, "layer") == path for place in wrappers):
        return "has its weight computed by a norm; unwrap() that first"
    return None


def _chosen(model: Any, globs: Sequence[str], trained: Sequence[str]) -> list[str]:
    """The paths of the layers to adapt."""
    layers = layers_in(model)
    dense = [path for path, layer in layers.items() if isinstance(layer, Dense)]
    for pattern in globs:
        if not isinstance(pattern, str) or not any(matches(pattern, path) for path in dense):
            names = {
                f"'**.{path.rpartition('.')[2]}'": None for path in dense if not path[-1:].isdigit()
            }
            raise InputError(
                f"{pattern!r} matches nothing that is or holds a Dense, and lora adapts only "
                f"those. Pass globs one by one, such as {listed(names or dense)}"
            )
    chosen = [path for path in dense if any(matches(pattern, path) for pattern in globs)]
    if not globs:
        uses = uses_of_parts(flatten(model)[1])
        untied = [path for path in dense if len(uses[join(path, "weight")]) == len(uses[path])]
        chosen = [path for path in untied if not any(matches(x, path) for x in trained)]
    for path in list(chosen):
        if obstacle := _obstacle(path, layers):
            if globs:
                raise InputError(f"{path} cannot be adapted, as it {obstacle}")
            warn(
                f"{path} is frozen without an adapter, as it {obstacle}. To train it in full, name "
                "it in train="
            )
            chosen.remove(path)
    if not chosen:
        raise InputError("the model has no Dense to adapt that is not tied, or trained in full")
    return chosen


@public
def lora(
    model: T,
    *globs: str,
    rank: int = 8,
    alpha: float = 16,
    train: str | Sequence[str] = (),
    key: jax.Array | None = None,
) -> T:
    """A copy in which each `Dense` has a trainable change of low rank, and all else is frozen.

    A weight becomes `weight + alpha / rank * down @ up`. `up` starts at zero, so the outputs start
    unchanged.

    Args:
        model: A layer, or any structure of layers.
        *globs: Patterns for the paths of the layers to adapt, such as `"**.q_proj"`. Without any,
            it adapts every `Dense` that is not tied or trained in full.
        rank: The inner size of the change: `down` is `(inputs, rank)` and `up` `(rank, outputs)`.
        alpha: Scales the change, by `alpha / rank`.
        train: A pattern, or several, for the paths of what is trained in full. The `head` of a
            `bert` or a `vit` always is.
        key: A JAX random key for the initial `down`. None draws from the stream that `seed` sets.

    Returns:
        A new model. Each adapted `Dense` moves from `path` to `path.layer`, beside `path.down` and
        `path.up`, which are float32 in a half-precision model too.

    Examples:
        >>> model = fl.lora(fl.Chain(fl.Dense(64, 64), fl.Dense(64, 2)), rank=4, train="layers.1")
        >>> list(fl.state(model, trainable=True))
        ['layers.0.down', 'layers.0.up', 'layers.1.weight', 'layers.1.bias']
    """
    rank, alpha = checks.integer("rank", rank), checks.real("alpha", alpha)
    layers, form = layers_in(model), flatten(model)[1]
    if any(isinstance(layer, LoRA) for layer in layers.values()):
        raise InputError("the model already has adapters; call merge_lora first")
    trained = [train] if isinstance(train, str) else list(train)
    matching(trained, [use.path for use in form.places])
    trained += [
        glob.escape(join(path, "head"))
        for path, layer in layers.items()
        if isinstance(layer, Configured) and getattr(layer, "head", None) is not None
    ]
    chosen = _chosen(model, globs, trained)
    counter = itertools.count()

    def adapted(layer: Dense) -> LoRA:
        own = None if key is None else jax.random.fold_in(checked_key(key), next(counter))
        return LoRA(layer, rank=rank, alpha=alpha, key=own)

    model = freeze(with_marks(*flatten(model), _remembered))
    model = thaw(model, *trained) if trained else model
    return map_layers(adapted, model, *(glob.escape(path) or Dense for path in chosen))


def _remembered(_: str, layer: Layer) -> dict[str, Any]:
    frozen = layer._blueprint.frozen
    return {"frozen": frozen | {_BEFORE, *(f"{_BEFORE} {name}" for name in frozen)}}


def _recalled(_: str, layer: Layer) -> dict[str, Any]:
    if _BEFORE not in (frozen := layer._blueprint.frozen):
        return {}
    names = [name.removeprefix(f"{_BEFORE} ") for name in frozen if name.startswith(f"{_BEFORE} ")]
    return {"frozen": frozenset(names)}


@public
def merge_lora(model: T) -> T:
    """Add the changes that `lora` has learned to the weights, and remove the adapters.

    Args:
        model: What `lora` gave, or what training made of it. Convert a half-precision model with
            `f32` first, or most small changes are rounded away.

    Returns:
        A new model with the layers that `lora` was given. What `lora` froze is trainable again.

    Examples:
        >>> fl.merge_lora(fl.lora(fl.Dense(3, 2)))
        Dense(3, 2)  # 8 parameters
    """
    adapters = {path: x for path, x in layers_in(model).items() if isinstance(x, LoRA)}
    if not adapters:
        raise InputError("the model has no adapters; pass what lora gave, or training made of it")
    if any(is_half(adapter.layer.weight) for adapter in adapters.values()):
        warn(
            "merging into half-precision weights, such as bfloat16, rounds most small changes "
            "away. Use merge_lora(fluxlike.f32(model))"
        )
    uses = uses_of_parts(flatten(model)[1])
    if tied := [x for x in adapters if len(uses[join(x, "layer.weight")]) > len(uses[x])]:
        warn(f"the weight of {tied[0]} was tied, and only this use of it changes, so it is untied")
    return with_marks(*flatten(map_layers(LoRA.merged, model, LoRA)), _recalled)
