"""Running a function over a private copy of a model, in training mode or in test mode."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from fluxlike.core.arrays import is_traced
from fluxlike.core.blueprint import rescoped
from fluxlike.core.errors import BadValue, warn
from fluxlike.core.layer import Layer, scope_of
from fluxlike.core.pass_state import Address, Cells, Log, Pass, Scope, open_passes
from fluxlike.core.paths import flatten
from fluxlike.core.tree import join
from fluxlike.core.walk import layers_in
from fluxlike.inputs import value_checks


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


# Names the operations that only repeat a pass. JAX 0.10 gives their checks new numbers each time.
SECOND_TRACE = "fluxlike_second_trace"


def checked_pass(
    f: Callable[[Any], Any], model: Any, key: jax.Array | None, *, training: bool
) -> tuple[Any, Any, value_checks.CheckResults]:
    """`f(copy)`, the model with its new buffers, and the answers of the traced checks."""
    try:
        result, after, log = run_pass(f, model, key, training=training)
    except ValueError as error:
        if "<a pass>" in str(error):  # JAX has shown the static data that differs
            error.add_note(
                "In a pass each layer knows its own path, so jax.tree.map cannot combine two of "
                "them. Use fluxlike.fmap(f, a, b), or hold the blocks in a fluxlike.Stack"
            )
        raise
    answers = value_checks.results(log)
    if any(topic == value_checks.UNSEEN for topic, _ in log):
        answers.good += _unseen_answers(f, model, key, training)
    return result, after, answers


def _unseen_answers(f: Callable[[Any], Any], model: Any, key: Any, training: bool) -> list:
    """The answers of checks under the user's own transforms, from a second trace of the pass.

    XLA keeps only as much of that trace as leads to a check.
    """

    def exposed(copy: Any) -> None:
        open_passes()[-1].log.append((value_checks.EXPOSE, None))
        f(copy)

    def again() -> None:
        run_pass(exposed, model, key, training=training)

    try:
        with jax.named_scope(SECOND_TRACE):
            error, _ = checkify.checkify(again)()
    except Exception as refusal:
        warn(
            "an index or a class is checked under a JAX transform opened inside the pass, and a "
            "bad one will only show as NaN. Use fluxlike.vmap or fluxlike.scan there "
            f"({refusal!s:.80})"
        )
        return []
    failures = [x.any() for x in jax.tree.leaves(error) if jnp.result_type(x) == jnp.bool_]
    if not is_traced(*failures) and any(jax.device_get(failures)):
        raise BadValue(
            "a class, an index or a label is out of range under a JAX transform opened inside the "
            "pass. To see which, use fluxlike.vmap or fluxlike.scan there, and leave out jit"
        )
    return [~failed for failed in failures if is_traced(failed)]
