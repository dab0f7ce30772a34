"""The rotary settings of a config, which Transformers 4 and 5 spell differently."""

import math
from typing import Any

import numpy as np

from fluxlike.models.config import Config

_ORIGINAL = "original_max_position_embeddings"


def with_both_spellings(config: Config) -> Config:
    """With `rope_theta` and `rope_scaling`, as in version 4, and `rope_parameters`, as in 5."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := config.get(name, {}), dict) or dict in map(type, given.values()):
        raise config.refusal(name, "fluxlike reads one set of rotary settings for all layers")
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise config.refusal(name, "fluxlike has only linear, llama3 and yarn scaling")
    for place in (config, Config(given, config.source)):
        place.require("rotated in all its features", partial_rotary_factor=[1, None])
    base = given.get("rope_theta", config.get("rope_theta", 10_000.0))
    settings = {key: x for key, x in given.items() if key not in ("type", "rope_theta")}
    settings["rope_type"] = kind
    if kind in ("llama3", "yarn"):
        longest = config.get("max_position_embeddings")
        settings[_ORIGINAL] = config.get(_ORIGINAL, given.get(_ORIGINAL, longest))
    return config.updated(
        rope_theta=base,
        rope_scaling=None if kind == "default" else settings,
        rope_parameters=settings | {"rope_theta": base},
    )


def attention_options(config: Config, features: int) -> dict[str, Any]:
    """The arguments of `MultiHeadAttention`, for heads of so many features."""
    settings = Config(config.get("rope_parameters"), config.source)
    base, kind = settings.real("rope_theta"), settings.get("rope_type")
    options: dict[str, Any] = {"rotary": True, "rotary_base": base}
    if kind == "default":
        return options
    if kind == "linear":
        return options | {"rotary_scale": settings.real("factor")}
    original, pairs = settings.integer(_ORIGINAL), np.arange(features // 2)
    # Pairs that turned often within the original context keep their speed, those that turned
    # seldom are slowed by the whole factor, and between them the two speeds are mixed.
    if kind == "llama3":
        factor = settings.real("factor")
        few, many = settings.real("low_freq_factor"), settings.real("high_freq_factor")
        turns = original * base ** (-pairs / len(pairs)) / math.tau
        slowed = np.clip((many - turns) / max(many - few, 1e-9), 0, 1)
    else:
        factor = settings.real("factor", config.integer("max_position_embeddings") / original)
        limits = settings.real("beta_fast", 0) or 32, settings.real("beta_slow", 0) or 1
        first, last = (len(pairs) * math.log(original / math.tau / n, base) for n in limits)
        if settings.fields.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, features - 1)
        slowed = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        options["scale"] = _yarn_gain(settings, factor) ** 2 / math.sqrt(features)
    return options | {"rotary_scale": 1 / (1 - slowed + slowed / factor)}


def _yarn_gain(settings: Config, factor: float) -> float:
    """YaRN also lengthens the queries and the keys."""
    growth = 0.1 * math.log(max(factor, 1))
    own, overall = settings.real("mscale", 0), settings.real("mscale_all_dim", 0)
    gain = (1 + growth * own) / (1 + growth * overall) if own and overall else 1 + growth
    return settings.real("attention_factor", gain)
