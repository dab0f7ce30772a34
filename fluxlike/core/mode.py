"""Running a function over a private copy of a model, in training mode or in test mode."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from fluxlike.core.blueprint import rescoped
from fluxlike.core.layer import Layer, scope_of
from fluxlike.core.passes import Address, Cells, Log, Pass, Scope
from fluxlike.core.paths import flatten
from fluxlike.core.tree import join
from fluxlike.core.walk import layers_in


def join_pass(model: Any, pass_: Pass, addresses: Mapping[str, Address], prefix: str = "") -> Any:
    """A copy of a model whose layers are in a pass. `addresses` are by path."""

    def scope(path: str, layer: Layer) -> Scope:
        own = [(name, addresses.get(join(path, name))) for name in layer._blueprint.paths]
        return Scope(pass_, path, tuple((name, address) for name, address in own if address))

    return rescoped(model, scope, prefix)


def run_pass(
    f: Callable[[Any], Any], model: Any, key: jax.Array | None, *, training: bool
) -> tuple[Any, Any, Log]:
    """`f(copy)`, the model with the buffers that the copy wrote, and the log."""
    arrays, form = flatten(model)
    buffers = [use.value.index for use in form.uses if use.buffer and not use.frozen]
    pass_ = Pass(training, key, Cells(arrays, buffers if training else ()))
    addresses = {use.path: Address(use.value.index) for use in form.uses}
    with pass_.opened():
        result = f(join_pass(form.build(arrays), pass_, addresses))
        after = form.build(pass_.cells.read(Address(index)) for index in range(len(arrays)))
        return result, after, pass_.log


@contextlib.contextmanager
def watching(model: Any, watcher: Callable[[Scope, str, Any, Any], None]) -> Iterator[None]:
    """Call `watcher(scope, member, f, output)` after each layer or function in a pass has run.

    `member` is a function's path in its container, and empty for a layer.
    """
    scopes = filter(None, map(scope_of, layers_in(model).values()))
    before = {scope.pass_: scope.pass_.watcher for scope in scopes}
    for pass_ in before:
        pass_.watcher = watcher
    try:
        yield
    finally:
        for pass_, old in before.items():
            pass_.watcher = old
