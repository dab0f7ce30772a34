"""Programs outlive the process, and a bad cache costs only a compilation."""

import concurrent.futures
import os

import jax
import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.compiling import disk, programs
from fluxlike.runtime import files, tuning
from tests.helpers import compilations, python
from tests.samples.tiny import ONE, one

pytestmark = pytest.mark.skipif(
    bool(jax.config.jax_compilation_cache_dir), reason="JAX's own cache is used instead"
)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLUXLIKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "SECONDS_WORTH_KEEPING", 0)
    monkeypatch.setattr(disk, "_software", lambda: "this version")
    return tmp_path / "cache"


def as_new(rate=0.5, loss=lambda m, x: m(x).sum()):
    """How many programs a step compiles with none in memory. It checks the step too."""
    programs._PROGRAMS.clear()
    workers = concurrent.futures.ThreadPoolExecutor(1)
    with pytest.MonkeyPatch.context() as patch, compilations() as seen, workers:
        patch.setattr(programs, "_WORKERS", workers)  # whose end waits for the writing
        model = fl.train(loss, one(), [ONE], optax.sgd(rate))
    assert np.asarray(model.weight).item() == 1 - rate
    return len(seen)


def entries(folder):
    return sorted(folder.glob("*.program"))


def test_a_second_run_with_another_rate_compiles_nothing_and_the_cache_is_private(cache):
    assert as_new() > 0 == as_new(0.25)
    assert [path.stat().st_mode & 0o077 for path in (cache, *cache.iterdir())] == [0, 0]


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-9], lambda x: x[:99] + b"?" + x[100:], lambda x: b""]
)
def test_a_damaged_entry_is_compiled_again_and_replaced(cache, damage):
    as_new()
    (entry,) = entries(cache)
    entry.write_bytes(damage(entry.read_bytes()))
    assert (as_new(), as_new()) == (1, 0)


def test_another_versions_entry_is_not_used_even_under_this_ones_name(cache, monkeypatch):
    as_new()
    (old,) = entries(cache)
    monkeypatch.setattr(disk, "_software", lambda: "another version")
    assert as_new() == 1
    (new,) = set(entries(cache)) - {old}
    new.write_bytes(old.read_bytes())
    assert as_new() == 1


@pytest.mark.parametrize("failure", [(28, "No space left"), (30, "Read-only file system")])
def test_a_disk_that_takes_nothing_costs_a_compilation_and_is_still_read(
    cache, failure, monkeypatch
):
    def refuse(*_, **__):
        raise OSError(*failure)

    as_new()
    monkeypatch.setattr(files.os, "fsync", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert as_new() == 0
    entries(cache)[0].unlink()
    assert (as_new(), as_new(), list(cache.iterdir())) == (1, 1, [])


def test_a_folder_that_cannot_be_made_or_is_turned_off_is_no_cache(cache, monkeypatch):
    cache.touch()
    as_new()
    assert as_new() == 1
    monkeypatch.chdir(cache.parent)
    monkeypatch.setenv("FLUXLIKE_CACHE", "0")
    assert (as_new(), as_new(), os.listdir()) == (1, 1, ["cache"])


def test_what_others_can_write_to_is_neither_read_nor_written(cache):
    as_new()
    entries(cache)[0].chmod(0o666)
    assert (as_new(), as_new()) == (1, 0)
    cache.chmod(0o777)
    assert as_new() == 1
    entries(cache)[0].unlink()
    assert (as_new(), entries(cache)) == (1, [])


def test_no_array_and_no_callback_reaches_the_disk(cache):
    secret = np.random.default_rng(0).random(64, np.float32)
    as_new(loss=lambda m, x: m(x).sum() + jax.jit(lambda y: (y * secret).sum())(x[0]))
    as_new(loss=lambda m, x: jax.debug.callback(lambda: None) or m(x).sum())
    fl.Predictor(fl.Scale(64, init=secret))(secret)
    as_new(loss=lambda m, x: m(x).sum() + (x[0] * secret).sum())
    assert entries(cache)
    assert not any(secret[:4].tobytes() in path.read_bytes() for path in entries(cache))


def test_the_entries_that_were_used_longest_ago_make_room(cache, monkeypatch):
    as_new()
    (first,) = entries(cache)
    old, other = cache / f"{'0' * 64}.program", cache / "notes.txt"
    for path in (old, other):
        path.write_bytes(bytes(2 * first.stat().st_size))
        os.utime(path, (0, 0))
    monkeypatch.setattr(disk, "MOST_BYTES", int(3.5 * first.stat().st_size))
    as_new(loss=lambda m, x: m(x).max())
    assert (first.exists(), old.exists(), other.exists(), len(entries(cache))) == (
        True,
        False,
        True,
        2,
    )


def test_several_processes_share_one_cache_and_a_later_one_compiles_nothing(tmp_path):
    code = """
import jax, numpy as np, optax, fluxlike as fl
from tests.helpers import compilations
from fluxlike.runtime import tuning
tuning.SECONDS_WORTH_KEEPING = 0
fl.seed(0)
model, x = fl.Chain(fl.Dense(2, 4), fl.Dropout(0.5), fl.Dense(4, 2)), np.ones((5, 2), "float32")
with compilations() as seen:
    model = fl.train(lambda m, x: fl.mse(m(x), x), model, fl.DataLoader(x, 4), optax.adam(0.1))
    found = fl.predict(lambda x: jax.numpy.linalg.slogdet(x[:2] + np.eye(2))[1], x)  # with LAPACK
    print(np.asarray(model(x)).tolist(), found, ";", len(seen), sep="")
"""

    def run(_=None):
        return python("-c", code, env={"FLUXLIKE_CACHE": str(tmp_path)}).strip().split(";")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        firsts = list(pool.map(run, range(3)))
    output, count = run()
    assert ({first[0] for first in firsts}, count) == ({output}, "0")
    assert sorted(tmp_path.iterdir()) == entries(tmp_path)
