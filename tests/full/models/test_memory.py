"""The scratch memory of large language models' programs, which are compiled and never run."""

import jax
import numpy as np
import pytest

from fluxlike.models import from_pretrained, next_token_loss
from tests.full.models.family_cases import draw, publish
from tests.samples.quantised import scratch_shares

# Not `quick_compiler`, whose code generator may fuse other steps than a user's does.
pytestmark = pytest.mark.usefixtures("few_optimisations")


@pytest.mark.parametrize("bits", [8, 4])
def test_no_loop_or_gradient_keeps_quantised_weights_wide(bits):
    assert max(scratch_shares(bits, jax.devices("cpu")[0])) < 0.07


def test_a_window_in_a_long_packed_row_takes_no_mask_of_its_square(tmp_path):
    publish(tmp_path, draw("mistral", 1) | {"sliding_window": 4096, "num_hidden_layers": 1})
    rows = jax.ShapeDtypeStruct((1, 1 << 17), np.int32)
    gradient = jax.jit(jax.grad(lambda m, x, ids: next_token_loss(m, x, documents=ids)))
    program = gradient.lower(from_pretrained(tmp_path), rows, rows).compile()
    assert program.memory_analysis().temp_size_in_bytes < 6 << 30  # one such mask is 16 GiB
