"""ResNet, with the stride of a bottleneck on its 3x3 convolution."""

from typing import Any

import jax

from fluxlike.core.errors import CheckpointError, public
from fluxlike.core.layer import Layer
from fluxlike.init import kaiming_normal
from fluxlike.interop.torch.weights import load_torch
from fluxlike.layers import (
    BatchNorm,
    Chain,
    CrossCor,
    Dense,
    GlobalMeanPool,
    MaxPool,
    flatten,
    identity,
    relu,
)
from fluxlike.models.pretrained import Source, resnet_weights
from fluxlike.values import replace

STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def _conv_norm(
    size: int, inputs: int, outputs: int, stride: int = 1, activation: Any = identity
) -> list[Layer]:
    conv = CrossCor(
        (size, size), inputs, outputs, stride=stride, pad=size // 2, bias=False, init=kaiming_normal
    )
    return [conv, BatchNorm(outputs, activation)]


class ResidualBlock(Layer):
    """`relu(body(x) + shortcut(x))`."""

    def __init__(self, inputs: int, outputs: int, *, stride: int, bottleneck: bool) -> None:
        if bottleneck:
            width = outputs // 4
            self.body = Chain(
                *_conv_norm(1, inputs, width, 1, relu),
                *_conv_norm(3, width, width, stride, relu),
                *_conv_norm(1, width, outputs),
            )
        else:
            self.body = Chain(
                *_conv_norm(3, inputs, outputs, stride, relu), *_conv_norm(3, outputs, outputs)
            )
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = Chain(*_conv_norm(1, inputs, outputs, stride)) if reshapes else identity

    def __call__(self, x: jax.Array) -> jax.Array:
        return relu(self.body(x) + self.shortcut(x))


@public
def resnet(depth: int, *, classes: int | None = None, pretrained: Source | None = None) -> Chain:
    """A ResNet of depth 18, 34, 50, 101 or 152, from `(N, H, W, 3)` images to logits.

    It is a `Chain` of `stem`, `stage1` to `stage4`, `pool` and `head`.

    Args:
        classes: The number of outputs: by default the pretrained model's, or 1000. A number that
            differs from the pretrained model's gives a new head.
        pretrained: A Hugging Face name such as `"timm/resnet18.a1_in1k"`, or a folder, that holds
            a ResNet of this depth from timm or Transformers.

    Examples:
        >>> fl.outputsize(fl.models.resnet(18, classes=10), (1, 64, 64, 3))
        (1, 10)
    """
    if depth not in STAGES:
        raise ValueError(f"depth must be one of {list(STAGES)}, got {depth!r}")
    if pretrained is None:
        return _untrained(depth, 1000 if classes is None else classes)
    weights = resnet_weights(pretrained, depth, STAGES[depth])
    own = len(weights.get("head.weight", ()))
    if classes is None and not own:
        raise CheckpointError(f"{pretrained} has no head; pass classes= for a new one")
    model = _untrained(depth, own if classes is None else classes)
    if classes in (None, own):
        return load_torch(model, weights)
    body = load_torch(
        replace(model, {"layers.head": identity}), weights, rename={"head": None} if own else None
    )
    return replace(body, {"layers.head": model["head"]})


def _untrained(depth: int, classes: int) -> Chain:
    bottleneck, channels = depth >= 50, 64
    layers: dict[str, Layer] = {
        "stem": Chain(*_conv_norm(7, 3, channels, 2, relu), MaxPool((3, 3), stride=2, pad=1))
    }
    for stage, count in enumerate(STAGES[depth]):
        outputs, blocks = (256 if bottleneck else 64) << stage, []
        for index in range(count):
            stride = 2 if stage and not index else 1
            blocks.append(ResidualBlock(channels, outputs, stride=stride, bottleneck=bottleneck))
            channels = outputs
        layers[f"stage{stage + 1}"] = Chain(*blocks)
    return Chain(**layers, pool=Chain(GlobalMeanPool(), flatten), head=Dense(channels, classes))
