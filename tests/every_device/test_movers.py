"""Moving structures to a device, reading them back, and what that leaves in memory."""

import asyncio
import collections
import dataclasses
import gc
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.runtime import transfer
from tests.helpers import assert_close, assert_equal, assert_on, randn

Point = collections.namedtuple("Point", "x name")


@dataclasses.dataclass(frozen=True)
class Sample:
    x: object
    name: str
    f: object


def of_every_type():
    types = (bool, np.uint8, np.int32, np.float16, jnp.bfloat16, np.float32, np.complex64)
    return [
        np.asarray(abs(randn(*shape) * 9).round(), t)
        for t in types
        for shape in [(), (0, 2), (3,), (2, 3), (5,)]
    ]


@pytest.fixture
def packed(monkeypatch):
    """Reads take the packed path on the CPU too."""
    monkeypatch.setattr(transfer, "packs", lambda device: True)


def test_a_mover_reaches_into_every_container_and_keeps_the_rest(move):
    words = np.array(["a", "b"])
    tree = {
        "z": Sample(np.ones(2), "name", len),
        3: [Point([1, 2], "p"), (np.zeros(1), 2.5, None, words)],
        "ordered": collections.OrderedDict(b=np.ones(1), a="text"),
        "ragged": [[1.0], [2.0, 3.0]],
    }
    moved = tree | move
    assert list(moved) == list(tree)
    assert list(fl.state(moved)) == ["z.x", "3.0.x", "3.1.0", "ordered.b", "ragged.0", "ragged.1"]
    assert all(x.devices() == {move.device} and x.committed for x in fl.state(moved).values())
    assert (moved["z"].name, moved["z"].f, moved[3][0].name, moved[3][1][1:3]) == (
        "name",
        len,
        "p",
        (2.5, None),
    )
    assert moved[3][1][3] is words


def test_every_type_survives_a_move_and_a_read(move, packed):
    arrays = of_every_type()
    moved = move(arrays)
    assert_on(moved, move)
    assert all(type(x) is np.ndarray for x in fl.read(moved))
    assert_equal(fl.read(moved), arrays)
    assert_on(fl.cpu(moved), fl.cpu)
    assert_equal(fl.cpu(moved), arrays)


def test_many_small_arrays_that_move_again_and_again_arrive_whole(move, packed):
    before = transfer._pieces._cache_size()
    for turn in range(4):
        arrays = [randn(2, n, seed=turn) for n in range(20)] + [
            np.arange(3, dtype=np.int32),
            randn(400, 400),
        ]
        moved = move(arrays)
        assert all(x.committed and x.devices() == {move.device} for x in moved)
        assert_equal(moved, arrays)
    assert transfer._pieces._cache_size() > before


def test_random_keys_move_and_read_as_their_words(move):
    key = fl.cpu(move(jax.random.key(5)))
    assert move(key).devices() == {move.device}
    assert_equal(jax.random.key_data(key), fl.read(move(key)))
    assert fl.read(key).tolist() == [0, 5]


def test_ties_are_kept_by_moves_and_reads(move):
    weight = randn(2, 2)
    moved = move({"a": weight, "model": fl.Chain(*[fl.Dense(2, 2)] * 2), "b": [weight]})
    for tree in (moved, fl.read(moved)):
        assert tree["a"] is tree["b"][0]
        assert tree["model"][0].weight is tree["model"][1].weight


def test_what_is_there_already_is_not_copied(move):
    x = move(randn(100))
    assert move(x).unsafe_buffer_pointer() == x.unsafe_buffer_pointer()


@pytest.mark.parametrize("count", [1, 40])
def test_a_move_does_not_see_later_changes_to_its_source(move, count):
    sources = [np.full(1 << 16, i, np.float32) for i in range(count)]
    moved = move(sources)
    for source in sources:
        source[:] = -1
    assert [(x.min(), x.max()) for x in fl.read(moved)] == [(i, i) for i in range(count)]


def test_an_optimiser_goes_on_after_a_move(move):
    def step(opt, model):
        return fl.update(
            opt, model, *fl.gradient(lambda m: fl.mse(m(randn(4, 3)), randn(4, 2)), model)
        )

    model = fl.Dense(3, 2) | fl.cpu
    first = step(fl.setup(optax.adam(0.1), model), model)
    moved = step(*move(first))
    assert_on(moved, move)
    assert_close(moved, step(*first))
    with pytest.raises(fl.DeviceError, match="optimiser"):
        step(first[0], move(first[1]))


def test_a_moved_loader_moves_batches_as_they_are_used(move):
    x = randn(5, 2)
    loader = move({"train": fl.DataLoader((x, fl.onehotbatch([0, 1, 0, 1, 1], 2)), 2)})["train"]
    assert loader.data[0] is x
    batches = list(loader)
    assert_on(batches, move)
    assert_equal(jnp.concatenate([x for x, _ in batches]), x)


