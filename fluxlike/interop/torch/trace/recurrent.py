"""PyTorch's recurrent layers as one operator of our own. `torch.export` would unroll them."""

from typing import Any

import torch

KINDS = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


@torch.library.custom_op("fluxlike::recur", mutates_args=())
def recur(
    kind: str, x: torch.Tensor, state: list[torch.Tensor], weights: list[torch.Tensor], biased: bool
) -> list[torch.Tensor]:
    """One direction of one layer, with time first: every output, and then the last state."""
    first = [part[None] for part in state] if kind == "lstm" else state[0][None]
    y, *last = getattr(torch, kind)(x, first, weights, biased, 1, 0.0, False, False, False)
    return [y.contiguous(), *(part[0].clone() for part in last)]


@recur.register_fake
def _shapes(kind: str, x: Any, state: list, weights: list, biased: bool) -> list:
    return [x.new_empty(*x.shape[:2], state[0].shape[-1]), *(x.new_empty(s.shape) for s in state)]


def stacked(
    kind: str,
    x: torch.Tensor,
    first: Any,
    weights: list[torch.Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    both_ways: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    """What `torch.lstm` and its like do, given their arguments."""
    x = x.transpose(0, 1) if batch_first else x
    ways, lasts = 1 + both_ways, []
    count = len(weights) // (layers * ways)
    for layer in range(layers):
        x = torch.dropout(x, dropout, True) if layer and training and dropout else x
        outputs = []
        for backward in range(ways):
            index = layer * ways + backward
            state = [part[index] for part in (first if kind == "lstm" else [first])]
            own = weights[index * count : (index + 1) * count]
            y, *last = recur(kind, x.flip(0) if backward else x, state, own, biased)
            outputs.append(y.flip(0) if backward else y)
            lasts.append(last)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))
