"""The settings by which tokens are drawn."""

import dataclasses
import enum
import functools
import math
import operator
import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_rwkv.nn import checked_size
from jax_rwkv.tokenizer import END_OF_TEXT

# Larger settings mean the same in float32, and would overflow it.
LARGEST_SETTING = 1e30


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are drawn. Bans and penalties apply first, then temperature, top-k and top-p.

    Attributes:
      temperature: divides the logits. 0 takes the likeliest token.
      top_k: keeps this many of the likeliest tokens; None or 0 keeps all.
      top_p: keeps the fewest likeliest tokens whose probabilities sum to at least this.
        0 takes the likeliest token.
      presence_penalty: subtracted from the logit of each token that this call has generated.
      frequency_penalty: likewise, once for each time that it was generated.
      stop_tokens: a row ends with the first of these that it generates.
      banned_tokens: never generated.
      penalty_decay: multiplies the counts behind `frequency_penalty` after each token.
      official_order: as RWKV's own runtime does, apply top-p first, at temperature 1, then top-k,
        then the temperature.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_tokens: Collection[int] = (END_OF_TEXT,)
    banned_tokens: Collection[int] = ()
    penalty_decay: float = 1.0
    official_order: bool = False

    def __post_init__(self) -> None:
        for name, holds, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "in 0..1"),
            ("presence_penalty", math.isfinite(self.presence_penalty), "finite"),
            ("frequency_penalty", math.isfinite(self.frequency_penalty), "finite"),
            ("penalty_decay", 0 <= self.penalty_decay <= 1, "in 0..1"),
            ("official_order", self.official_order in (True, False), "True or False"),
        ):
            if not holds:
                raise ValueError(f"Sampling: {name} must be {wanted}; got {getattr(self, name)}.")
        if self.top_k is not None:
            top_k = 0 if self.top_k == 0 else checked_size("Sampling", "top_k", self.top_k)
            object.__setattr__(self, "top_k", top_k)
        # Plain values, since a Sampling is hashed and an array cannot be.
        for field in dataclasses.fields(self):
            if (kind := type(field.default)) in (float, bool):
                object.__setattr__(self, field.name, kind(getattr(self, field.name)))
        for name in ("stop_tokens", "banned_tokens"):
            given = getattr(self, name)
            try:
                object.__setattr__(self, name, tuple(map(operator.index, given)))
            except TypeError:
                raise TypeError(f"Sampling: {name} must be token ids; got {given!r}.") from None


DEFAULT_SAMPLING = Sampling()
_official = functools.partial(Sampling, official_order=True)
# From the card of the RWKV-7 G1 models; "think" is what Albatross evaluates them with.
PRESETS: Mapping[str, Sampling] = types.MappingProxyType(
    {
        "chat": _official(top_p=0.5, presence_penalty=2, frequency_penalty=0.1, penalty_decay=0.99),
        "creative": _official(
            temperature=0.6,
            top_p=0.7,
            presence_penalty=2,
            frequency_penalty=0.2,
            penalty_decay=0.99,
        ),
        "functions": Sampling(temperature=0),
        "think": Sampling(
            temperature=0.96,
            top_k=32,
            top_p=0.76,
            presence_penalty=1,
            frequency_penalty=0.1,
            penalty_decay=0.988,
        ),
    }
)


class Method(enum.IntEnum):
    """The stages that are compiled in. Each method can do what those before it do."""

    GREEDY = 0
    RANDOM = 1
    TOP_P = 2
    TOP_K = 3


class Rules(NamedTuple):
    """A `Sampling` as arrays, so that other values need no compilation."""

    temperature: Any  # 0 for the likeliest token.
    top_k: Any
    top_p: Any
    presence_penalty: Any
    frequency_penalty: Any
    penalty_decay: Any
    official_order: Any
    stops: Any  # bool [V]
    banned: Any  # bool [V]


def prepare(sampling: Sampling, vocab_size: int, usable: int | None = None) -> tuple[Method, Rules]:
    """Ids from `usable` on are banned: vocabularies are padded with ids that stand for nothing."""
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be a Sampling; got {type(sampling).__name__}.")

    def members(name: str) -> np.ndarray:
        tokens = getattr(sampling, name)
        if outside := [token for token in tokens if not 0 <= token < vocab_size]:
            raise ValueError(f"Sampling: {name} must be in 0..{vocab_size - 1}; got {outside[0]}.")
        is_member = np.zeros(vocab_size, bool)
        is_member[list(tokens)] = True
        return is_member

    def setting(value: float) -> np.float32:
        return np.float32(max(-LARGEST_SETTING, min(value, LARGEST_SETTING)))

    banned = members("banned_tokens")
    banned[usable or vocab_size :] = True
    if banned.all():
        raise ValueError("Sampling: banned_tokens leaves no token to generate.")
    top_k = min(sampling.top_k or vocab_size, vocab_size)
    # Anything colder is 0 in float32.
    if sampling.temperature < float(np.finfo(np.float32).tiny) or sampling.top_p == 0:
        method = Method.GREEDY
    elif top_k < vocab_size:
        method = Method.TOP_K
    else:
        method = Method.TOP_P if sampling.top_p < 1 else Method.RANDOM
    return method, Rules(
        setting(0 if method == Method.GREEDY else sampling.temperature),
        np.float32(top_k),
        setting(sampling.top_p),
        setting(sampling.presence_penalty),
        setting(sampling.frequency_penalty),
        setting(sampling.penalty_decay),
        np.bool_(sampling.official_order),
        members("stop_tokens"),
        banned,
    )