def test_data_on_the_device_is_batched_there(move):
    assert_on(list(fl.DataLoader(move(randn(5, 2)), 2, shuffle=True)), move)


def test_integers_that_would_wrap_are_refused(move):
    for value in (np.array([2**32 + 5]), [2**32 + 5], [2**70]):
        with pytest.raises(OverflowError, match="overflow"):
            move({"ids": value})
    assert fl.read(move(np.array([2**31 - 1]))).tolist() == [2**31 - 1]


def test_cycles_and_unreachable_arrays_are_errors_with_their_path(move):
    loop = {"a": []}
    loop["a"].append(loop)
    with pytest.raises(ValueError, match=r"a\.0 contains itself"):
        move(loop)
    for box in (types.SimpleNamespace(x=np.ones(2)), collections.deque([jnp.ones(2)])):
        with pytest.raises(fl.DeviceError, match=r"outer\.1 is a"):
            move({"outer": ["text", box]})


def test_a_move_under_jit_is_refused(move):
    for f in (move, lambda x: x + move(np.ones(2))):
        with pytest.raises(fl.DeviceError, match="under jit"):
            jax.jit(f)(np.ones(2))


def test_a_mixed_structure_has_no_device(move):
    with pytest.raises(fl.DeviceError, match=f"a on {move.device}, b on"):
        fl.get_device({"a": move([1.0]), "b": fl.cpu([1.0])})
    with pytest.raises(fl.DeviceError, match="no arrays"):
        fl.get_device("text")


def test_a_read_stages_bounded_pieces_and_fetches_a_tie_once(move, packed, monkeypatch):
    sizes, real = [], transfer._through_pinned
    monkeypatch.setattr(transfer, "STAGE_BYTES", 4000)
    monkeypatch.setattr(transfer, "_through_pinned", lambda x: sizes.append(x.nbytes) or real(x))
    arrays = [randn(200, seed=i) for i in range(10)]
    moved = move(arrays)
    assert_equal(fl.read(moved * 2), arrays * 2)
    assert sizes == [4000, 4000]


def test_results_stop_holding_pinned_memory_at_a_limit(move, packed, monkeypatch):
    gc.collect()
    monkeypatch.setattr(transfer, "PINNED_BYTES", 10_000)
    arrays = [randn(200, seed=i) for i in range(5)]
    kept = [fl.read(move(arrays)) for _ in range(5)]
    assert_equal(kept, [arrays] * 5)
    assert sum(x.nbytes for x in transfer._pinned.values()) == 8000


def run_on(loop):
    return asyncio.run if loop == "asyncio" else pytest.importorskip(loop).run


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_the_event_loop_runs_while_a_read_waits(loop, move, monkeypatch):
    """The fetch cannot end until the loop has ticked, so a read that blocked it would time out."""
    ticks, real = [], transfer.fetch

    def slow(*args):
        deadline = time.monotonic() + 30
        while len(ticks) < 5 and time.monotonic() < deadline:
            time.sleep(0.001)
        return real(*args)

    async def main():
        task = asyncio.ensure_future(fl.read_async({"x": x, "name": "a"}))
        while not task.done():
            ticks.append(await asyncio.sleep(0.001))
        return task.result()

    x = move([1.0, 2.0])
    monkeypatch.setattr(transfer, "fetch", slow)
    result = run_on(loop)(main())
    assert len(ticks) >= 5
    assert (result["x"].tolist(), result["name"]) == ([1.0, 2.0], "a")


def test_a_cancelled_read_fetches_no_more(move, packed, monkeypatch):
    x, real, results = move([1.0]), transfer.fetch, []
    monkeypatch.setattr(
        transfer, "fetch", lambda xs, stop: stop.wait(30) and results.append(real(xs, stop))
    )

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(fl.read_async(x), 0.05)

    asyncio.run(main())
    assert results == [[]]


def test_memory_counts_live_arrays(move):
    gc.collect()
    before = fl.memory()[move.device]
    x = move(np.ones(1000))
    assert fl.memory()[move.device] == (before.arrays + 1, before.bytes + 4000)
    del x
    assert fl.memory()[move.device] == before


def test_gradients_moves_reads_and_a_dropped_trainer_leave_nothing(move, packed):
    def loss(m, x):
        return fl.mse(m(x), x)

    def work():
        model = move(fl.Chain(fl.Dense(3, 3), fl.BatchNorm(3), fl.Dropout(0.1)))
        x = move(randn(8, 3))
        fl.read(fl.withgradient(lambda m: fl.in_training(loss)(m, x, key=jax.random.key(0)), model))
        trainer = fl.Trainer(loss, model, optax.adam(0.1))
        trainer.fit(fl.DataLoader(x, 4), validation=[x])
        trainer.step(x)
        fl.cpu(trainer.model)

    work()
    gc.collect()
    before = fl.memory()[move.device]
    work()
    gc.collect()
    assert fl.memory()[move.device] == before
