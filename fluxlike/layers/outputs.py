"""The outputs of the layers inside a model."""

from collections.abc import Sequence
from typing import Any

import jax

from fluxlike.core.display import header
from fluxlike.core.errors import InputTypeError, public
from fluxlike.core.layer import Layer, scope_of
from fluxlike.core.pass_state import Scope, Topic
from fluxlike.core.paths import flatten, matches, matching
from fluxlike.core.tree import is_array, join
from fluxlike.core.walk import layers_in
from fluxlike.layers.containers import Chain
from fluxlike.layers.routing import Caller
from fluxlike.passes.run import checked_pass, watching


@public
def activations(
    chain: Any, x: Any, *, mask: Any = None, at: Sequence[str] | None = None, **keywords: Any
) -> Any:
    """The output of every layer of a chain, or with `at` of any layers inside any model.

    In a pass the model stays in its mode, and gradients flow through the outputs.

    Args:
        chain: A `Chain`, or with `at` any layer.
        x: The model's input.
        mask: Booleans over the input's leading axes, such as `(N, T)`, that are True where an item
            counts. It is handed to the layers that take `mask`.
        at: Globs for whole paths of layers, or of a container's functions. None takes the chain's
            own layers.
        **keywords: Handed to the model, as in a call of it.

    Returns:
        A tuple, or with `at` a dict by path. There, a layer that ran several times has a list, and
            the members of a `Stack` or an `Ensemble` have one output, stacked along a new first
            axis.

    Examples:
        >>> model = fl.Chain(fl.Dense(4, 3), fl.Chain(fl.Dense(3, 2), fl.relu))
        >>> [y.shape for y in fl.activations(model, jnp.ones(4))]
        [(3,), (2,)]
        >>> list(fl.activations(model, jnp.ones(4), at=["layers.1.layers.*"]))
        ['layers.1.layers.0', 'layers.1.layers.1']
    """
    if at is None:
        if not isinstance(chain, Chain):
            raise InputTypeError(
                f"activations takes a Chain, got {header(chain)}; for others, pass at="
            )
        call, outputs = Caller(chain, mask, keywords), []
        keys = chain.layers if isinstance(chain.layers, dict) else range(len(chain))
        for key, layer in zip(keys, chain, strict=True):
            x = call(f"layers.{key}", layer, x)
            outputs.append(x)
        return tuple(outputs)
    if not isinstance(chain, Layer):
        raise InputTypeError(f"activations takes a layer, got {chain!r:.60}")
    globs = flatten(chain)[1].counted([at] if isinstance(at, str) else at)
    keywords |= {} if mask is None else {"mask": mask}
    if any(map(scope_of, layers_in(chain).values())):
        return _outputs(chain, globs, x, keywords)
    return checked_pass(lambda m: _outputs(m, globs, x, keywords), chain, None, training=False)[0]


def _outputs(model: Layer, globs: list[str], x: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    scopes = {path: scope for path, m in layers_in(model).items() if (scope := scope_of(m))}
    paths = {(scope.pass_, scope.path): path for path, scope in scopes.items()}
    starts = {scope.pass_: len(scope.pass_.log) for scope in scopes.values()}
    ran: dict[str, None] = {}

    def watcher(scope: Scope, member: str, _: Any, output: Any) -> None:
        if (scope.pass_, scope.path) not in paths:
            return
        path = join(paths[scope.pass_, scope.path], member)
        ran[path] = None
        if any(isinstance(x, str) and matches(x, path, beneath=False) for x in globs):
            scope.pass_.check_reach(f"{path}, whose output activations() wants,")
            arrays = jax.tree.map(lambda y: y if is_array(y) else None, output)
            scope.pass_.log.append((Topic("output", path=path), arrays))

    with watching(model, watcher):
        model(x, **keywords)
    found: dict[str, list] = {path: [] for path in matching(globs, ran, beneath=False)}
    for pass_, start in starts.items():
        for topic, value in pass_.log[start:]:
            if topic.kind == "output" and topic.path in found:
                found[topic.path].append(value)
    return {path: values[0] if len(values) == 1 else values for path, values in found.items()}
