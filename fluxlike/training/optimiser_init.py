"""A new state of an optimiser, in its layout on the devices."""

import functools
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from fluxlike.compiling.functions import Compiled
from fluxlike.compiling.trace import Trace
from fluxlike.core import jaxprs
from fluxlike.core.arrays import total_bytes
from fluxlike.distributed.placement import Placement
from fluxlike.runtime import tuning
from fluxlike.training import optimiser_state
from fluxlike.training.optimise import checked_start

_HOST_BYTES = 256 << 20  # so much is sent sooner than a program that fills it is compiled


def _is_fill(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "broadcast_in_dim" and all(
        isinstance(x, Literal) and not np.ndim(x.val) for x in equation.invars
    )


def _fill(equation: JaxprEqn, operands: list) -> list:
    result: Any = equation.outvars[0].aval
    return [np.full(result.shape, operands[0], result.dtype)]


class OptimiserInit:
    """A function that makes an optimiser's first state, laid out as the parameters are.

    `optimizer.init` alone would put it on one device. A small state of constants, as Adam's zeros
    are, is made on the host, which saves a compilation.
    """

    def __init__(self, optimizer: Any, treedef: Any, params: list, place: Placement) -> None:
        init = functools.partial(checked_start, optimizer)
        self._trace = trace = Trace(
            lambda params: init(treedef.unflatten(params)), params, device=place.local
        )
        leaves = optimiser_state.leaves(trace.shapes, treedef)
        shardings = [
            place.for_state(x.value.shape, None if x.param is None else params[x.param])
            for x in leaves
        ]
        self.layout = optimiser_state.with_values(trace.shapes, shardings)
        is_small = total_bytes(trace.shapes) <= _HOST_BYTES
        self._compiled = None
        if not (is_small and not trace.constants and all(map(_is_fill, trace.jaxpr.eqns))):
            options = tuning.quick(place.local)
            self._compiled = Compiled(trace, params, options=options, out_shardings=shardings)
        self._place = place

    def __call__(self, params: list) -> Any:
        if self._compiled:
            return self._compiled(params)

        def placed(x: Any, like: Any, sharding: Any) -> jax.Array:
            x = x if isinstance(x, jax.Array) else np.asarray(x, like.dtype)
            return self._place.put(x, sharding)

        filled = self._trace.outputs.unflatten(
            jaxprs.evaluate(self._trace.jaxpr, [], params, bind=_fill)
        )
        return jax.tree.map(placed, filled, self._trace.shapes, self.layout)
