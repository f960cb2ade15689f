"""The sizes of a model: everything that a checkpoint determines."""

import dataclasses
import math
import numbers

SUPPORTED_VERSIONS = (7,)
RANK_FACTORS = {"decay_rank": 2.5, "rate_rank": 2.5, "value_rank": 1.7, "gate_rank": 5.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The architecture of an RWKV model. A size left as None becomes the official one.

    Attributes:
      version: the RWKV generation, 7.
      vocab_size: the number of token ids.
      num_layers: the number of blocks.
      width: channels of the residual stream, a multiple of `head_size`.
      head_size: channels per head.
      ffn_width: hidden channels of the channel mix; officially 4 * width.
      decay_rank, rate_rank, value_rank, gate_rank: inner sizes of `w1 w2`, `a1 a2`, `v1 v2` and
        `g1 g2`; officially 2.5, 2.5, 1.7 and 5 times sqrt(width), to a multiple of 32.
    """

    version: int
    vocab_size: int
    num_layers: int
    width: int
    head_size: int = 64
    ffn_width: int | None = None
    decay_rank: int | None = None
    rate_rank: int | None = None
    value_rank: int | None = None
    gate_rank: int | None = None

    def __post_init__(self) -> None:
        if self.version not in SUPPORTED_VERSIONS:
            raise ValueError(f"Config: version must be 7; got {self.version!r}.")
        for name in ("vocab_size", "num_layers", "width", "head_size"):
            self._set_size(name, getattr(self, name))
        if self.width % self.head_size:
            raise ValueError(
                f"Config: width must be a multiple of head_size = {self.head_size}; "
                f"got {self.width}."
            )
        official = {"ffn_width": 4 * self.width} | {
            name: 32 * max(1, round(factor * math.sqrt(self.width) / 32))
            for name, factor in RANK_FACTORS.items()
        }
        for name, default in official.items():
            given = getattr(self, name)
            self._set_size(name, default if given is None else given)

    @property
    def num_heads(self) -> int:
        return self.width // self.head_size

    def _set_size(self, name: str, size: object) -> None:
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise TypeError(f"Config: {name} must be an integer; got {size!r}.")
        if int(size) < 1:
            raise ValueError(f"Config: {name} must be positive; got {size}.")
        object.__setattr__(self, name, int(size))
