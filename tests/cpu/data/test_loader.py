import threading
import time
import types

import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_equal


class Squares:
    """A data set that remembers what was asked of it."""

    def __init__(self, count, broken=None):
        self.count, self.broken, self.asked = count, broken, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.asked.append(index)
        if index == self.broken:
            raise KeyError("unreadable item")
        return np.float32([index]), {"square": index**2}


def loss(model, x, y):
    return fl.mse(model(x)[:, 0], y["square"])


def workers():
    return [
        thread for thread in threading.enumerate() if thread.name.startswith("fluxlike-prefetch")
    ]


def test_batches_keep_the_structure_and_the_rows_together(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(7.0))
    data = {
        "map": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "more": (fl.onehotbatch(range(7), 7), list("abcdefg"), Squares(7)),
    }
    batches = list(fl.DataLoader(data, 3, shuffle=True))
    assert [len(batch["map"]) for batch in batches] == [3, 3, 1]
    assert sorted(np.concatenate([batch["map"] for batch in batches])) == list(range(7))
    for batch in batches:
        hot, letters, (x, y) = batch["more"]
        assert (
            hot.indices.tolist()
            == batch["map"].tolist()
            == x[:, 0].tolist()
            == [ord(c) - 97 for c in letters]
        )
        assert_equal(y["square"], batch["map"].astype(int) ** 2)


def test_each_epoch_has_a_new_order_that_a_seed_repeats():
    def orders(**options):
        loader = fl.DataLoader(np.arange(20), 20, shuffle=True, **options)
        return [next(iter(loader)).tolist() for _ in range(2)]

    first, second = orders(seed=1)
    assert first != second
    assert orders(seed=1) == [first, second] != orders(seed=2)
    assert orders() != orders()


def test_a_transform_pads_ragged_items_and_cannot_change_the_source():
    def pad(rows, rng):
        return np.stack([np.pad(row, (0, 3 - len(row))) for row in rows])

    assert [b.tolist() for b in fl.DataLoader([[1], [2, 3], [4]], 2, transform=pad)] == [
        [[1, 0, 0], [2, 3, 0]],
        [[4, 0, 0]],
    ]
    x = np.ones(4)
    list(fl.DataLoader(x, 2, transform=lambda batch, rng: np.multiply(batch, 0, out=batch)))
    assert x.all()


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        (((np.ones(3), {"y": np.ones(4)}),), {}, r"'data\.0': 3, 'data\.1\.y': 4"),
        ((np.ones((0, 2)),), {}, "empty"),
        ((np.ones(3), 0), {}, "batchsize must be at least 1"),
        ((np.ones(3), 1.5), {}, "batchsize must be an integer"),
        ((np.ones(3), 4), {"partial": False}, "leaves no batch"),
        ((iter([]),), {}, "generator"),
    ],
)
def test_bad_data_is_a_clear_error(args, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        fl.DataLoader(*args, **options)


def test_splitobs_splits_every_part_alike_and_reads_nothing():
    source = Squares(10)
    parts = fl.splitobs((np.arange(10), source), (0.5, 3), shuffle=True)
    assert ([len(x) for x, _ in parts], source.asked) == ([5, 3, 2], [])
    assert sorted(np.concatenate([x for x, _ in parts])) == list(range(10))
    assert all(x[i] == items[i][0] for x, items in parts for i in range(len(x)))
    with pytest.raises(ValueError, match="empty part"):
        fl.splitobs(np.arange(10), (0.8, 0.2))


def test_prefetching_runs_ahead_but_not_far_and_stops_with_its_loop(move):
    source = Squares(100)
    for _ in move(fl.DataLoader(source, 2)):
        deadline = time.monotonic() + 30
        while len(source.asked) < 6 and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.05)
        assert len(source.asked) == 6
        break
    assert workers() == []


def test_a_workers_exception_reaches_fit_which_can_go_on():
    source, trainer = Squares(8, broken=5), fl.Trainer(loss, fl.Dense(1, 1), optax.sgd(1e-3))
    with pytest.raises(KeyError, match="unreadable item"):
        trainer.fit(fl.DataLoader(source, 2))
    assert (trainer.steps, workers()) == (2, [])
    mended = Squares(8)
    trainer.fit(fl.DataLoader(mended, 2))
    assert (mended.asked, workers()) == ([4, 5, 6, 7], [])


def test_a_restored_run_sees_the_same_remaining_batches(tmp_path):
    first, second = Squares(10), Squares(10)
    stopped, resumed = (fl.Trainer(loss, fl.Dense(1, 1), optax.sgd(1e-3)) for _ in range(2))
    stopped.fit(fl.DataLoader(first, 2, shuffle=True), steps=2)
    stopped.save(tmp_path / "run")
    stopped.fit(fl.DataLoader(first, 2, shuffle=True))
    resumed.restore(tmp_path / "run").fit(fl.DataLoader(second, 2, shuffle=True))
    assert sorted(first.asked) == list(range(10))
    assert second.asked == first.asked[4:]


def test_items_may_be_lists_or_mappings_and_may_reuse_a_buffer():
    class Reused(list):
        buffer = np.zeros(1)

        def __getitem__(self, index):
            self.buffer[0] = index
            return types.MappingProxyType({"pair": [np.ones(2), index]}), self.buffer

    ((record, values),) = fl.DataLoader(Reused([None] * 3), 3)
    assert record["pair"][1].tolist() == values.ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize("item", [[0], {"x": 0}, {"x": [0]}, bytearray(1)], ids=repr)
def test_a_data_set_may_fill_one_container_again_and_again(item):
    class Reusing:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            place, key = (item, "x") if isinstance(item, dict) else (item, 0)
            place, key = (place[key], 0) if isinstance(place[key], list) else (place, key)
            place[key] = index
            return item

    (batch,) = fl.DataLoader(Reusing(), 4)
    assert np.ravel(batch["x"] if isinstance(item, dict) else batch).tolist() == [0, 1, 2, 3]


def test_a_column_of_text_in_a_loaders_table_is_pointed_out():
    table = np.array([[1.0, "a"], [2.0, "b"]], object)
    with pytest.raises(TypeError, match=r"column 1 holds 'a'\. Encode that column"):
        fl.evaluate(lambda m, x: x.sum(), fl.Chain(), fl.DataLoader(table, 2))
