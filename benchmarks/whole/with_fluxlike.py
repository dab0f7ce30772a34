"""Each job as a user would write it, with no flags."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fluxlike as fl
from benchmarks.whole.jobs import FOLDS, PREDICTED, RATE_FACTORS, VOCABULARY

# JAX's events, and ours. Lowering is Python too, so it counts as tracing.
PHASES = {
    "/jax/core/compile/jaxpr_trace_duration": "tracing",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "tracing",
    "/fluxlike/load": "loading",
    "/jax/core/compile/backend_compile_duration": "compiling",
}


def build(name):
    if name == "mlp":
        return fl.Chain(fl.Dense(784, 256, fl.relu), fl.Dense(256, 256, fl.relu), fl.Dense(256, 10))
    if name == "cnn":
        return fl.Chain(
            fl.Conv((3, 3), 1, 32, pad=1), fl.BatchNorm(32, fl.relu), fl.MaxPool((2, 2)),
            fl.Conv((3, 3), 32, 64, pad=1), fl.BatchNorm(64, fl.relu), fl.MaxPool((2, 2)),
            fl.flatten, fl.Dropout(0.25), fl.Dense(7 * 7 * 64, 10),
        )  # fmt: skip
    if name == "lstm":
        return fl.Chain(fl.LSTM(32, 256), lambda x: x[:, -1], fl.Dense(256, 10))
    if name == "gpt":
        return fl.models.gpt2(vocab=VOCABULARY, context=128, dim=256, depth=6, heads=4)
    return fl.models.resnet(18, classes=10)


def start(platform, spans):
    """Start the device, and from then on note each phase's `(name, start, end)`."""
    assert (jnp.ones(1) + 1).block_until_ready().device.platform == platform

    def note(event, start, end, **_):
        spans.extend([(PHASES[event], start, end)] if event in PHASES else [])

    jax.monitoring.register_event_time_span_listener(note)


def loss(model, x, y):
    return fl.logitcrossentropy(model(x), y)


def cross_validate(job, x, y, rate):
    """Each row's held-out scores, at the rate that is best over all folds."""
    optimizers, scores = [optax.adam(rate * factor) for factor in RATE_FACTORS], []
    for training, (held_out, _) in fl.kfolds((x, y), FOLDS):
        models = [fl.Chain(fl.Dense(4, 16, fl.relu), fl.Dense(16, 3)) for _ in optimizers]
        data = fl.DataLoader(training, job.batch, shuffle=True)
        results = fl.sweep(loss, models, data, optimizers, job.epochs)
        scores.append([fl.read(model(held_out)) for model, _ in results])
    return max(np.concatenate(scores, 1), key=lambda own: (own.argmax(-1) == y).sum())


def run(name, job, x, y, rate, platform):
    if name == "folds":
        return cross_validate(job, x, y, rate)
    model = build(name) | (fl.gpu if platform == "gpu" else fl.cpu)
    model = fl.train(
        loss,
        model,
        fl.DataLoader((x, y), job.batch, shuffle=True),
        optax.adam(rate),
        job.epochs,
        compute_dtype=jnp.bfloat16 if name == "gpt" else None,
    )
    return model(x[:PREDICTED]).block_until_ready()


def classes(scores):
    return fl.read(scores.argmax(-1))
