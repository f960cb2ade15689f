"""`python -m jax_rwkv` is the `jax-rwkv` command."""

import sys

from jax_rwkv.cli import main

if __name__ == "__main__":
    sys.exit(main())
