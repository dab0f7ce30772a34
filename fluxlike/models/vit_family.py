"""ViT and DINOv2: transformers on the patches of an image, and their classifiers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.arrays import is_fixed
from fluxlike.core.errors import ShapeError, public
from fluxlike.inputs import checks
from fluxlike.inputs.convert import as_float
from fluxlike.interop.tensor_files import Tensor
from fluxlike.kernels.precision import broadcast
from fluxlike.layers import (
    Chain,
    CrossCor,
    Dense,
    Dropout,
    LayerNorm,
    MultiHeadAttention,
    Scale,
    swish,
)
from fluxlike.layers.initialisers import Init, param
from fluxlike.models.config import Config
from fluxlike.models.configured import Configured, config_of
from fluxlike.models.family import Family
from fluxlike.models.hub import Source
from fluxlike.models.tables import Table
from fluxlike.models.transformer import GatedMLP, TransformerBlock

_NAMES, _CLASSIFIER = {"vit": "ViT", "dinov2": "Dinov2"}, "ForImageClassification"
_DEFAULTS = {
    **{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12},
    **{"image_size": 224, "num_channels": 3, "hidden_act": "gelu", "qkv_bias": True},
    **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {
        "patch_size": 16,
        "layer_norm_eps": 1e-12,
        "intermediate_size": 3072,
        "pooler_act": "tanh",
    },
    "dinov2": {"patch_size": 14, "layer_norm_eps": 1e-6, "mlp_ratio": 4, "use_mask_token": True},
}
_BODY = {
    **{"patches": "embeddings.patch_embeddings.projection", "class_token": "embeddings.cls_token"},
    **{"positions": "embeddings.position_embeddings", "mask_token": "embeddings.mask_token"},
    **{"norm": "layernorm", "pooler": "pooler.dense"},
}
_PROJECTIONS = {
    **{f"{part[0]}_proj": f"attention.{part}" for part in ("query", "key", "value")},
    "out_proj": "output.dense",
}
_BLOCKS = {
    "vit": {
        **{"norm": "layernorm_before", "mlp.norm": "layernorm_after"},
        **{"mlp.up": "intermediate.dense", "mlp.down": "output.dense"},
    },
    "dinov2": {
        **{"norm": "norm1", "mlp.norm": "norm2", "mlp.up": "mlp.fc1", "mlp.down": "mlp.fc2"},
        **{"mlp.gated.gate": "mlp.weights_in", "mlp.gated.up": "mlp.weights_in"},
        "mlp.gated.down": "mlp.weights_out",
        **{"gain.weight": "layer_scale1.lambda1", "mlp.gain.weight": "layer_scale2.lambda1"},
    },
}


def _is_classifier(config: Config) -> bool:
    return config.task(_NAMES[config.get("model_type")], ("Model", _CLASSIFIER)) == _CLASSIFIER


def _block(config: Config, init: Init) -> TransformerBlock:
    dim, eps = config.integer("hidden_size"), config.real("layer_norm_eps")
    dino, heads = config.get("model_type") == "dinov2", config.integer("num_attention_heads")
    attention = MultiHeadAttention(
        dim,
        heads=heads,
        head_dim=config.get("head_dim") and config.integer("head_dim"),
        bias=config.flag("qkv_bias"),
        out_bias=True,
        dropout=config.rate("attention_probs_dropout_prob"),
        init=init,
    )
    mlp: dict[str, Any] = {"norm": LayerNorm(dim, eps=eps)}
    hidden = int(dim * config.real("mlp_ratio")) if dino else config.integer("intermediate_size")
    if dino and config.flag("use_swiglu_ffn"):
        # Two thirds as wide, for as many parameters, and rounded up to a multiple of 8.
        mlp["gated"] = GatedMLP(dim, (hidden * 2 // 3 + 7) // 8 * 8, swish, bias=True, init=init)
    else:
        mlp["up"] = Dense(dim, hidden, config.activation("hidden_act"), init=init)
        mlp["down"] = Dense(hidden, dim, init=init)
    gain, dropout = None, Dropout(config.rate("hidden_dropout_prob"))
    if dino:
        gain, mlp["gain"] = Scale(dim, bias=False), Scale(dim, bias=False)
        dropout = Dropout(config.rate("drop_path_rate"), axis=0)
    norm = LayerNorm(dim, eps=eps)
    return TransformerBlock(norm, attention, Chain(**mlp), dropout, causal=False, gain=gain)


def _bicubic(old: int, new: int) -> Any:
    """The `(new, old)` matrix of PyTorch's bicubic resizing, which is not `jax.image.resize`'s."""
    xp: Any = np if is_fixed(new) else jnp  # a free size is known only when the file runs
    centres = (xp.arange(new, dtype=float)[:, None] + 0.5) * old / xp.asarray(new, float) - 0.5
    taps = xp.floor(centres) + xp.arange(-1.0, 3)[None]
    d, a = abs(taps - centres), -0.75
    weights = xp.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2)
    sources = taps.clip(0, old - 1)[..., None] == xp.arange(old, dtype=float)[None, None]
    return xp.where(sources, weights[..., None], 0).sum(1).astype(np.float32)


class ViT(Configured):
    """A vision transformer; see `vit`."""

    buffers = ("mask_token",)  # only pre-training reads it, but a saved file must have it

    def __init__(self, config: Config, *, init: Init) -> None:
        dim, patch = config.integer("hidden_size"), config.pair("patch_size")
        self.size, self.dino = config.pair("image_size"), config.get("model_type") == "dinov2"
        self.grid = (self.size[0] // patch[0], self.size[1] // patch[1])
        self.patches = CrossCor(patch, config.integer("num_channels"), dim, stride=patch, init=init)
        self.class_token = param((1, 1, dim), init)
        self.positions = param((1, 1 + self.grid[0] * self.grid[1], dim), init)
        self.mask_token = (
            param((1, dim), init) if self.dino and config.flag("use_mask_token") else None
        )
        self.dropout = Dropout(config.rate("hidden_dropout_prob"))
        self.blocks = Chain(
            *(_block(config, init) for _ in range(config.integer("num_hidden_layers")))
        )
        self.norm = LayerNorm(dim, eps=config.real("layer_norm_eps"))
        self.pooler = self.head = None
        if config.flag("_pooler"):
            outputs = config.integer("pooler_output_size", dim)
            self.pooler = Dense(dim, outputs, config.activation("pooler_act"), init=init)
        if _is_classifier(config):
            inputs = 2 * dim if self.dino else dim
            self.head = Chain(classifier=Dense(inputs, config.classes(), init=init))
        self._config = config.text()

    @compiled
    def __call__(self, images: Any, *, resize: bool = False) -> jax.Array:
        images = as_float(images, self.positions.dtype)
        x = self.patches(images)
        if images.shape[1:3] != self.size and not (checks.flag("resize", resize) or self.dino):
            raise ShapeError(
                f"expected images of {self.size} pixels, got {images.shape[1:3]}. Resize them, or "
                "pass resize=True to stretch the model's positions over them"
            )
        batch, rows, columns, dim = x.shape
        first = broadcast(self.class_token, (batch, 1, dim))
        x = jnp.concatenate([first, x.reshape(batch, rows * columns, dim)], 1)
        x = self.dropout(x + broadcast(self._positions(rows, columns), x.shape))
        x = self.norm(self.blocks(x))
        if self.head is None:
            return x
        return self.head(jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], 1) if self.dino else x[:, 0])

    def _positions(self, rows: int, columns: int) -> jax.Array:
        if (rows, columns) == self.grid:
            return self.positions
        first, grid = self.positions[:, :1], self.positions[0, 1:].reshape(*self.grid, -1)
        down, across = _bicubic(self.grid[0], rows), _bicubic(self.grid[1], columns)
        grid = jnp.einsum("ri,ijd,cj->rcd", down, grid, across, precision="highest")
        return jnp.concatenate([first, grid.reshape(1, rows * columns, -1).astype(first.dtype)], 1)


class ViTFamily(Family):
    """How ViT and DINOv2 are described in Transformers' files."""

    model, types = ViT, tuple(_NAMES)
    dropouts = "hidden_dropout_prob", "attention_probs_dropout_prob"

    def settled(self, config: Config) -> Config:
        kind = config.get("model_type")
        config.require("a plain encoder", is_causal=[False, None])
        task = _CLASSIFIER if _is_classifier(config) else "Model"
        config = config.updated(architectures=[_NAMES[kind] + task])
        return config.with_defaults(**_DEFAULTS | _OWN_DEFAULTS[kind])

    def classifier(self, config: Config, per_token: bool | None) -> str:
        return _NAMES[config.get("model_type")] + _CLASSIFIER

    def table(self, config: Config) -> Table:
        kind = config.get("model_type")
        projections = {f"attention.{k}": f"attention.{key}" for k, key in _PROJECTIONS.items()}
        # The files keep the keys of Transformers 4, and a state dict of 5 has these.
        newer = {rf"\.{k.replace('out', 'o')}\.": f".{key}." for k, key in _PROJECTIONS.items()}
        if kind == "vit":
            newer |= {r"^layers\.": "encoder.layer."}
            newer |= {r"\.mlp\.fc1\.": ".intermediate.dense.", r"\.mlp\.fc2\.": ".output.dense."}
        return Table(
            prefix=kind,
            body=_BODY,
            blocks="encoder.layer",
            block=projections | _BLOCKS[kind],
            head={"head.classifier": "classifier"},
            ignored=r"^pooler\." if _is_classifier(config) else r"^$",
            spellings=newer,
        )

    def module_tables(self, config: Config) -> list[Table]:
        older = dataclasses.replace(self.table(config), spellings={})
        block = {f"attention.{x}": f"attention.{x.replace('out', 'o')}" for x in _PROJECTIONS}
        block |= {"mlp.up": "mlp.fc1", "mlp.down": "mlp.fc2"}
        block |= {f"mlp.gated.{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
        blocks = "layers" if config.get("model_type") == "vit" else older.blocks
        return [dataclasses.replace(older, blocks=blocks, block={**older.block, **block}), older]

    def fitted(self, config: Config, tensors: dict[str, Tensor]) -> Config:
        has_pooler = config.get("model_type") == "vit" and "pooler.dense.weight" in tensors
        return config.updated(_pooler=has_pooler)

    def describe(self, model: Any) -> Config:
        config = config_of(model)
        if config.get("num_hidden_layers") != len(model.blocks):
            # These name blocks by number. Without them, Transformers' backbone gives the last.
            config = config.without("stage_names", "out_features", "out_indices")
        return config.updated(num_hidden_layers=len(model.blocks))


@public
def vit(
    *,
    size: int | None = None,
    patch: int | None = None,
    channels: int | None = None,
    dim: int | None = None,
    depth: int | None = None,
    heads: int | None = None,
    hidden: int | None = None,
    dropout: float | None = None,
    classes: int | None = None,
    pretrained: Source | None = None,
) -> ViT:
    """A vision transformer, with new or pretrained weights.

    Call it as `model(images)`, with `(N, size, size, channels)` images. DINOv2 takes images of any
    size, and so does ViT with `model(images, resize=True)`.

    Args:
        size: An image's height and width; by default 224.
        patch: A patch's height and width; by default 16.
        channels: An image's channels; by default 3.
        dim: The features of a token; by default 768.
        depth: The number of blocks; by default 12.
        heads: The number of attention heads; by default 12.
        hidden: The features inside each block's network; by default `4 * dim`.
        dropout: The rate for features and attention weights; by default the pretrained model's,
            or 0.
        classes: Makes a classifier with this many outputs. Its last layer is new, unless the
            pretrained one has as many. None leaves the model with the head it has, if any.
        pretrained: The Hugging Face name or the folder of a ViT or DINOv2. Its config sets the
            sizes, and any that you give must agree. None gives random weights.

    Returns:
        A model that gives `(N, 1 + patches, dim)` features. The first token stands for the whole
        image, and the others are its patches, row by row. A classifier gives `(N, classes)` logits
        instead.

    Examples:
        >>> model = fl.models.vit(size=8, patch=4, dim=16, depth=1, heads=2)
        >>> model(jnp.ones((2, 8, 8, 3))).shape
        (2, 5, 16)
    """
    sizes = {"size": size, "patch": patch, "channels": channels, "dim": dim, "depth": depth}
    sizes |= {"heads": heads, "hidden": hidden}
    fresh = {} if dim is None else {"intermediate_size": 4 * checks.integer("dim", dim)}
    return ViTFamily().create(pretrained, sizes, dropout, fresh, classes=classes)
