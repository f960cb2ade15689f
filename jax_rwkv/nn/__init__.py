"""Flax NNX layers: a module per RWKV version, and hyper-connections. See docs/layers.md."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.nn import rwkv4, rwkv5, rwkv6, rwkv7
from jax_rwkv.nn._hyper_connection import HyperConnection, merge_streams, widen_streams
from jax_rwkv.nn._layers import (
    Block as Block,
    LogicalAxes as LogicalAxes,
    TimeMix as TimeMix,
    TunedState as TunedState,
)
from jax_rwkv.nn._linear import (
    LoRALinear as LoRALinear,
    QuantizedLinear as QuantizedLinear,
    checked_alpha as checked_alpha,
)
from jax_rwkv.nn._numerics import (
    LayerNorm as LayerNorm,
    Numerics as Numerics,
    float_dtype as float_dtype,
    orthogonal as orthogonal,
    uniform as uniform,
)
from jax_rwkv.nn._sequence import (
    BlockState,
    Flags as Flags,
    TimeMixState,
    zero_padding as zero_padding,
)
from jax_rwkv.nn._sizes import (
    checked_size as checked_size,
    choose_sizes as choose_sizes,
)
from jax_rwkv.nn.arguments import row_sharding as row_sharding

BLOCKS: dict[int, type[Block]] = {
    module.Block.version: module.Block for module in (rwkv4, rwkv5, rwkv6, rwkv7)
}

__all__ = [
    "BlockState",
    "HyperConnection",
    "TimeMixState",
    "merge_streams",
    "rwkv4",
    "rwkv5",
    "rwkv6",
    "rwkv7",
    "widen_streams",
]
