import collections
import contextlib
import hashlib
import json
import operator
import os
import random
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy

import fluxlike as fl
from fluxlike.checkpoint import file
from fluxlike.runtime import files
from tests.data import format_1
from tests.helpers import ROOT, assert_equal, python
from tests.samples.catalogue import Noisy


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def test_any_structure_of_arrays_comes_back(path):
    shared = jnp.arange(3)
    value = {
        1: jnp.ones((2, 0), jnp.bfloat16),
        "1": [shared, (shared, None)],
        (2, "k"): np.arange(6.0).reshape(2, 3).T,
        "types": [
            np.array(1j),
            jnp.array([True]),
            jnp.ones(2, jnp.float8_e4m3fn),
            np.arange(2, dtype=">i4"),
        ],
        "key": jax.random.key(3),
        "hot": fl.onehotbatch([1, 0], 2),
        "ordered": collections.OrderedDict(b=1, a=2),
        "plain": [float("inf"), 2**70, "é", b"\0", np.float32(2), 1 - 2j],
        "words": np.array(["a", "bc"]),
    }
    fl.save(path, value)
    loaded = fl.load(path)
    assert repr(loaded) == repr(value).replace(", dtype='>i4'", ", dtype=int32")
    assert loaded["1"][0] is loaded["1"][1][0]


def test_other_tools_read_the_tensors_by_path_and_can_verify_the_checksum(path):
    model = fl.Chain(encoder=fl.Dense(2, 3), norm=fl.BatchNorm(3))
    fl.save(path, model)
    tensors = safetensors.numpy.load_file(path)
    assert_equal(tensors, fl.state(model))
    assert tensors.keys() == fl.state(model).keys()
    with safetensors.safe_open(path, "np") as opened:
        digest = opened.metadata()["fluxlike_sha256"]
    assert (
        hashlib.sha256(path.read_bytes().replace(digest.encode(), b"0" * 64)).hexdigest() == digest
    )


def test_like_gives_the_code_and_the_file_gives_arrays_flags_and_plain_values(path):
    def build(epoch):
        model = fl.Chain(Noisy(2), lambda x: x + 1)
        return {"model": model, "opt": fl.setup(optax.adam(0.1), model), "epoch": epoch}

    saved = build(7)
    saved["model"] = fl.testmode(fl.freeze(saved["model"], "layers.0.gain"))
    fl.save(path, saved)
    loaded = fl.load(path, like=build(0))
    assert_equal(loaded, saved)
    assert repr(loaded["model"]) == repr(saved["model"])
    with pytest.raises(fl.CheckpointError, match=r"model\.layers\.0 is Noisy.*like="):
        fl.load(path)


def test_loading_lists_settings_types_classes_and_ties_that_differ(path):
    dense = fl.Dense(2, 2, bias=False)
    fl.save(
        path,
        fl.Chain(
            fl.Conv((1,), 1, 1, stride=2), fl.Conv((1,), 1, 1), fl.PReLU(), dense, dense, fl.relu
        ),
    )
    others = [fl.Dense(2, 2, bias=False) for _ in range(2)]
    like = fl.Chain(
        fl.Conv((1,), 1, 1), fl.CrossCor((1,), 1, 1), fl.bf16(fl.PReLU()), *others, fl.tanh
    )
    with pytest.raises(fl.CheckpointError) as caught:
        fl.load(path, like=like)
    assert str(caught.value).splitlines()[1:] == [
        "  layers.0.stride: the file has (2,), expected (1,)",
        "  layers.1: the file has Conv, expected CrossCor",
        "  layers.2.weight: the file has float32 (1,), expected bfloat16 (1,)",
        "  layers.4.weight: the file has float32 (2, 2), tied to layers.3.weight, "
        "expected float32 (2, 2)",
        "  layers.5: the file has relu, expected tanh",
    ]


def test_float64_is_never_cut_in_silence(path):
    with jax.enable_x64():
        fl.save(path, fl.f64(fl.Dense(1, 1)))
    with pytest.raises(fl.CheckpointError, match="jax_enable_x64"):
        fl.load(path)


def test_what_cannot_be_saved_is_refused_before_anything_is_written(path):
    deep = []
    for _ in range(70):
        deep = [deep]
    for value, words in (
        (deep, "64 levels"),
        ({"a": collections.deque([np.ones(1)])}, "cannot reach"),
    ):
        with pytest.raises(fl.CheckpointError, match=words):
            fl.save(path, value)
    assert list(path.parent.iterdir()) == []


