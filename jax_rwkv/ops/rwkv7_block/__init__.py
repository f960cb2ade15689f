"""The small steps of an RWKV-7 block, fused. Only the layers call these."""

from jax_rwkv.ops.rwkv7_block.api import (
    gates as gates,
    norm_and_mix as norm_and_mix,
    output as output,
    products as products,
)
from jax_rwkv.ops.rwkv7_block.gated_wkv7 import (
    fuses_gates as fuses_gates,
    gated_wkv7 as gated_wkv7,
)
from jax_rwkv.ops.rwkv7_block.operands import (
    Gated as Gated,
    GateOperands as GateOperands,
    Mixed as Mixed,
    MixOperands as MixOperands,
    OutputOperands as OutputOperands,
)
from jax_rwkv.ops.rwkv7_block.reference import (
    ACTIVATIONS as ACTIVATIONS,
    HEAD_NORM_EPSILON as HEAD_NORM_EPSILON,
    LAYER_NORM_EPSILON as LAYER_NORM_EPSILON,
    Activation as Activation,
    standardise as standardise,
    token_shift as token_shift,
)
from jax_rwkv.ops.rwkv7_block.stream import Stream as Stream
