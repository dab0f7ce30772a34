"""Many devices give what one gives."""

import gc

import jax
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, assert_equal
from tests.samples.classifier import X, Y, loss, network


def run(**options):
    trainer = fl.Trainer(loss, network(), optax.adam(0.01), key=KEY, **options)
    data = fl.DataLoader((X, Y), 20, shuffle=True)  # the last batch has 6 rows
    return trainer, dict(trainer.fit(data, 2, validation=data))


@pytest.mark.parametrize(
    "options", [{}, {"shard_params": True}, {"shard_params": True, "accumulate": 2}], ids=str
)
def test_four_devices_match_one(options):
    one, expected = run(accumulate=options.get("accumulate", 1))
    four, history = run(devices=jax.devices("cpu"), **options)
    assert_close((four.model, history), (one.model, expected), 1e-4)
    assert_close(four.step(*fl.cpu((X[:8], Y[:8]))), one.step(X[:8], Y[:8]), 1e-4)
    assert_close(fl.predict(four.model, X), fl.cpu(four.model)(X))
    assert_close(fl.evaluate(loss, four.model, (X, Y)), loss(one.model, X, Y), 1e-4)


def test_each_device_holds_a_quarter_of_the_batch_the_parameters_and_their_state():
    def held():
        gc.collect()
        return np.array([fl.memory()[device].bytes for device in jax.devices("cpu")])

    model, before = fl.read(fl.Dense(256, 256)), held()
    trainer = fl.Trainer(
        lambda m, x: m(x).mean(),
        model,
        optax.adam(0.01),
        devices=jax.devices("cpu"),
        shard_params=True,
    )
    trainer.step(np.ones((8, 256)))
    (batch,) = trainer._engine._sent[-1].data.arguments
    assert [shard.data.shape for shard in batch.addressable_shards] == [(2, 256)] * 4
    assert held() - before == pytest.approx([3 * 4 * (256 * 257) / 4] * 4, rel=0.05)


def test_a_checkpoint_restores_on_any_number_of_devices(tmp_path):
    four, _ = run(devices=jax.devices("cpu"), shard_params=True)
    four.save(tmp_path / "run")
    two = fl.Trainer(loss, network(), optax.adam(0.01), devices=jax.devices("cpu")[2:]).restore(
        tmp_path / "run"
    )
    assert_equal(two.model, four.model)
    assert_close(two.step(X[:8], Y[:8]), four.step(X[:8], Y[:8]), 1e-4)
    with pytest.raises(fl.TrainingError, match="class 3 at position 0"):
        four.fit([(X[:8], Y[:8] + 3)])
