"""How much scratch memory a large quantised model takes. It is compiled, and never made."""

import jax
import jax.numpy as jnp
import numpy as np

import fluxlike as fl
from fluxlike.models.config import Config
from fluxlike.models.decoding import Decoder, Job
from fluxlike.models.llama_family import LlamaFamily
from fluxlike.runtime import tuning
from tests.helpers import KEY


def scratch_shares(bits, device):
    """For `generate` and for a gradient, as shares of the wide weights. One is 7% of those."""
    fields = {"model_type": "llama", "vocab_size": 64, "num_hidden_layers": 3}
    shapes, form = LlamaFamily().outline(LlamaFamily().settled(Config(fields)))
    model = jax.eval_shape(lambda xs: fl.quantize(form.build(xs), bits=bits), shapes)
    place = jax.sharding.SingleDeviceSharding(device)
    model = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), model)

    def share(f, *args):
        scratch = jax.jit(f).lower(model, *args).compile().memory_analysis().temp_size_in_bytes
        return scratch / sum(4 * x.size for x in shapes)

    def gradient(model, x):
        return jax.grad(lambda x: jnp.sin(model.blocks(x)).sum())(x)

    tokens = np.ones((1, 32), np.int32)
    job = Job(tokens, tokens > 0, np.array([16]), 16, tokens[0, :0], 1.0, 1.0, None, KEY)
    decoder = Decoder(16, False, None, False, None, False, tuning.Decoding(8))
    return share(decoder.whole, job), share(gradient, np.ones((1, 8, 4096), np.float32))
