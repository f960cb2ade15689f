"""`load` and `load_tokenizer`."""

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_rwkv import Implementation, sharding
from jax_rwkv.checkpoint._filling import fill
from jax_rwkv.checkpoint._opening import Adapters, described, opened
from jax_rwkv.checkpoint._sources import Location, locate
from jax_rwkv.checkpoint._vocabulary import Choice, choose_tokenizer
from jax_rwkv.models import RWKV
from jax_rwkv.tokenizer import Tokenizer


def load(
    source: Location,
    dtype: DTypeLike = jnp.bfloat16,
    quantize: bool = False,
    *,
    param_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
    adapter: Adapters = None,
    lora_alpha: float | None = None,
    revision: str | None = None,
    mesh: Mesh | None = None,
) -> RWKV:
    """Loads a checkpoint, inferring its layout, the version and every size from its tensors.

    No code in the file is ever run: of a pickle, only the tensors are built.

    Args:
      source: a file, a folder, or a Hugging Face id: "owner/name" or "owner/name/file.pth".
      dtype: what the model computes in.
      quantize: hold the linear layers, head included, in 8 bits, and run them through `mm8`.
      param_dtype: what the parameters are converted to; by default `dtype`.
      implementation: passed to the ops.
      adapter: a tuned state or a LoRA, named as `source` is, or a list of them.
      lora_alpha: for a LoRA whose file does not record it. Its term is scaled by alpha / rank.
      revision: a branch, tag or commit of `source` on Hugging Face.
      mesh: each device gets only its part of each matrix, as `sharding.place` lays them out.

    Raises:
      OSError: a file cannot be opened or fetched.
      ValueError: its content is damaged, unsafe or not a supported model.
    """
    if mesh is not None:
        sharding.check_mesh(mesh)
    param_dtype = dtype if param_dtype is None else param_dtype
    options = {"dtype": dtype, "param_dtype": param_dtype, "implementation": implementation}
    with opened(locate(source, revision), adapter, lora_alpha, **options) as weights:
        fill(weights, quantize, mesh)
    return weights.model


def load_tokenizer(
    source: Location, *, revision: str | None = None, tokenizer: Choice = None
) -> Tokenizer:
    """The tokenizer of the model that `load` finds at `source`.

    That is the tokenizer.json of its folder or repository; otherwise "world" for a vocabulary of
    65,536, and "bytes" for one of 256. `tokenizer` overrides the choice, but must fit the model.
    """
    located = locate(source, revision)
    with described(located) as (config, _):
        return choose_tokenizer(tokenizer, config.vocab_size, located)
