"""ResNet, with the stride of a bottleneck on its 3x3 convolution."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import CheckpointError, InputError, public
from fluxlike.core.layer import Layer
from fluxlike.core.walk import fields
from fluxlike.editing.state import state
from fluxlike.inputs import checks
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
from fluxlike.layers.initialisers import Init, glorot_uniform, kaiming_normal
from fluxlike.models.config import Config
from fluxlike.models.family import Family
from fluxlike.models.hub import Repository, Source
from fluxlike.models.loading import filled
from fluxlike.models.tables import Table
from fluxlike.runtime.seeding import next_raw_key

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
_PARTS = "stem", "stage1", "stage2", "stage3", "stage4", "pool", "head"


def _conv_norm(
    init: Init, size: int, inputs: int, outputs: int, stride: int = 1, activation: Any = identity
) -> list[Layer]:
    conv = CrossCor(
        (size, size), inputs, outputs, stride=stride, pad=size // 2, bias=False, init=init
    )
    return [conv, BatchNorm(outputs, activation)]


class ResidualBlock(Layer):
    """A block of a ResNet: `relu(body(x) + shortcut(x))`."""

    def __init__(
        self, inputs: int, outputs: int, *, stride: int, bottleneck: bool, init: Init
    ) -> None:
        if bottleneck:
            width = outputs // 4
            self.body = Chain(
                *_conv_norm(init, 1, inputs, width, 1, relu),
                *_conv_norm(init, 3, width, width, stride, relu),
                *_conv_norm(init, 1, width, outputs),
            )
        else:
            self.body = Chain(
                *_conv_norm(init, 3, inputs, outputs, stride, relu),
                *_conv_norm(init, 3, outputs, outputs),
            )
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = (
            Chain(*_conv_norm(init, 1, inputs, outputs, stride)) if reshapes else identity
        )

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
        return _untrained(
            depth, 1000 if classes is None else classes, kaiming_normal, glorot_uniform
        )
    repository = Repository(pretrained)
    _check_plain(config := repository.config(), depth)
    return ResNetFamily().load(repository, config, jnp.float32, classes=classes)


def depth_of(config: Config) -> int | None:
    """The depth of the ResNet that a config of timm or Transformers describes, or None."""
    for depth, stages in STAGES.items():
        kind = "resnet", list(stages), "bottleneck" if depth >= 50 else "basic"
        if config.get("architecture") == f"resnet{depth}" or kind == tuple(
            map(config.get, ("model_type", "depths", "layer_type"))
        ):
            return depth
    return None


def _fields(depth: int) -> dict[str, Any]:
    """A plain ResNet, as Transformers describes it."""
    return {
        **{"model_type": "resnet", "depths": list(STAGES[depth]), "hidden_act": "relu"},
        **{"layer_type": "bottleneck" if depth >= 50 else "basic", "num_channels": 3},
        "embedding_size": 64,
        "hidden_sizes": [(256 if depth >= 50 else 64) * 2**stage for stage in range(4)],
        **{"downsample_in_first_stage": False, "downsample_in_bottleneck": False},
    }


def _check_plain(config: Config, depth: int) -> None:
    what = f"a plain ResNet-{depth}"
    if config.get("model_type") is None:
        config.require(what, architecture=[f"resnet{depth}"], global_pool=["avg", None])
        for name, value in config.get("model_args", {}).items():
            if name not in _TIMM_ARGUMENTS or _TIMM_ARGUMENTS[name] not in (None, value):
                config.updated(model_args={name: value}).require(what, model_args=[{}])
        return
    plain = _fields(depth)
    required = {name: [plain.pop(name)] for name in ("model_type", "depths", "layer_type")}
    config.require(what, **required, **{name: [x, None] for name, x in plain.items()})


def _table(depth: int, *, timm: bool) -> Table:
    names = {}

    def add(ours: str, index: int, by_timm: tuple[str, str], by_transformers: str) -> None:
        """A convolution and its norm, the pair at `index` in a chain."""
        own = f"{by_transformers}.convolution", f"{by_transformers}.normalization"
        names[f"{ours}.{2 * index}"], names[f"{ours}.{2 * index + 1}"] = by_timm if timm else own

    add("stem", 0, ("conv1", "bn1"), "embedder.embedder")
    for stage, count in enumerate(STAGES[depth]):
        for block in range(count):
            ours, short = f"stage{stage + 1}.{block}", f"layer{stage + 1}.{block}"
            long = f"encoder.stages.{stage}.layers.{block}"
            for index in range(3):
                by_timm = f"{short}.conv{index + 1}", f"{short}.bn{index + 1}"
                add(f"{ours}.body", index, by_timm, f"{long}.layer.{index}")
            by_timm = f"{short}.downsample.0", f"{short}.downsample.1"
            add(f"{ours}.shortcut", 0, by_timm, f"{long}.shortcut")
    head = {"head": "fc" if timm else "classifier.1"}
    return Table("resnet", names, blocks="", block={}, head=head, ignored=r"num_batches_tracked$")


class ResNetFamily(Family):
    """How a ResNet is described in the files of Transformers, and of timm, which has no type."""

    model, types, dropouts = Chain, ("resnet",), ()

    def holds(self, model: Any) -> bool:
        return type(model) is Chain and tuple(fields(model)["layers"]) == _PARTS

    def _depth(self, config: Config) -> int:
        if (depth := depth_of(config)) is None:
            raise config.refusal("depths", f"fluxlike has only plain ResNets of {[*STAGES]} layers")
        return depth

    def settled(self, config: Config) -> Config:
        _check_plain(config, self._depth(config))
        return config

    def table(self, config: Config) -> Table:
        return _table(self._depth(config), timm=config.get("model_type") is None)

    def build(self, config: Config, init: Init) -> Layer:
        return _untrained(self._depth(config), config.classes(), init, init)

    def describe(self, model: Any) -> Config:
        counts = [len(model[name]) for name in _PARTS[1:5]]
        kind = "bottleneck" if len(model["stage1"][0].body) > 4 else "basic"
        config = Config({"model_type": "resnet", "depths": counts, "layer_type": kind})
        if not isinstance(head := model["head"], Dense):
            raise CheckpointError("Transformers' ResNet ends with a Dense; use fluxlike.save")
        config = config.updated(**_fields(self._depth(config))).with_classes(head.weight.shape[1])
        return config.updated(architectures=["ResNetForImageClassification"])

    def load(
        self, repository: Repository, config: Config, dtype: Any, bits: Any = None, **head: Any
    ) -> Any:
        if bits is not None:
            raise InputError("bits= is for Dense layers, and a ResNet has only one; leave it out")
        table, classes = self.table(config), head.get("classes")
        tensors = table.by_key(repository.tensors())
        own = next((x.shape[0] for key, x in tensors.items() if table.is_head(key)), 0)
        if classes is None and not own:
            raise CheckpointError(f"{repository} has no head; pass classes= for a new one")
        classes = own if classes is None else checks.integer("classes", classes)
        shapes, form = self.outline(config.with_classes(classes))
        places, new = table.places(shapes, form), {}
        # A seed gives the head, and later layers, the same weights as after a new ResNet's body.
        for _ in range(sum(x.ndim == 4 for x in shapes)):
            next_raw_key()
        drawn = Dense(shapes[-2].shape[0], classes)
        if classes != own:
            new = {f"layers.head.{name}": x.astype(dtype) for name, x in state(drawn).items()}
            places = {key: x for key, x in places.items() if not table.is_head(key)}
            tensors = {key: x for key, x in tensors.items() if not table.is_head(key)}
        return filled((shapes, form), places, tensors, new, str(repository), dtype)


def _untrained(depth: int, classes: int, init: Init, head_init: Init) -> Chain:
    bottleneck, channels = depth >= 50, 64
    layers: dict[str, Layer] = {
        "stem": Chain(*_conv_norm(init, 7, 3, channels, 2, relu), MaxPool((3, 3), stride=2, pad=1))
    }
    for stage, count in enumerate(STAGES[depth]):
        outputs, blocks = (256 if bottleneck else 64) * 2**stage, []
        for index in range(count):
            stride = 2 if stage and not index else 1
            blocks.append(
                ResidualBlock(channels, outputs, stride=stride, bottleneck=bottleneck, init=init)
            )
            channels = outputs
        layers[f"stage{stage + 1}"] = Chain(*blocks)
    return Chain(
        **layers,
        pool=Chain(GlobalMeanPool(), flatten),
        head=Dense(channels, classes, init=head_init),
    )
