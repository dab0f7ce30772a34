"""PyTorch's tensors are one more form of data, and its losses and attention one more reference."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import fluxlike as fl
from tests.checks.forms import CLASSES, FLOATS, FUNCTIONS, assert_one_result, every_function
from tests.helpers import assert_close, randn


def tensor(x, dtype=torch.float32):
    return (
        torch.tensor(x, dtype=dtype, requires_grad=True) if x.dtype.kind == "f" else torch.tensor(x)
    )


FORMS = {"tensor": tensor, "bfloat16": lambda x: tensor(x, torch.bfloat16)}


@every_function
def test_a_tensor_gives_what_an_array_gives(name):
    assert_one_result(FUNCTIONS[name], FORMS)


def test_tensors_in_lists_movers_casts_and_labels():
    assert_close((fl.relu(list(tensor(FLOATS))), tensor(FLOATS) | fl.cpu), (FLOATS, FLOATS))
    assert fl.f16(tensor(FLOATS)).dtype == np.float16
    assert fl.onehotbatch(list(tensor(CLASSES)), torch.arange(3)).indices.tolist() == [2, 0, 1, 1]


@pytest.mark.parametrize("weight", [None, np.array([1, 2, 0.5], np.float32)])
def test_label_smoothing_is_pytorchs(weight):
    x = randn(4, 3)
    theirs = functional.cross_entropy(
        torch.tensor(x),
        torch.tensor(CLASSES),
        None if weight is None else torch.tensor(weight),
        reduction="none",
        label_smoothing=0.2,
    )
    ours = fl.logitcrossentropy(x, CLASSES, weight=weight, agg=None, label_smoothing=0.2)
    assert_close(ours, theirs.numpy())


def test_attention_with_other_widths_and_a_bias_is_pytorchs():
    module = torch.nn.MultiheadAttention(4, 2, kdim=3, vdim=5, batch_first=True)
    layer = fl.MultiHeadAttention(4, heads=2, kdim=3, vdim=5, bias=True)
    inputs, bias = (randn(2, 3, 4), randn(2, 6, 3), randn(2, 6, 5)), randn(3, 6)
    theirs, _ = module(*map(torch.tensor, inputs), attn_mask=torch.tensor(bias))
    assert_close(fl.load_torch(layer, module.state_dict())(*inputs, bias=bias), fl.cpu(theirs))
