"""Official RWKV checkpoints, read and written without PyTorch. docs/models.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.checkpoint._api import load, save  # noqa: E402

__all__ = ["load", "save"]