def test_a_full_disk_leaves_the_earlier_file_whole(path):
    fl.save(path, np.arange(3))
    code = """
import resource, signal, sys, numpy as np, fluxlike as fl
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))  # writes beyond it fail
try:
    fl.save(sys.argv[1], np.ones(100_000))
except OSError as error:
    print(error)
"""
    assert "unchanged" in python("-c", code, path)
    assert (fl.load(path).tolist(), list(path.parent.iterdir())) == ([0, 1, 2], [path])


def test_a_kill_during_save_leaves_the_earlier_file_whole(path):
    fl.save(path, np.arange(3))
    code = """
import operator
import os, sys, numpy as np, fluxlike as fl
os.fsync = lambda _: os.kill(os.getpid(), 9)  # after the writing, before the rename
fl.save(sys.argv[1], np.ones(1000))
"""
    assert (
        subprocess.run([sys.executable, "-c", code, path], cwd=ROOT).returncode == -signal.SIGKILL
    )
    assert fl.load(path).tolist() == [0, 1, 2]
    with files.drafts(path.parent) as live:  # the next writer clears up after the dead one only
        fl.save(path, 1)
        assert {*path.parent.glob("*.tmp")} == {live}
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_permissions_and_follows_links(path):
    fl.save(path, 1)
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    fl.save(link, 2)
    assert (fl.load(path), link.is_symlink(), os.stat(path).st_mode & 0o777) == (2, True, 0o640)


def with_header(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"PK\x03\x04" + bytes(50), "zip archive"),
        (b"just some text in a file", "not a fluxlike checkpoint"),
        (safetensors.numpy.save({"w": np.ones(1)}), "load_torch"),
        (safetensors.numpy.save({}, {"fluxlike_version": "4"}), "newer format 4"),
        ((2**40).to_bytes(8, "little") + b"{}", "the limit is 33,554,432"),
        (with_header(b'{"a":' * 100_000), "nested too deeply"),
    ],
    ids=range(6),
)
def test_other_files_are_refused_by_kind(path, content, words):
    path.write_bytes(content)
    with pytest.raises(fl.CheckpointError, match=words):
        fl.load(path)


def test_a_structure_past_the_depth_limit_or_with_foreign_names_is_refused(path):
    deep = None
    for _ in range(150):
        deep = {"type": "list", "values": [deep]}
    layer = {"type": "layer", "name": "os.system", "known": True, "items": []}
    for root, words in (
        (deep, "64 levels"),
        ({"type": "name", "name": "os.system"}, "lacks"),
        (layer, "lacks"),
    ):
        file.write(path, {}, {"kind": "value", "root": root, "arrays": []})
        with pytest.raises(fl.CheckpointError, match=words):
            fl.load(path)


def mutate(document, rng):
    """Replace or remove one value somewhere in a JSON document."""
    places, stack = [], [document]
    while stack:
        node = stack.pop()
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            stack += [node[key]] if isinstance(node[key], dict | list) else []
    (node, key), (other, other_key) = rng.choice(places), rng.choice(places)
    odd = [None, -1, 10**30, 0.5, "", "layer", "array", "object", "Dense", [], {}, [[]], True]
    node[key] = json.loads(json.dumps(rng.choice([other[other_key], rng.choice(odd)])))
    if rng.random() < 0.15:
        del node[key]


@pytest.mark.parametrize("name", ["model", "values", "trainer"])
def test_fuzzed_metadata_with_a_valid_checksum_loads_or_is_a_checkpoint_error(
    path, name, monkeypatch
):
    tensors, text, version = file.read(format_1.FOLDER / f"{name}.safetensors")
    rng, refused = random.Random(0), 0
    trainer = format_1.trainer()
    attempts = [lambda: fl.load(path), lambda: fl.load(path, like=trainer.model)]
    for turn in range(300):
        mutate(document := json.loads(text), rng)
        monkeypatch.setattr(
            file, "read", lambda _, document=document: (tensors, json.dumps(document), version)
        )
        for attempt in attempts + [lambda: trainer.restore(path)] * (turn % 10 == 0):
            with contextlib.suppress(fl.CheckpointError):
                refused += 1
                attempt()
                refused -= 1
    assert refused > 100


def test_nothing_is_dropped_in_silence(path):
    with pytest.raises(fl.CheckpointError, match=r"cannot save seen, set"):
        fl.save(path, {"seen": {1, 2}})
    fl.save(path, {1: "x", "1": "y", "": fl.History(loss=[1.0]), "w": np.ones(1)})
    loaded = fl.load(path, like={1: "", "1": "", "": fl.History(), "w": np.zeros(1)})
    assert (loaded[1], loaded["1"], loaded[""]) == ("x", "y", {"loss": [1.0]})
    fl.save(path, fl.Parallel(operator.add, fl.relu))
    with pytest.raises(fl.CheckpointError, match="has add, expected mul"):
        fl.load(path, like=fl.Parallel(operator.mul, fl.relu))


