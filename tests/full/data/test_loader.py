import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_equal
from tests.samples.classifier import X, Y, loss, network

torch = pytest.importorskip("torch")


def test_pytorchs_loader_data_set_and_tensors_train_as_arrays_do():
    tensors = torch.tensor(X), torch.tensor(Y)
    dataset = torch.utils.data.TensorDataset(*tensors)
    sources = [
        torch.utils.data.DataLoader(dataset, 23),
        *(fl.DataLoader(x, 23) for x in (dataset, tensors, (X, Y))),
    ]
    *models, expected = (
        fl.train(loss, network(), data, optax.sgd(0.1), 2, key=KEY) for data in sources
    )
    assert_equal(models, [expected] * 3)
