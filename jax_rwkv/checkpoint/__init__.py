"""Official RWKV checkpoints, read and written without PyTorch. docs/models.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.checkpoint._api import (
    abstract_model as abstract_model,
    convert as convert,
    load,
    save,
)
from jax_rwkv.checkpoint._destination import (
    free_name as free_name,
    save_somewhere as save_somewhere,
)
from jax_rwkv.checkpoint._files import check_destination as check_destination
from jax_rwkv.checkpoint._sources import locate as locate

__all__ = ["load", "save"]
