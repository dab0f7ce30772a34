"""Fine-tune a pretrained encoder to tell which of four standard modules a docstring is from."""

import calendar
import inspect
import logging
import mailbox
import tarfile

import numpy as np
import optax
from transformers import AutoTokenizer

import fluxlike as fl

MODULES, LENGTH = (calendar, mailbox, logging, tarfile), 32


def docstrings(module):
    members = [getattr(module, name) for name in module.__all__]
    members += [x for cls in filter(inspect.isclass, members) for x in vars(cls).values()]
    return sorted({x.__doc__ for x in members if inspect.isroutine(x) and x.__doc__})


def loss(model, tokens, mask, labels):
    logits = model(tokens, mask=mask)
    return fl.logitcrossentropy(logits, labels), {"accuracy": fl.accuracy(logits, labels)}


def main(name="sentence-transformers/all-MiniLM-L6-v2", epochs=3):
    """The accuracy on a fifth of the texts that the model was not trained on."""
    fl.seed(0)
    pairs = [(text, label) for label, module in enumerate(MODULES) for text in docstrings(module)]
    texts, labels = zip(*pairs, strict=True)
    rows = AutoTokenizer.from_pretrained(name)(list(texts), truncation=True, max_length=LENGTH)
    data = *fl.batchseq(rows["input_ids"], lengths=[LENGTH]), np.array(labels)
    training, held_out = fl.splitobs(data, 0.8, shuffle=True)

    model = fl.models.from_pretrained(name, classes=len(MODULES)) | fl.gpu
    trainer = fl.Trainer(loss, model, optax.adamw(2e-4))
    batches = fl.DataLoader(training, 16, shuffle=True, partial=False)
    return trainer.fit(batches, epochs, validation=held_out)["val_accuracy"][-1]


if __name__ == "__main__":
    print(f"accuracy on held-out texts: {main():.1%}")
