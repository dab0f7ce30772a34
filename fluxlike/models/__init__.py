"""Well-known architectures, written from the public layers."""

from fluxlike.models.residual import resnet
from fluxlike.models.transformer import gpt2

__all__ = ["gpt2", "resnet"]