@pytest.fixture
def saved(tmp_path):
    fl.save(tmp_path / "model", fl.Chain(fl.Dense(2, 3), fl.Dense(3, 1)))
    return tmp_path / "model"


def test_a_checkpoint_truncated_anywhere(saved):
    content = saved.read_bytes()
    for length in range(len(content)):
        saved.write_bytes(content[:length])
        with pytest.raises(fl.CheckpointError, match="it is truncated"):
            fl.load(saved)


@pytest.mark.parametrize("bits", [0x01, 0x02, 0x20, 0xFF])
def test_one_flipped_byte_anywhere_in_a_checkpoint(saved, bits):
    content = saved.read_bytes()
    for at in range(len(content)):
        saved.write_bytes(content[:at] + bytes([content[at] ^ bits]) + content[at + 1 :])
        with pytest.raises(fl.CheckpointError, match=r"(is|or) corrupt"):
            fl.load(saved)


@pytest.mark.parametrize(
    ("sizes", "paths"),
    [
        ((2, 4, 1), ["0.weight", "0.bias", "1.weight"]),
        ((2, 3), ["1", "1.weight", "1.bias"]),
        ((2, 3, 1, 1), ["2", "2.weight", "2.bias"]),
    ],
)
def test_a_checkpoint_of_another_model(saved, sizes, paths):
    with pytest.raises(fl.CheckpointError) as caught:
        fl.load(saved, like=fl.Chain(*map(fl.Dense, sizes, sizes[1:])))
    assert [line.split(":")[0] for line in str(caught.value).splitlines()[1:]] == [
        f"  layers.{p}" for p in paths
    ]


def test_a_chain_in_another_order_does_not_load(tmp_path):
    a, b = fl.Dense(3, 3), fl.Dense(3, 3, fl.relu)
    fl.save(tmp_path / "chain", fl.Chain(a=a, b=b))
    with pytest.raises(fl.CheckpointError, match="order"):
        fl.load(tmp_path / "chain", like=fl.Chain(b=b, a=a))


def test_an_argument_that_a_layer_never_stores_is_not_saved(tmp_path):
    class Remote(fl.Layer):
        def __init__(self, token):
            self.weight = jnp.ones(1)

    fl.save(tmp_path / "model", fl.Chain(Remote("a secret")))
    assert b"secret" not in (tmp_path / "model").read_bytes()


def test_every_kind_of_key_is_saved_and_float8_weights_are_refused(tmp_path):
    for kind in ("philox2x32", "philox4x32", "threefry4x32"):
        try:
            key = jax.random.key(1, impl=kind)
        except ValueError:  # an older JAX
            continue
        fl.save(tmp_path / "key", key)
        assert fl.load(tmp_path / "key") == key
    header = json.dumps({"weight": {"dtype": "F8_E4M3", "shape": [1, 1], "data_offsets": [0, 1]}})
    (tmp_path / "f8").write_bytes(len(header).to_bytes(8, "little") + header.encode() + b"\0")
    with pytest.raises(fl.CheckpointError, match="F8_E4M3"):
        fl.load_torch(fl.Dense(1, 1, bias=False), tmp_path / "f8")


def test_files_past_a_limit_are_refused_before_the_work(tmp_path):
    path = tmp_path / "file"
    fl.save(path, jnp.ones(1))
    with path.open("r+b") as opened:
        opened.truncate(1 << 30)
    with pytest.raises(fl.CheckpointError, match="1,073,741,824 bytes"):
        fl.load(path)
    values = {"type": "list", "values": ["a" * 30_000] + [""] * 7000}
    root = {"type": "numpy", "dtype": "U", "shape": [7001], "value": values}
    file.write(path, {}, {"kind": "value", "root": root, "arrays": []})
    with pytest.raises(fl.CheckpointError, match="array of strings"):
        fl.load(path)
    nested = []
    for _ in range(5000):
        nested = [nested]
    with pytest.raises(fl.CheckpointError, match="nested more than"):
        fl.save(path, nested)


@pytest.mark.parametrize("item", [b"{},", b"[],", b'"ab",'])
def test_a_header_of_millions_of_values_is_refused_before_it_is_parsed(item, path, monkeypatch):
    header = b'{"a":[' + item * (33_000_000 // len(item)) + b"0]}"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    monkeypatch.setattr(file, "json", None)
    with pytest.raises(fl.CheckpointError, match="too many values"):
        fl.load(path)


def test_a_structure_that_could_not_be_parsed_is_not_saved(path, monkeypatch):
    monkeypatch.setattr(file, "_MOST_PARSED_BYTES", 10_000)
    with pytest.raises(fl.CheckpointError, match="too many values"):
        fl.save(path, [[]] * 100)
