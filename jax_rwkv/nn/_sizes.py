"""Which sizes each version has, and their official values."""

import math
import numbers
from collections.abc import Mapping

RWKV7_RANK_FACTORS = {"decay_rank": 2.5, "rate_rank": 2.5, "value_rank": 1.7, "gate_rank": 5.0}


def checked_size(owner: str, name: str, size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"{owner}: {name} must be an integer; got {size!r}.")
    if int(size) < 1:
        raise ValueError(f"{owner}: {name} must be positive; got {size}.")
    return int(size)


def time_mix_sizes(version: int, width: int) -> dict[str, int]:
    sizes = {} if version == 4 else {"head_size": 64}
    if version == 6:
        rank = 32 if width < 4096 else 64
        sizes |= {"mix_rank": rank, "decay_rank": 2 * rank}
    if version == 7:
        for name, factor in RWKV7_RANK_FACTORS.items():
            sizes[name] = 32 * max(1, round(factor * math.sqrt(width) / 32))
    return sizes


def channel_mix_sizes(version: int, width: int) -> dict[str, int]:
    return {"ffn_width": 4 * width if version in (4, 7) else 32 * max(1, 7 * width // 64)}


def block_sizes(version: int, width: int) -> dict[str, int]:
    return time_mix_sizes(version, width) | channel_mix_sizes(version, width)


def choose_sizes(
    owner: str, width: int, official: Mapping[str, int], given: Mapping[str, object]
) -> dict[str, int]:
    """The `official` sizes, each replaced by the given one unless that is None."""
    sizes = dict(official)
    for name, size in given.items():
        if size is None:
            continue
        if name not in sizes:
            known = ", ".join(sizes) or "none"
            raise ValueError(f"{owner}: {name} does not apply; the optional sizes are: {known}.")
        sizes[name] = checked_size(owner, name, size)
    if width % sizes.get("head_size", 1):
        raise ValueError(
            f"{owner}: width must be a multiple of head_size = {sizes['head_size']}; got {width}."
        )
    return sizes
