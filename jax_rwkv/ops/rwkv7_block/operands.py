"""What each fused step takes and gives, with the axes of each array.

An array with the axis B is an activation. The others are parameters, which the rows share.
"""

from typing import Annotated, NamedTuple, get_type_hints

from jax import Array

from jax_rwkv.ops.rwkv7_block.stream import Stream

Heads = Annotated[Array, "BTHN"]
PerHead = Annotated[Array, "HN"]
Flags = Annotated[Array | None, "BT"]


class MixOperands(NamedTuple):
    rest: Annotated[Array, "BTC"]  # These two are a `Stream`.
    coarse: Annotated[Array, "BTC"]
    carried: Annotated[Array, "BC"]  # The normalised token before the first.
    mask: Flags
    reset: Flags
    scale: Annotated[Array, "C"]
    bias: Annotated[Array, "C"]
    shares: Annotated[tuple[Array, ...], "C"]  # The earlier token's, in each mix.


class Mixed(NamedTuple):
    carried: Annotated[Array, "BC"]
    stream: Annotated[Stream, "BTC"]  # To go on with, so that the kernel adds its cotangent.
    standard: Annotated[Array | None, "BTC"]  # At mean 0 and variance 1, and 0 on padding.
    mixes: Annotated[tuple[Array, ...], "BTC"]


class GateOperands(NamedTuple):
    r: Heads
    k: Heads
    v: Heads
    decay: Heads
    rate: Heads
    v_first: Annotated[Array | None, "BTHN"]  # The first block has neither this nor `blend`.
    blend: Annotated[Array | None, "BTHN"]
    mask: Flags
    w0: PerHead
    a0: PerHead
    v0: PerHead
    k_k: PerHead
    k_a: PerHead
    r_k: PerHead


class Gated(NamedTuple):
    """WKV-7's inputs, and the two factors of the bonus.

    `r` passes through and `bonus_v` equals `v`. So each use of them sends its own cotangent to
    the backward kernel, which adds them up for less than a pass of XLA's would cost.
    """

    r: Heads
    log_decay: Heads
    k: Heads
    v: Heads
    a: Heads
    b: Heads
    bonus_v: Heads
    score: Annotated[Array, "BTH"]


class OutputOperands(NamedTuple):
    y: Heads
    v: Heads
    gate: Heads
    score: Annotated[Array, "BTH"]
    scale: PerHead
    bias: PerHead


def axes_of(arrays: NamedTuple) -> dict[str, str]:
    hints = get_type_hints(type(arrays), include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}
