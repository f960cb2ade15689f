"""Fast RWKV kernels for JAX."""

import importlib
from typing import TYPE_CHECKING

from jax_rwkv import export, mhc, parallel
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops.cross_entropy.api import cross_entropy
from jax_rwkv.ops.delta_rule.api import delta_rule, delta_rule_step
from jax_rwkv.ops.mm8.api import mm8
from jax_rwkv.ops.mm8.matrix import QuantizedMatrix, dequantize, quantize
from jax_rwkv.ops.rope.api import rope
from jax_rwkv.ops.wkv4.api import wkv4, wkv4_step
from jax_rwkv.ops.wkv6.api import wkv5, wkv5_step, wkv6, wkv6_step
from jax_rwkv.ops.wkv7.api import wkv7, wkv7_step

__all__ = [
    "Implementation",
    "QuantizedMatrix",
    "cross_entropy",
    "delta_rule",
    "delta_rule_step",
    "dequantize",
    "export",
    "mhc",
    "mm8",
    "parallel",
    "quantize",
    "rope",
    "wkv4",
    "wkv4_step",
    "wkv5",
    "wkv5_step",
    "wkv6",
    "wkv6_step",
    "wkv7",
    "wkv7_step",
]

# These need the extra `nn`, which the ops do not, so they are imported on first use.
if TYPE_CHECKING:
    from jax_rwkv import (
        chat as chat,
        checkpoint as checkpoint,
        data as data,
        generation as generation,
        harness as harness,
        models as models,
        nn as nn,
        serving as serving,
        sharding as sharding,
        tokenizer as tokenizer,
        training as training,
    )
else:

    def __getattr__(name: str) -> object:
        if name in (
            "chat",
            "checkpoint",
            "data",
            "generation",
            "harness",
            "models",
            "nn",
            "serving",
            "sharding",
            "tokenizer",
            "training",
        ):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
