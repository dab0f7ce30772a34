"""What to write instead of a name that comes from PyTorch."""

import difflib
from collections.abc import Iterable

NAMES = {
    **{"Linear": "Dense", "Sequential": "Chain", "Module": "Layer", "Parameter": "param"},
    **{"Conv2d": "CrossCor", "BatchNorm2d": "BatchNorm", "MaxPool2d": "MaxPool", "ReLU": "relu"},
    **{"Flatten": "flatten", "cross_entropy": "logitcrossentropy", "manual_seed": "seed"},
}
METHODS = {
    **dict.fromkeys(["to", "cuda"], "model | fluxlike.gpu"),
    "parameters": "fluxlike.params(model)",
    "state_dict": "fluxlike.state(model)",
    "eval": "model(x), which is always in test mode",
    "train": "fluxlike.Trainer, or in_training",
}


def unknown_option(name: str, options: Iterable[str]) -> TypeError:
    listed = list(options)
    near = [option for option in listed if option in name] or difflib.get_close_matches(
        name, listed
    )
    guess = f"Did you mean {near[0]}=? " if near else ""
    return TypeError(f"there is no option {name!r}. {guess}It takes {', '.join(listed) or 'none'}")
