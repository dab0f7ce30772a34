"""PyTorch's tensors are one more form of data, and its losses and attention one more reference."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import fluxlike as fl
from tests.helpers import assert_close, randn
from tests.samples.forms import CLASSES, FLOATS, FUNCTIONS, assert_one_result, every_function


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


def test_frozen_flags_and_ties_come_along():
    lstm = torch.nn.LSTM(2, 2, 2, batch_first=True)
    for name, tensor in lstm.named_parameters():
        tensor.requires_grad_(not name.endswith("l0"))
    assert len(fl.params(fl.from_torch(lstm))) == 3
    tied = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    tied[1].weight = tied[0].weight
    assert [p.shape for p in fl.params(fl.from_torch(tied, torch.tensor([[1, 4]])))] == [
        (5, 3),
        (5,),
    ]


def test_a_module_that_would_behave_otherwise_is_refused_or_warned_of():
    class AlwaysOn(torch.nn.Dropout):
        def train(self, mode=True):
            return self

    norm = torch.nn.BatchNorm1d(2)
    norm.track_running_stats = False
    for module, words in ((AlwaysOn(), "its own train"), (norm, "track_running_stats")):
        with pytest.raises(ValueError, match=words):
            fl.from_torch(module)
    with pytest.warns(UserWarning, match="batch_first=False"):
        fl.from_torch(torch.nn.GRU(2, 2))


def test_a_tokenizers_output_moves_and_is_batched_by_its_rows():
    from transformers import BatchEncoding

    encoded = BatchEncoding({"input_ids": [[i, 1] for i in range(6)], "mask": torch.ones(6, 2)})
    moved = fl.cpu(encoded)
    assert type(moved) is BatchEncoding
    assert moved.input_ids.devices() == moved["mask"].devices() == {fl.cpu.device}
    assert [len(batch["input_ids"]) for batch in fl.DataLoader(encoded, 4)] == [4, 2]


def test_a_tensor_has_a_gradient_and_one_that_a_data_set_reuses_is_copied():
    class Reusing:
        row = torch.zeros(1)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.row.fill_(index)

    assert next(iter(fl.DataLoader(Reusing(), 4))).tolist() == [[0], [1], [2], [3]]
    assert fl.gradient(lambda x: (x**2).sum(), torch.tensor([3.0]))[0].tolist() == [6]
