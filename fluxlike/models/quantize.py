"""`quantize`: a model's weights in 8 or 4 bits."""

from typing import TypeVar

from fluxlike.core.errors import InputError, ShapeError, public
from fluxlike.core.walk import layers_in
from fluxlike.editing.freeze import freeze
from fluxlike.editing.replace import map_layers
from fluxlike.layers import Dense
from fluxlike.models import linear
from fluxlike.models.adapters import adapters_in
from fluxlike.models.quantized import QuantizedDense
from fluxlike.models.rounding import GROUP, checked_bits

T = TypeVar("T")


@public
def quantize(model: T, *globs: str, bits: int = 8, group: int = GROUP) -> T:
    """A copy in which each `Dense` keeps its weight as frozen integers of 8 or 4 bits.

    A weight is widened inside each product, in the gradient too, and is never kept wide. The result
    saves, moves, casts, generates and takes `lora`. A weight that is tied stays as it is.

    Args:
        model: A layer, or any structure of layers.
        *globs: Patterns for the paths of the layers to quantise, such as `"**.mlp"`. Without any,
            it takes every `Dense` but those in the `head` of a `bert` or a `vit`.
        bits: 8, with a scale for each output; or 4, with one for each `group` of an output's
            inputs. That scale is the best of several, by the squared error that it leaves.
        group: For 4 bits, an even number that divides each layer's inputs. Smaller groups are more
            exact, and have more scales.

    Returns:
        A new model. In each quantised layer, `integers` and `scale` take the place of `weight`.

    Examples:
        >>> layer = fl.quantize(fl.Dense(64, 8), bits=4)
        >>> {path: array.nbytes for path, array in fl.state(layer).items()}
        {'integers': 256, 'scale': 64, 'bias': 32}
    """
    (bits, group), layers = checked_bits(bits, group), layers_in(model)
    if adapters_in(model):
        raise InputError("the model has adapters; quantize before lora, or after merge_lora")
    dense = {path: layer for path, layer in layers.items() if isinstance(layer, Dense)}
    tied = linear.tied(model, [*dense])
    paths = [path for path in dense if path not in tied]
    named = linear.covered(model, globs, paths, "a Dense that is neither tied nor quantised")
    left = [] if globs else linear.under(linear.heads(layers), paths)
    paths = linear.without_obstacles(
        named if globs else [path for path in paths if path not in left],
        lambda path: linear.obstacle(path, layers),
        refusal="cannot be quantised" if globs else None,
        warning="is not quantised, as it {}",
    )
    if not paths:
        raise InputError("the model has no Dense to quantise that is neither tied nor a classifier")
    for path in paths:
        if (weight := dense[path].weight).dtype.kind == "c":
            raise InputError(f"{path or 'the layer'} has complex weights; leave it out with globs")
        if bits == 4 and weight.shape[-2] % group:
            raise ShapeError(
                f"{path or 'the layer'} has {weight.shape[-2]} inputs, which groups of {group} do "
                "not divide. Use 8 bits, or give quantize another group= or globs that leave it out"
            )

    def quantized(layer: Dense) -> QuantizedDense:
        inputs, outputs = layer.weight.shape
        bias = ["bias"] if "bias" in layer._blueprint.frozen else []
        new = QuantizedDense(inputs, outputs, layer.activation, bits=bits, group=group, init=layer)
        return freeze(new, "integers", "scale", *bias)

    return map_layers(quantized, model, *linear.exactly(model, paths))
