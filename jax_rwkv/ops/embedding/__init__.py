"""An embedding whose gradient is repeatable on a GPU. Only the model calls it."""

from jax_rwkv.ops.embedding.cuda import embed as embed
