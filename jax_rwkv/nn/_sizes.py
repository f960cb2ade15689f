"""Checks of a layer's sizes."""

import numbers
from collections.abc import Mapping


def checked_size(owner: str, name: str, size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"{owner}: {name} must be an integer; got {size!r}.")
    if int(size) < 1:
        raise ValueError(f"{owner}: {name} must be positive; got {size}.")
    return int(size)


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
