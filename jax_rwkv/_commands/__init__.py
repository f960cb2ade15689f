"""The subcommands of `jax-rwkv`, each with a `SUMMARY`, `add_arguments` and `run`.

Whatever needs Flax is imported where it is used, so that --help works without it.
"""
