"""ResNet, with the stride of a bottleneck on its 3x3 convolution."""

import re
from typing import Any

import jax
import numpy as np

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import CheckpointError, InputError, public
from fluxlike.core.layer import Layer
from fluxlike.editing.replace import replace
from fluxlike.interop.torch.keys import read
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
from fluxlike.layers.initialisers import kaiming_normal
from fluxlike.models.config import Config
from fluxlike.models.hub import Repository, Source

STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
# The arguments that timm may record for a plain ResNet. Any value will do where there is None.
_TIMM_ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(
        ["num_classes", "zero_init_last", "drop_rate", "drop_path_rate", "drop_block_rate"]
    ),
    **{"in_chans": 3, "global_pool": "avg", "output_stride": 32},
}
# Only the order of numbered layers matters, so a convolution and its norm become n.0 and n.1.
_TIMM_NAMES = {
    r"^conv1\.": "stem.0.",
    r"^bn1\.": "stem.1.",
    r"^layer(\d)\.": r"stage\1.",
    r"\.conv(\d)\.": r".body.\1.0.",
    r"\.bn(\d)\.": r".body.\1.1.",
    r"\.downsample\.": ".shortcut.",
    r"^fc\.": "head.",
}
_TRANSFORMERS_NAMES = {
    r"^resnet\.": "",
    r"^embedder\.embedder\.": "stem.",
    **{rf"^encoder\.stages\.{stage}\.": f"stage{stage + 1}." for stage in range(4)},
    r"\.layer\.": ".body.",
    r"\.convolution\.": ".0.",
    r"\.normalization\.": ".1.",
    r"^classifier\.1\.": "head.",
}


def _conv_norm(
    size: int, inputs: int, outputs: int, stride: int = 1, activation: Any = identity
) -> list[Layer]:
    conv = CrossCor(
        (size, size), inputs, outputs, stride=stride, pad=size // 2, bias=False, init=kaiming_normal
    )
    return [conv, BatchNorm(outputs, activation)]


class ResidualBlock(Layer):
    """A block of a ResNet: `relu(body(x) + shortcut(x))`."""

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

    @compiled
    def __call__(self, x: jax.Array) -> jax.Array:
        return relu(self.body(x) + self.shortcut(x))


@public
def resnet(depth: int, *, classes: int | None = None, pretrained: Source | None = None) -> Chain:
    """A ResNet, a classifier of images, with new or pretrained weights.

    Args:
        depth: The number of layers: 18, 34, 50, 101 or 152.
        classes: The number of outputs: by default the pretrained model's, or 1000. A number that
            differs from the pretrained model's gives a new head.
        pretrained: A Hugging Face name such as `"timm/resnet18.a1_in1k"`, or a folder, that holds
            a ResNet of this depth from timm or Transformers. None gives random weights.

    Returns:
        A `Chain` of `stem`, `stage1` to `stage4`, `pool` and `head`. It takes `(N, H, W, 3)` images
        to `(N, classes)` logits.

    Examples:
        >>> fl.outputsize(fl.models.resnet(18, classes=10), (1, 64, 64, 3))
        (1, 10)
    """
    if depth not in STAGES:
        raise InputError(f"depth must be one of {list(STAGES)}, got {depth!r}")
    if pretrained is None:
        return _untrained(depth, 1000 if classes is None else classes)
    repository = Repository(pretrained)
    return pretrained_resnet(repository, repository.config(), depth, classes)


def depth_of(config: Config) -> int | None:
    """That of the ResNet that a config of timm or Transformers describes, if it does."""
    for depth, stages in STAGES.items():
        kind = "resnet", list(stages), "bottleneck" if depth >= 50 else "basic"
        if config.get("architecture") == f"resnet{depth}" or kind == tuple(
            map(config.get, ("model_type", "depths", "layer_type"))
        ):
            return depth
    return None


def _names(config: Config, depth: int) -> dict[str, str]:
    """How to rename a file's keys for `load_torch`, if its model is a plain ResNet."""
    what = f"a plain ResNet-{depth}"
    if config.get("model_type") is None:
        config.require(what, architecture=[f"resnet{depth}"], global_pool=["avg", None])
        for name, value in config.get("model_args", {}).items():
            if name not in _TIMM_ARGUMENTS or _TIMM_ARGUMENTS[name] not in (None, value):
                config.updated(model_args={name: value}).require(what, model_args=[{}])
        return _TIMM_NAMES
    config.require(
        what,
        model_type=["resnet"],
        depths=[list(STAGES[depth])],
        layer_type=["bottleneck" if depth >= 50 else "basic"],
        hidden_act=["relu", None],
        downsample_in_first_stage=[False, None],
        downsample_in_bottleneck=[False, None],
    )
    return _TRANSFORMERS_NAMES


def pretrained_resnet(source: Repository, config: Config, depth: int, classes: int | None) -> Chain:
    names, weights = _names(config, depth), dict[str, np.ndarray]()
    for path in source.files():
        for key, array in read(path).items():
            for pattern, new in names.items():
                key = re.sub(pattern, new, key)
            weights[key] = array
    own = len(weights.get("head.weight", ()))
    if classes is None and not own:
        raise CheckpointError(f"{source} has no head; pass classes= for a new one")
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
        outputs, blocks = (256 if bottleneck else 64) * 2**stage, []
        for index in range(count):
            stride = 2 if stage and not index else 1
            blocks.append(ResidualBlock(channels, outputs, stride=stride, bottleneck=bottleneck))
            channels = outputs
        layers[f"stage{stage + 1}"] = Chain(*blocks)
    return Chain(**layers, pool=Chain(GlobalMeanPool(), flatten), head=Dense(channels, classes))
