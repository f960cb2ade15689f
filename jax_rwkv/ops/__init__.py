"""The ops, a folder each. Their public names are exported from `jax_rwkv`."""
