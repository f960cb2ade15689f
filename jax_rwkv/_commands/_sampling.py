"""The flags that say how tokens are drawn."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax_rwkv.generation import Sampling

PRESETS = ["plain", "chat", "creative", "functions", "think"]
_REAL = {"type": float, "metavar": "X"}  # Sampling checks the ranges.
_FIELDS = {
    "temperature": ("0 takes the likeliest token", _REAL),
    "top_k": ("keep this many of the likeliest tokens; 0 keeps all", {"type": int, "metavar": "N"}),
    "top_p": ("keep the likeliest tokens up to this probability", _REAL),
    "presence_penalty": ("lowers the logit of a token once used", _REAL),
    "frequency_penalty": ("lowers it again with each use", _REAL),
    "penalty_decay": ("multiplies the counts of those uses after each token", _REAL),
    "official_order": ("top-p before the temperature", {"action": argparse.BooleanOptionalAction}),
}
# Sampling's defaults, for the help, which must not wait for Flax to be imported.
_PLAIN = {
    **dict.fromkeys(("temperature", "top_p", "penalty_decay"), 1.0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0.0),
}


def add_flags(add: Callable[..., None], preset: str) -> None:
    add("--preset", "sampling, which the next flags change", {"choices": PRESETS}, default=preset)
    for name, (description, options) in _FIELDS.items():
        if preset == "plain" and name in _PLAIN:
            description += f" (default: {_PLAIN[name]}, or the preset's)"
        add("--" + name.replace("_", "-"), description, options)


def from_flags(args: argparse.Namespace) -> "Sampling":
    from jax_rwkv import generation

    preset = generation.Sampling() if args.preset == "plain" else generation.PRESETS[args.preset]
    given = {name: value for name in _FIELDS if (value := getattr(args, name)) is not None}
    return dataclasses.replace(preset, **given)
