"""The sizes of a model: everything that a checkpoint determines."""

import dataclasses

from jax_rwkv.nn import BLOCKS, checked_size, choose_sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The architecture of an RWKV model.

    A size left as None becomes the official one, or stays None in a version that lacks it.

    Attributes:
      version: the RWKV generation: 4, 5 (which is RWKV-5.2), 6 or 7.
      vocab_size: the number of token ids.
      num_layers: the number of blocks.
      width: channels of the residual stream, a multiple of `head_size`.
      head_size: channels per head, from RWKV-5 on; officially 64.
      ffn_width: hidden channels of the channel mix.
      mix_rank: inner size of each of RWKV-6's five `time_maa_w1 time_maa_w2`.
      decay_rank: inner size of RWKV-6's `time_decay_w1 time_decay_w2`, or RWKV-7's `w1 w2`.
      rate_rank, value_rank, gate_rank: inner sizes of RWKV-7's `a1 a2`, `v1 v2` and `g1 g2`.
    """

    version: int
    vocab_size: int
    num_layers: int
    width: int
    head_size: int | None = None
    ffn_width: int | None = None
    mix_rank: int | None = None
    decay_rank: int | None = None
    rate_rank: int | None = None
    value_rank: int | None = None
    gate_rank: int | None = None

    def __post_init__(self) -> None:
        if self.version not in BLOCKS:
            raise ValueError(
                f"Config: version must be 4, 5 (for RWKV-5.2), 6 or 7; got {self.version!r}."
            )
        for name in ("version", "vocab_size", "num_layers", "width"):
            object.__setattr__(self, name, checked_size("Config", name, getattr(self, name)))
        owner = f"Config of RWKV-{self.version}"
        official = BLOCKS[self.version].official_sizes(self.width)
        for name, size in choose_sizes(owner, self.width, official, self._block_sizes()).items():
            object.__setattr__(self, name, size)

    @property
    def num_heads(self) -> int | None:
        return None if self.head_size is None else self.width // self.head_size

    def _block_sizes(self) -> dict[str, int | None]:
        optional = (field.name for field in dataclasses.fields(self) if field.default is None)
        return {name: getattr(self, name) for name in optional}
