"""Flux's losses, as `loss(prediction, target, *, agg=jnp.mean, mask=None, ...)`.

`agg=None` gives each item's loss. A mask covers the leading axes, and a mean counts kept items
only. Class losses sum over `axis`, and take as target probabilities, a one-hot array or integer
classes; `weight` multiplies each class's term. No loss broadcasts its two arguments, and all of
them compute in at least float32. `eps` defaults to that type's epsilon. A label out of range is an
error, and values that look like another loss's, such as logits for probabilities, give a warning.
"""

from fluxlike.losses.binary import (
    binary_focal_loss,
    binarycrossentropy,
    hinge_loss,
    logitbinarycrossentropy,
    siamese_contrastive_loss,
    squared_hinge_loss,
)
from fluxlike.losses.multiclass import (
    accuracy,
    crossentropy,
    focal_loss,
    kldivergence,
    label_smoothing,
    logitcrossentropy,
)
from fluxlike.losses.overlap import dice_coeff_loss, tversky_loss
from fluxlike.losses.regression import huber_loss, mae, mse, msle, poisson_loss

__all__ = [
    "accuracy", "binary_focal_loss", "binarycrossentropy", "crossentropy", "dice_coeff_loss",
    "focal_loss", "hinge_loss", "huber_loss", "kldivergence", "label_smoothing",
    "logitbinarycrossentropy", "logitcrossentropy", "mae", "mse", "msle", "poisson_loss",
    "siamese_contrastive_loss", "squared_hinge_loss", "tversky_loss",
]  # fmt: skip
