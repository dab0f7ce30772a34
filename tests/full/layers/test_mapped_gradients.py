"""A custom derivative under `vmap` must put the mapped axis where its function does."""

import jax
import jax.numpy as jnp
import pytest

import fluxlike as fl
from tests.cpu.kernels.test_not_finite import KERNELS
from tests.helpers import KEY, assert_close, randn
from tests.samples.catalogue import build, every_layer


def assert_maps_as_it_loops(f, point):
    points = jnp.stack([point, point / 2], -1)

    def gradient(over_all):
        def score(points):
            return sum((y * randn(*y.shape)).sum() for y in jax.tree.leaves(over_all(points)))

        return jax.jit(jax.value_and_grad(score))(points)

    looped = gradient(lambda points: jax.lax.map(f, jnp.moveaxis(points, -1, 0)))
    assert_close(gradient(jax.jit(jax.vmap(f, -1))), looped, 1e-3)


@every_layer
@pytest.mark.parametrize("mapped", ["weights", "input"])
def test_a_layers_gradient_under_a_compiled_map_is_that_of_a_loop(code, mapped):
    layer, x = build(code)
    point, rebuild = fl.destructure(layer if mapped == "weights" else x)

    def call(flat):
        args = (rebuild(flat), x) if mapped == "weights" else (layer, rebuild(flat))
        return fl.in_training(lambda model, x: model(x))(*args, key=KEY)[0]

    assert_maps_as_it_loops(call, point)


@pytest.mark.parametrize("name", KERNELS)
def test_so_is_a_kernels_in_each_argument(name):
    tuned, _, shapes = KERNELS[name]
    args = [randn(*shape, seed=index) for index, shape in enumerate(shapes)]
    for at, point in enumerate(args):
        assert_maps_as_it_loops(lambda x, at=at: tuned(*args[:at], x, *args[at + 1 :]), point)
