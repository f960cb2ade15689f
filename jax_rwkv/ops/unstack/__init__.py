"""`jnp.unstack` in one launch, where XLA takes one for each row. Only the trainer calls it."""

from jax_rwkv.ops.unstack.cuda import unstack as unstack
