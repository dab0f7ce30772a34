import argparse
import collections
import json
import types

import pytest

import fluxlike as fl
from fluxlike.checkpoint import file
from tests.samples.mappings import Mirrored


class Configured(fl.Layer):
    def __init__(self, config):
        self.config = config


class Plain:
    def __init__(self, **settings):
        vars(self).update(settings)


OWN = [types.SimpleNamespace, argparse.Namespace, Plain, collections.UserDict]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


@pytest.mark.parametrize("kind", [*OWN, dict, collections.OrderedDict])
def test_a_config_that_differs_is_listed(kind, path):
    def layer(scale=2.0, name="a", **more):
        return Configured(kind(inner=kind(scale=scale), name=name, **more))

    fl.save(path, layer())
    assert isinstance(fl.load(path, like=layer()).config, kind)
    for other, words in (
        (layer(scale=3.0), "config.inner.scale: the file has 2.0, expected 3.0"),
        (layer(name="b"), "config.name"),
        (layer(depth=1), "config.depth: the file has nothing"),
    ):
        with pytest.raises(fl.CheckpointError, match=words):
            fl.load(path, like=other)


@pytest.mark.parametrize("kind", OWN)
def test_the_text_in_an_object_of_the_users_is_not_written(kind, path):
    fl.save(path, Configured(kind(token="open-sesame", by_token={"open-sesame": ["open-sesame"]})))
    assert b"sesame" not in path.read_bytes()


def test_format_1s_mappings_still_open(path, monkeypatch):
    opaque = {"type": "opaque", "name": "Mirrored(...)", "exact": False, "data": True}
    pairs = [["1", 0.5], ["2", 1.5]]
    counts = {"type": "object", "name": "defaultdict", "known": False, "items": pairs}
    like = Configured([Mirrored("first", scale=2), collections.defaultdict(int, {2: 1.5, 1: 0.5})])
    fl.save(path, like)
    document = json.loads(file.read(path)[1])
    document["root"]["items"][0][1]["values"] = [opaque, counts]
    with monkeypatch.context() as patch:
        patch.setattr(file, "VERSION", 1)
        file.write(path, {}, document)
    assert fl.load(path, like=like).config == like.config


def test_a_mapping_of_plain_values_beside_a_model_loads_in_the_class_of_like(path):
    fl.save(path, {"notes": Mirrored("first", epoch=3)})
    assert fl.load(path) == {"notes": {"epoch": 3}}
    assert fl.load(path, like={"notes": Mirrored("first", epoch=0)})["notes"].epoch == 3
