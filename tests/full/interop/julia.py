"""Flux's layers in NumPy, as the structs that Julia has.

Nothing here uses fluxlike, so it is a second opinion. Arrays have Julia's shapes: features first
and the batch last, or `(W, H, C, N)`.
"""

# ruff: noqa: RUF001 (Flux names its fields in Greek)

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

RANDOM = np.random.default_rng(0)
EPS = np.float32(1e-5)


def rand(*shape):
    return RANDOM.normal(0, 0.5, shape).astype(np.float32)


@dataclasses.dataclass(eq=False)
class Struct:
    """A value of a type such as `Flux.Dense`. A function is one with no fields."""

    kind: str
    fields: dict
    call: Callable | None = None

    def __call__(self, *inputs):
        return self.call(*inputs)

    def changed(self, fields):
        """With other fields, as another version of Flux had."""
        return dataclasses.replace(self, fields=fields)


def closure(call):
    return Struct("Main.#1#2", {}, call)


identity = Struct("Main.Base.#identity", {}, lambda x: x)
tanh = Struct("Main.Base.#tanh", {}, np.tanh)
plus = Struct("Main.Base.#+", {}, lambda *xs: sum(xs))
minus = Struct("Main.Base.#-", {}, np.subtract)
relu = Struct("NNlib.#relu", {}, lambda x: np.maximum(x, 0))
sigmoid = Struct("NNlib.#σ", {}, lambda x: 1 / (1 + np.exp(-x)))
softmax = Struct("NNlib.#softmax", {}, lambda x: np.exp(x) / np.exp(x).sum(0))
flatten = Struct("Flux.#flatten", {}, lambda x: x.reshape(-1, x.shape[-1], order="F"))


def leading(array, x):
    """Julia broadcasts from the first axis."""
    return np.reshape(array, np.shape(array) + (1,) * (x.ndim - np.ndim(array)))


def dense(inputs, outputs, f=identity, bias=True, weight=None):
    w, b = rand(outputs, inputs) if weight is None else weight, bias and rand(outputs)
    fields = {"weight": w, "bias": b, "σ": f}
    return Struct("Flux.Dense", fields, lambda x: f(np.tensordot(w, x, 1) + leading(b, x)))


def scale(*shape, f=identity):
    s, b = rand(*shape), rand(*shape)
    fields = {"scale": s, "bias": b, "σ": f}
    return Struct("Flux.Scale", fields, lambda x: f(leading(s, x) * x + leading(b, x)))


def bilinear(size, outputs):
    w, b = rand(outputs, size, size), rand(outputs)

    def call(x):
        return np.einsum("oij,in,jn->on", w, x[:size], x[size:]) + b[:, None]

    return Struct("Flux.Bilinear", {"weight": w, "bias": b, "σ": identity}, call)


def embedding(vocab, dim):
    w = rand(dim, vocab)
    return Struct("Flux.Embedding", {"weight": w}, lambda x: w[:, x])


def padded_embedding(vocab, dim, index):
    """As from Flux 0.16.11. `index` counts from 1, or is None."""
    w = rand(dim, vocab)
    fields = {"weight": w, "padding_idx": index}
    return Struct("Flux.Embedding", fields, lambda x: w[:, x] * (x + 1 != index))


def params(value):
    """The arrays that `Flux.params` lists: those that train, each at its first use."""
    if isinstance(value, Struct):
        skipped = ("μ", "σ²", "state", "rng")
        value = [field for name, field in value.fields.items() if name not in skipped]
    if isinstance(value, dict | tuple | list):
        parts = value.values() if isinstance(value, dict) else value
        return [*{id(x): x for part in parts for x in params(part)}.values()]
    return [value] if isinstance(value, np.ndarray) else []


def zygote_params(arrays):
    order = Struct("Zygote.Buffer", {"data": arrays, "freeze": False})
    table = Struct("Main.Base.IdDict", {"keys": arrays[::-1], "values": [None] * len(arrays)})
    known = Struct("Zygote.IdSet", {"dict": table})
    return Struct("Zygote.Params", {"order": order, "params": known})


def embedding_bag(vocab, dim):
    w, mean = rand(dim, vocab), Struct("Statistics.#mean", {})
    return Struct("Flux.EmbeddingBag", {"weight": w, "reduction": mean}, lambda x: w[:, x].mean(1))


def _taps(kernel, sizes, stride, dilation):
    """For each place in a window, the slices of the larger image that it meets."""
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, sizes, stride, dilation, strict=True)
        yield tap, tuple(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in axes)


