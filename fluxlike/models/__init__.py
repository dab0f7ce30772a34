"""Well-known architectures, written from the public layers, and their published weights."""

from fluxlike.models.bert_family import bert
from fluxlike.models.gpt_family import gpt2
from fluxlike.models.llama_family import llama
from fluxlike.models.next_token import next_token_loss
from fluxlike.models.peft.load import load_adapter
from fluxlike.models.peft.save import save_adapter
from fluxlike.models.pretrained import from_pretrained
from fluxlike.models.resnet_family import resnet
from fluxlike.models.saving import save_pretrained
from fluxlike.models.vit_family import vit

__all__ = [
    "bert",
    "from_pretrained",
    "gpt2",
    "llama",
    "load_adapter",
    "next_token_loss",
    "resnet",
    "save_adapter",
    "save_pretrained",
    "vit",
]
