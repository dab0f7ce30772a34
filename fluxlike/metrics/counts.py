"""What the built-in losses tell a pass, so that a result need not depend on how data was split."""

from typing import Any, NamedTuple

import jax

from fluxlike.core.pass_state import Topic, open_passes


class Mean(NamedTuple):
    """A loss's result, with the number of its items, and of those that a mask kept."""

    value: jax.Array
    size: Any  # None if it is a sum
    kept: jax.Array | None


def note(mean: Mean) -> None:
    for pass_ in open_passes()[-1:]:
        if pass_.in_reach():
            pass_.log.append((Topic("mean", detail=mean.size), (mean.value, mean.kept)))


def noted() -> list[Mean]:
    """The means of the innermost pass so far, but not those that a transform has stacked."""
    entries = [entry for entry in open_passes()[-1].log if entry[0].kind == "mean"]
    return [Mean(value, topic.detail, kept) for topic, (value, kept) in entries if not value.ndim]
