"""The outputs of our model and of Transformers' module, for the same rows or images."""

import jax
import numpy as np

import fluxlike as fl
from tests.full.models.family_cases import ENCODERS, IMAGES, VOCAB, output
from tests.helpers import assert_close, randn

ROWS = [np.random.default_rng(n).integers(VOCAB, size=n) for n in (9, 4)]
ROWS[0][[2, 5, 6]] = 0, 3, 1  # each is some config's padding token


def images_for(fields):
    size = (11, 6) if fields["model_type"] == "dinov2" else np.broadcast_to(fields["image_size"], 2)
    return randn(2, *map(int, size), fields.get("num_channels", 3))


def segments_for(fields):
    count = fields.get("type_vocab_size", 2) if fields["model_type"] in ENCODERS[:3] else 0
    return [row % count for row in ROWS] if count else None


def theirs(module, fields):
    """Transformers' output for each row alone, with no padding."""
    if fields["model_type"] in IMAGES:
        return list(output(module, images_for(fields).transpose(0, 3, 1, 2)))
    segments = segments_for(fields)
    extras = [{"token_type_ids": x[None]} for x in segments] if segments else [{}, {}]
    return [output(module, row[None], **extra)[0] for row, extra in zip(ROWS, extras, strict=True)]


def ours(model, fields, side="right"):
    """Our output for each row, from one padded batch."""
    if fields["model_type"] in IMAGES:
        return list(model(images_for(fields)))
    tokens, mask = fl.batchseq(ROWS, 99, lengths=[11], side=side)
    segments = segments_for(fields)
    extra = {"segments": fl.batchseq(segments, 99, lengths=[11], side=side)[0]} if segments else {}
    y = model(tokens, mask=mask, **extra)
    return [row[kept] if row.ndim > 1 else row for row, kept in zip(y, mask, strict=True)]


def in_numpy(tensors):
    return tuple(tensor.detach().float().numpy() for tensor in tensors)


def assert_same_outputs(model, module, fields, tol=1e-4):
    rows = jax.jit(lambda model: ours(model, fields))(model)
    assert_close(tuple(rows), in_numpy(theirs(module, fields)), tol)
