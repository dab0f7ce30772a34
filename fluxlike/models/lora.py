"""LoRA: training a small low-rank change to each weight, while the model stays as it is."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax

from fluxlike.core.arrays import is_half
from fluxlike.core.errors import InputError, public, warn
from fluxlike.core.layer import Layer
from fluxlike.core.paths import flatten, matching
from fluxlike.core.tree import join
from fluxlike.core.walk import layers_in, walk
from fluxlike.editing.freeze import freeze, thaw
from fluxlike.editing.replace import map_layers
from fluxlike.editing.rewrite import uses_of_parts, with_marks
from fluxlike.inputs import checks
from fluxlike.interop.aten.layer import TorchModule, TorchPart, linear_parts
from fluxlike.layers import Dense
from fluxlike.models import linear
from fluxlike.models.adapters import Adapter, LoRA, TorchLoRA, adapters_in
from fluxlike.models.quantized import QuantizedDense
from fluxlike.runtime.seeding import checked_key

T = TypeVar("T")
# `merge_lora` restores what was frozen before `lora`. The record is kept among each layer's frozen
# names, which follow it through any edit: {"bias"} gains "before lora:" and "before lora: bias".
# No array has such a name, so the record freezes nothing.
_BEFORE = "before lora:"
_TRAINED = "trained with lora: "  # likewise, for `save_adapter` after a later `freeze`
_TRACED = {flag: functools.partial(TorchLoRA, transposed=flag) for flag in (False, True)}


def adaptable(layers: dict[str, Layer]) -> dict[str, Callable[..., Adapter]]:
    """For the path of each linear layer, the class of its adapter."""
    found: dict[str, Callable[..., Adapter]] = {}
    for path, layer in layers.items():
        if isinstance(layer, Dense | QuantizedDense):
            found[path] = LoRA
        for name, transposed in linear_parts(layer).items() if type(layer) is TorchModule else ():
            if type(layers.get(join(path, name))) is TorchPart:
                found[join(path, name)] = _TRACED[transposed]
    return {path: found[path] for path in layers if path in found}


def _chosen(model: Any, globs: Sequence[str], trained: Sequence[str]) -> list[str]:
    """The paths of the layers to adapt."""
    layers = layers_in(model)
    paths = [*adaptable(layers)]
    named = linear.covered(
        model, globs, paths, "a Dense or a traced linear layer, which lora adapts"
    )
    tied = linear.tied(model, paths)
    left = [] if globs else [*tied, *linear.under(trained, paths)]

    def obstacle(path: str) -> str | None:
        if path in tied and isinstance(layers[path], TorchPart):
            return "has a tied weight, whose uses a trace does not tell apart"
        return linear.obstacle(path, layers)

    chosen = linear.without_obstacles(
        named if globs else [path for path in paths if path not in left],
        obstacle,
        refusal="cannot be adapted" if globs else None,
        warning="is frozen without an adapter, as it {}. To train it in full, name it in train=",
    )
    if not chosen:
        raise InputError("the model has no Dense to adapt that is not tied, or trained in full")
    return chosen


def check_unadapted(model: Any) -> None:
    if adapters_in(model):
        raise InputError("the model already has adapters; call merge_lora first")


def frozen_but(model: T, trained: Sequence[str]) -> T:
    """The model, frozen except under the globs `trained`, with a record for `merge_lora`."""
    check_unadapted(model)
    layers = layers_in(model)
    scales = [join(path, "scale") for path, x in layers.items() if isinstance(x, QuantizedDense)]
    if fixed := linear.under(trained, scales):
        raise InputError(
            f"{fixed[0].rpartition('.')[0]} is quantised, so it cannot be trained in full. Give "
            "quantize globs that leave it out"
        )
    model = freeze(with_marks(*flatten(model), _record_frozen))
    return with_marks(*flatten(thaw(model, *trained)), _record_trained) if trained else model


def _record_trained(_: str, layer: Layer) -> dict[str, Any]:
    frozen = layer._blueprint.frozen
    names = [use.path for use in walk(layer) if use.owner is layer and not use.frozen]
    return {"frozen": frozen | {_TRAINED + name for name in names}}


def as_trained(model: T) -> T:
    """The model, in which all that `lora` left trainable is trainable again."""

    def marks(_: str, layer: Layer) -> dict[str, Any]:
        frozen = layer._blueprint.frozen
        return {"frozen": frozenset(name for name in frozen if _TRAINED + name not in frozen)}

    return with_marks(*flatten(model), marks)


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
    unchanged. It also adapts quantised layers, and the linear layers of a traced module.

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
    is_several = isinstance(train, Iterable) and not isinstance(train, str)
    trained = form.counted(train if is_several else [train])
    matching(trained, [use.path for use in form.places])
    trained += linear.heads(layers)
    ready, classes, counter = frozen_but(model, trained), adaptable(layers), itertools.count()
    chosen = _chosen(model, globs, trained)

    def adapted(cls: Callable[..., Adapter], layer: Layer) -> Adapter:
        own = None if key is None else jax.random.fold_in(checked_key(key), next(counter))
        return cls(layer, rank=rank, alpha=alpha, key=own)

    for cls in dict.fromkeys(classes[path] for path in chosen):
        paths = [path for path in chosen if classes[path] is cls]
        ready = map_layers(functools.partial(adapted, cls), ready, *linear.exactly(ready, paths))
    return ready


def _record_frozen(_: str, layer: Layer) -> dict[str, Any]:
    frozen = layer._blueprint.frozen
    return {"frozen": frozen | {_BEFORE, *(f"{_BEFORE} {name}" for name in frozen)}}


def _restore_frozen(_: str, layer: Layer) -> dict[str, Any]:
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
        A quantised layer that had an adapter becomes a plain `Dense`, as rounding would undo the
        change.

    Examples:
        >>> fl.merge_lora(fl.lora(fl.Dense(3, 2)))
        Dense(3, 2)  # 8 parameters
    """
    if not (adapters := adapters_in(model)):
        raise InputError("the model has no adapters; pass what lora gave, or training made of it")
    if any(is_half(adapter.stored) for adapter in adapters.values()):
        warn(
            "merging into half-precision weights, such as bfloat16, rounds most small changes "
            "away. Use merge_lora(fluxlike.f32(model))"
        )
    uses = uses_of_parts(flatten(model)[1])
    if tied := [x for x in adapters if len(uses.get(join(x, "layer.weight"), ())) > len(uses[x])]:
        warn(f"the weight of {tied[0]} was tied, and only this use of it changes, so it is untied")
    return with_marks(*flatten(map_layers(Adapter.merged, model, Adapter)), _restore_frozen)