def _windows(x, kernel, stride, pad, dilation):
    x = np.pad(x, [*zip(pad[::2], pad[1::2], strict=True), (0, 0), (0, 0)])
    axes = zip(x.shape, kernel, stride, dilation, strict=False)
    sizes = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in axes]
    return [(tap, x[place]) for tap, place in _taps(kernel, sizes, stride, dilation)]


def _ungrouped(w, groups):
    """A kernel with zeros between its groups."""
    full = np.zeros((*w.shape[:-2], w.shape[-2] * groups, w.shape[-1]))
    rows, columns = w.shape[-2], w.shape[-1] // groups
    for group in range(groups):
        own = slice(group * columns, (group + 1) * columns)
        full[..., group * rows : (group + 1) * rows, own] = w[..., own]
    return full


def _geometry(rank, stride=None, pad=None, dilation=None):
    ones = (1,) * rank
    return {"stride": stride or ones, "pad": pad or (0,) * 2 * rank, "dilation": dilation or ones}


def conv(kernel, inputs, outputs, f=identity, *, groups=1, flip=True, **options):
    w, b = rand(*kernel, inputs // groups, outputs), rand(outputs)
    geometry = _geometry(len(kernel), **options)
    full = np.flip(_ungrouped(w, groups), tuple(range(len(kernel) * flip)))

    def call(x):
        windows = _windows(x, kernel, **geometry)
        return f(sum(full[tap].T @ window for tap, window in windows) + b[:, None])

    fields = {"σ": f, "weight": w, "bias": b, **geometry}
    if not flip:
        return Struct("Flux.CrossCor", fields, call)
    return Struct("Flux.Conv", fields | {"groups": groups}, call)


def conv_transpose(kernel, inputs, outputs, *, groups=1, outpad=None, **options):
    w, b = rand(*kernel, outputs // groups, inputs), rand(outputs)
    stride, pad, dilation = _geometry(len(kernel), **options).values()
    outpad = outpad or (0,) * len(kernel)
    full = np.flip(_ungrouped(w, groups), tuple(range(len(kernel))))

    def call(x):
        axes = zip(x.shape, kernel, stride, dilation, outpad, strict=False)
        sizes = [(n - 1) * s + (k - 1) * d + 1 + extra for n, k, s, d, extra in axes]
        y = np.zeros((*sizes, outputs, x.shape[-1]))
        for tap, place in _taps(kernel, x.shape[:-2], stride, dilation):
            y[place] += full[tap] @ x
        ends = zip(sizes, pad[::2], pad[1::2], strict=True)
        return y[tuple(slice(low, n - high) for n, low, high in ends)] + b[:, None]

    fields = {"σ": identity, "weight": w, "bias": b, "stride": stride, "pad": pad}
    fields |= {"outpad": outpad, "dilation": dilation, "groups": groups}
    return Struct("Flux.ConvTranspose", fields, call)


def max_pool(k):
    def call(x):
        return np.max([window for _, window in _windows(x, k, **_geometry(len(k), k))], 0)

    return Struct("Flux.MaxPool", {"k": k, "pad": (0,) * 2 * len(k), "stride": k}, call)


def upsample(factors):
    def call(x):
        return x.repeat(factors[0], 0).repeat(factors[1], 1)

    return Struct("Flux.Upsample", {"scale": factors, "size": None}, call)


def pixel_shuffle(r):
    def call(x):
        w, h, _, n = x.shape
        x = x.reshape(w, h, r, r, -1, n, order="F").transpose(2, 0, 3, 1, 4, 5)
        return x.reshape(w * r, h * r, -1, n, order="F")

    return Struct("Flux.PixelShuffle", {"r": r}, call)


def dropout():
    twister = Struct("Random.MersenneTwister", {"seed": np.arange(4, dtype=np.uint32)})
    fields = {"p": 0.5, "dims": Struct("Main.Base.Colon", {}), "active": None, "rng": twister}
    return Struct("Flux.Dropout", fields, lambda x: x)


def _standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + EPS)


def _norm_fields(channels, f, tracked, eps=EPS):
    mean, variance = (rand(channels), np.exp(rand(channels))) if tracked else (None, None)
    fields = {"λ": f, "β": rand(channels), "γ": rand(channels), "μ": mean, "σ²": variance}
    fields |= {"ϵ": eps, "momentum": np.float32(0.1), "affine": True, "track_stats": tracked}
    return fields | {"active": None, "chs": channels}


def batch_norm(channels, f=identity, kind="BatchNorm", eps=EPS):
    fields = _norm_fields(channels, f, True, eps)
    b, g, mean, variance = (fields[name][:, None] for name in ("β", "γ", "μ", "σ²"))
    return Struct(f"Flux.{kind}", fields, lambda x: f(g * (x - mean) / np.sqrt(variance + eps) + b))


def group_norm(channels, groups):
    fields = {"G": groups} | _norm_fields(channels, identity, False)

    def call(x):
        y = _standard(x.reshape(-1, groups, x.shape[-1], order="F"), 0)
        return fields["γ"][:, None] * y.reshape(x.shape, order="F") + fields["β"][:, None]

    return Struct("Flux.GroupNorm", fields, call)


def layer_norm(*shape, f=identity):
    diag = scale(*shape, f=f)
    fields = {"λ": f, "diag": diag, "ϵ": EPS, "size": shape, "affine": True}
    return Struct("Flux.LayerNorm", fields, lambda x: diag(_standard(x, tuple(range(len(shape))))))


def _step(kind, fields, x, h, c):
    o, b = len(h), fields.get("b", fields.get("bias"))
    gx, gh = fields["Wi"] @ x + b[:, None], fields["Wh"] @ h
    if kind == "RNN":
        return fields["σ"](gx + gh), c
    if kind == "LSTM":
        i, f, g, out = np.split(gx + gh, 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(out) * np.tanh(c), c
    r, z = np.split(sigmoid(gx[: 2 * o] + gh[: 2 * o]), 2)
    reset = r * gh[2 * o :] if kind == "GRU" else fields["Wh_h̃"] @ (r * h)
    return (1 - z) * np.tanh(gx[2 * o :] + reset) + z * h, c


def recurrent(kind, inputs, size, *, state0=None):
    """A layer over `(features, T, N)`. With `state0`, a function of a shape, as until Flux 0.14."""
    rows = size * {"RNN": 1, "LSTM": 4}.get(kind, 3)
    fields = {"σ": tanh} if kind == "RNN" else {}
    fields["Wi"] = rand(rows, inputs)
    fields["Wh"] = rand(2 * size if kind == "GRUv3" and state0 else rows, size)
    fields["b" if state0 or "GRU" in kind else "bias"] = rand(rows)
    if kind == "GRUv3":
        fields["Wh_h̃"] = rand(size, size)
    start = [state0(size, 1) if state0 else np.zeros((size, 1)) for _ in "hc"]

    def call(x):
        (h, c), outputs = start, []
        for step in range(x.shape[1]):
            h, c = _step(kind, fields, x[:, step], h, c)
            outputs.append(h)
        return np.stack(outputs, 1)

    cell = Struct(f"Flux.{kind}Cell", fields)
    if not state0:
        return Struct(f"Flux.{kind}", {"cell": cell}, call)
    fields["state0"] = tuple(start) if kind == "LSTM" else start[0]
    return Struct("Flux.Recur", {"cell": cell, "state": rand(size, 7)}, call)


def attention(dim, heads):
    q, k, v, out = (dense(dim, dim, bias=False) for _ in range(4))

    def call(x):
        qs, ks, vs = (f(x).reshape(-1, heads, *x.shape[1:], order="F") for f in (q, k, v))
        weights = softmax(np.einsum("dhsn,dhtn->sthn", ks, qs) / np.sqrt(len(qs)))
        return out(np.einsum("dhsn,sthn->dhtn", vs, weights).reshape(x.shape, order="F"))

    fields = {"nheads": heads, "q_proj": q, "k_proj": k, "v_proj": v}
    fields |= {"attn_drop": dropout(), "out_proj": out}
    return Struct("Flux.MultiHeadAttention", fields, call)


def weight_norm(layer, dims):
    """Stores another length of a layer's weight along `dims`, and the gain that undoes that."""
    w = layer.fields["weight"]
    gain = np.sqrt(np.square(w).sum(dims - 1, keepdims=True))
    stored = layer.changed(layer.fields | {"weight": w * (2 + np.abs(rand(*gain.shape)))})
    fields = {"layer": stored, "g": gain, "which": "weight", "dims": dims}
    return Struct("Flux.WeightNorm", fields, layer)


def chain(*layers, **named):
    def call(x):
        for layer in layers or named.values():
            x = layer(x)
        return x

    return Struct("Flux.Chain", {"layers": layers or named}, call)


def parallel(connection, *layers, **named):
    def call(x):
        return connection(*(layer(x) for layer in layers or named.values()))

    return Struct("Flux.Parallel", {"connection": connection, "layers": layers or named}, call)


def fusion(connection, first, second):
    fields = {"connection": connection, "layers": (first, second)}
    return Struct("Flux.PairwiseFusion", fields, lambda x: second(connection(first(x), x)))


def skip(layer, connection):
    fields = {"layers": layer, "connection": connection}
    return Struct("Flux.SkipConnection", fields, lambda x: connection(layer(x), x))


def maxout(*layers):
    return Struct("Flux.Maxout", {"layers": layers}, lambda x: np.max([f(x) for f in layers], 0))
