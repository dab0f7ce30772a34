"""What to write instead of a name that comes from Flux or from PyTorch."""

_RENAMED = {
    **{"Linear": "Dense", "Sequential": "Chain", "Module": "Layer", "Parameter": "param"},
    **{"Conv2d": "CrossCor", "BatchNorm2d": "BatchNorm", "MaxPool2d": "MaxPool", "ReLU": "relu"},
    **{"Flatten": "flatten", "cross_entropy": "logitcrossentropy", "manual_seed": "seed"},
    **{"trainables": "params", "trainable": "params", "Params": "params", "layer": "Layer"},
    **{"functor": "Layer", "loadmodel": "load", "eachobs": "DataLoader", "σ": "sigmoid"},  # noqa: RUF001
    **{"sigmoid_fast": "sigmoid", "tanh_fast": "tanh", "gelu_tanh": "gelu", "silu": "swish"},
    **{"OneHotMatrix": "OneHotArray", "OneHotVector": "OneHotArray", "normalize": "normalise"},
    **{"upsample_nearest": "Upsample", "upsample_bilinear": "Upsample", "dropout": "Dropout"},
    **{"pixel_shuffle": "PixelShuffle", "maxpool": "MaxPool", "meanpool": "MeanPool"},
    **{"conv": "Conv", "dot_product_attention": "MultiHeadAttention", "Recur": "Recurrence"},
    **{"ones32": "ones", "zeros32": "zeros", "withjacobian": "jacobian"},
}
_OPTIMISERS = {
    "Descent": "sgd(0.1)",
    "Momentum": "sgd(0.01, momentum=0.9)",
    "Nesterov": "sgd(0.001, momentum=0.9, nesterov=True)",
    "RMSProp": "rmsprop(1e-3)",
    "Rprop": "rprop(1e-3)",
    "Adam": "adam(1e-3)",
    "AdamW": "adamw(1e-3, weight_decay=0.0)",
    "RAdam": "radam(1e-3)",
    "NAdam": "nadam(1e-3)",
    "AdaMax": "adamax(1e-3)",
    "AdaGrad": "adagrad(0.1)",
    "AdaDelta": "adadelta(1.0)",
    "AMSGrad": "amsgrad(1e-3)",
    "OAdam": "optimistic_adam_v2(1e-3)",
    "AdaBelief": "adabelief(1e-3)",
    "Lion": "lion(1e-3)",
    "OptimiserChain": "chain(first, second)",
    "ClipNorm": "clip_by_global_norm(10.0), which measures all the arrays together",
    "ClipGrad": "clip(10.0)",
    "ClipValue": "clip(10.0)",
    "WeightDecay": "add_decayed_weights(5e-4)",
    "AccumGrad": "MultiSteps(optimizer, n)",
    "ExpDecay": "exponential_decay(1e-3, steps, 0.1) as the rate",
}
_OTHERS = {
    "trainmode": "a model is in training mode inside trainstep, Trainer and in_training(f); "
    "testmode(model, on=False) undoes testmode",
    "Optimisers": "optimisers are optax's, such as optax.adam(1e-3)",
    "Optimise": "optimisers are optax's, such as optax.adam(1e-3)",
    "Losses": "write fluxlike.losses, or a loss's own name, as in fluxlike.mse",
    "ctc_loss": "write optax.ctc_loss(logits, logit_paddings, labels, label_paddings)",
    "pullback": "write jax.vjp(f, *args)",
    "ignore_derivatives": "write jax.lax.stop_gradient(x)",
    "reset": "a recurrent layer keeps no state; pass it one, as initialstates gives",
    "early_stopping": "pass callbacks=[EarlyStopping(patience=3)] to fit",
    "plateau": "chain optax.contrib.reduce_on_plateau(), or call adjust(opt, optimizer)",
    "shuffleobs": "write DataLoader(data, batchsize, shuffle=True), or splitobs(..., shuffle=True)",
    "leavepout": "write kfolds(data, rows // p)",
    "numobs": "write len(x)",
    "getobs": "write x[rows]",
    "batch": "write jnp.stack(items), or batchseq for sequences",
    "unbatch": "write list(x)",
    "stack": "write jnp.stack(items)",
    "unstack": "write jnp.unstack(x)",
    "unsqueeze": "write jnp.expand_dims(x, axis)",
    "chunk": "write jnp.array_split(x, n)",
    "batched_mul": "write a @ b",
    "rand32": "write jax.random.uniform(key, shape)",
    "randn32": "write jax.random.normal(key, shape)",
    **{
        f"pad_{kind}": f"write jnp.pad(x, widths, mode={mode!r})"
        for kind, mode in [
            *[("zeros", "constant"), ("constant", "constant"), ("reflect", "reflect")],
            *[("symmetric", "symmetric"), ("circular", "wrap"), ("repeat", "edge")],
        ]
    },
    "SamePad": 'write pad="same"',
}


def advice(name: str) -> str:
    """The end of the error for a name that the package lacks."""
    if name in _RENAMED:
        return f"; its name for that is {_RENAMED[name]}"
    if name in _OPTIMISERS:
        return f"; optimisers are optax's, so write optax.{_OPTIMISERS[name]}"
    return f"; {_OTHERS[name]}" if name in _OTHERS else ""
