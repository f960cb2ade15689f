"""One token through all of RWKV-7's blocks, as one chain of kernels. Only the layers call it."""

from jax_rwkv.ops.rwkv7_decode.cuda import (
    BlockWeights as BlockWeights,
    Decoder as Decoder,
)
