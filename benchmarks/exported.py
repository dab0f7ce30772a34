"""How far onnxruntime is from JAX on exported models, at lengths other than the example's."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import fluxlike as fl

EXAMPLE_LENGTH = 16


def models():
    """Each one's name, the model, and the longest row to try."""
    for name, longest in (("google-bert/bert-base-uncased", 512), ("openai-community/gpt2", 1024)):
        yield name, fl.models.from_pretrained(name), longest
    fl.seed(0)
    recurrent = fl.Chain(fl.Embedding(1000, 128), fl.LSTM(128, 256))
    yield "Chain(Embedding(1000, 128), LSTM(128, 256))", recurrent, 1024


def rows(length):
    """Random tokens and their mask: one row is padded on the right, and one on the left."""
    tokens = np.random.default_rng(0).integers(1000, size=(2, length), dtype=np.int32)
    kept = np.arange(length) < length * 3 // 4
    return tokens, np.stack([kept, kept[::-1]])


def compare(model, session, length):
    """The largest difference and the largest output, at real positions."""
    tokens, mask = rows(length)
    ours = fl.read(fl.predict(model, tokens, mask=mask))[mask]
    theirs = session.run(None, {"input": tokens, "mask": mask})[0][mask]
    return np.abs(ours - theirs).max(), np.abs(ours).max()


def main():
    print("| Model | Length 7 | 128 | Longest | Largest output |\n|---|--:|--:|--:|--:|")
    for name, model, longest in models():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            tokens, mask = (fl.dynamic(x, length=1) for x in rows(EXAMPLE_LENGTH))
            fl.export_onnx(path, model, tokens, mask=mask)
            session = onnxruntime.InferenceSession(path)
        gaps, outputs = zip(*(compare(model, session, n) for n in (7, 128, longest)), strict=True)
        cells = " | ".join(f"{gap:.1e}" for gap in gaps)
        print(f"| `{name}` | {cells} at {longest:,} | {max(outputs):.3g} |", flush=True)


if __name__ == "__main__":
    main()
