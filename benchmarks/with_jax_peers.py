"""The MLP and the CNN in Flax NNX, Equinox and Keras, each in its fastest documented form."""

import functools
import itertools
import os

import jax
import jax.numpy as jnp
import optax

from benchmarks.tasks import LEARNING_RATE, Contender


def _layers(task):
    """A weight and a bias for each layer."""
    arrays = [jnp.asarray(x) for x in task.weights().values()]
    return list(zip(arrays[::2], arrays[1::2], strict=True))


def _entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def _contender(task, params, step):
    batches = jax.device_put(task.batches(*task.data()))

    def run(steps):
        for batch in itertools.islice(itertools.cycle(batches), steps):
            loss = step(*batch)
        loss.block_until_ready()

    return Contender(
        sum(x.size for x in jax.tree.leaves(params)),
        lambda: float(step(*batches[0])),
        run,
        fewest=8,
    )


def _flattened(task, params, forward):
    """A step under plain `jax.jit`, on a state that is flattened once and donated."""
    optimizer = optax.adam(LEARNING_RATE)
    leaves, structure = jax.tree.flatten((params, optimizer.init(params)))

    @functools.partial(jax.jit, donate_argnums=0)
    def update(leaves, x, y):
        params, opt = structure.unflatten(leaves)
        loss, grads = jax.value_and_grad(lambda p: _entropy(forward(p, x), y))(params)
        updates, opt = optimizer.update(grads, opt)
        return loss, jax.tree.leaves((optax.apply_updates(params, updates), opt))

    def step(*batch):
        loss, leaves[:] = update(leaves, *batch)
        return loss

    return _contender(task, params, step)


def flax(task, *, flattened=False):
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self):
            self.layers = nnx.List()
            for weight, bias in _layers(task):
                sizes = (*weight.shape[-2:], *[weight.shape[:2]] * (weight.ndim == 4))
                layer = (nnx.Conv if weight.ndim == 4 else nnx.Linear)(*sizes, rngs=nnx.Rngs(0))
                layer.kernel[...], layer.bias[...] = weight, bias
                self.layers.append(layer)

        def __call__(self, x):
            for layer in list(self.layers)[:-1]:
                if isinstance(layer, nnx.Conv):
                    x = nnx.max_pool(nnx.relu(layer(x)), (2, 2), (2, 2))
                else:
                    x = nnx.relu(layer(x.reshape(len(x), -1)))
            return self.layers[-1](x)

    @nnx.jit
    def step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda m: _entropy(m(x), y))(model)
        optimizer.update(model, grads)
        return loss

    model = Net()
    if flattened:
        graph, params = nnx.split(model)
        return _flattened(task, params, lambda params, x: nnx.merge(graph, params)(x))
    optimizer = nnx.Optimizer(model, optax.adam(LEARNING_RATE), wrt=nnx.Param)
    return _contender(task, nnx.state(model, nnx.Param), nnx.cached_partial(step, model, optimizer))


def flax_flattened(task):
    return flax(task, flattened=True)


def equinox(task, *, flattened=False):
    import equinox as eqx

    layers, key = [], jax.random.key(0)
    for weight, bias in _layers(task):
        if weight.ndim == 4:
            layer = eqx.nn.Conv2d(*weight.shape[2:], 3, padding=1, key=key)
            arrays = weight.transpose(3, 2, 0, 1), bias[:, None, None]
        else:
            layer, arrays = eqx.nn.Linear(*weight.shape, key=key), (weight.T, bias)
        layers.append(eqx.tree_at(lambda m: (m.weight, m.bias), layer, arrays))

    def forward(layers, x):
        x = x.transpose(2, 0, 1) if x.ndim == 3 else x
        for layer in layers[:-1]:
            if isinstance(layer, eqx.nn.Conv2d):
                x = eqx.nn.MaxPool2d(2, 2)(jax.nn.relu(layer(x)))
            else:
                x = jax.nn.relu(layer(x.transpose(1, 2, 0).ravel() if x.ndim == 3 else x))
        return layers[-1](x)

    if flattened:
        return _flattened(task, layers, jax.vmap(forward, (None, 0)))
    optimizer = optax.adam(LEARNING_RATE)
    state = [layers, optimizer.init(layers)]

    @eqx.filter_jit(donate="all-except-first")
    def update(batch, layers, opt):
        x, y = batch
        loss, grads = eqx.filter_value_and_grad(
            lambda m: _entropy(jax.vmap(forward, (None, 0))(m, x), y)
        )(layers)
        updates, opt = optimizer.update(grads, opt)
        return loss, eqx.apply_updates(layers, updates), opt

    def step(*batch):
        loss, *state[:] = update(batch, *state)
        return loss

    return _contender(task, layers, step)


def equinox_flattened(task):
    return equinox(task, flattened=True)


def keras(task):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    x, y = task.data()
    pairs, layers = _layers(task), [keras.Input(x.shape[1:])]
    for weight, bias in pairs:
        if weight.ndim == 4:
            layers += [
                keras.layers.Conv2D(len(bias), 3, padding="same", activation="relu"),
                keras.layers.MaxPool2D(),
            ]
        else:
            activation = None if bias is pairs[-1][1] else "relu"
            layers += [keras.layers.Flatten(), keras.layers.Dense(len(bias), activation)]
    model = keras.Sequential(layers)
    model.set_weights([array for pair in pairs for array in pair])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(LEARNING_RATE), loss, steps_per_execution=50)
    granule = len(x) // task.batch

    def probe():
        value = float(loss(y[: task.batch], model(x[: task.batch])))
        model.fit(x[: 50 * task.batch], y[: 50 * task.batch], task.batch, shuffle=False, verbose=0)
        return value

    def run(steps):
        model.fit(x, y, task.batch, steps // granule, shuffle=False, verbose=0)

    return Contender(model.count_params(), probe, run, granule=granule)
