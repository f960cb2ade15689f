"""Small sets of new parameters, to train while a model's own stay as they are."""

from flax import nnx

from jax_rwkv.models import RWKV
from jax_rwkv.nn import LoRALinear, QuantizedLinear, TunedState, checked_size


def add_lora(model: RWKV, rank: int, *, rngs: nnx.Rngs) -> nnx.filterlib.Filter:
    """Adds a low-rank term, zero at first, to each linear layer of the blocks, 8-bit ones too.

    Returns the filter that selects the new parameters. `checkpoint.save` merges them in.
    """
    rank = checked_size("add_lora", "rank", rank)
    for block in model.blocks:
        for mix in (block.att, block.ffn):
            for name, layer in sorted(vars(mix).items()):
                if isinstance(layer, LoRALinear):
                    raise ValueError("add_lora: the model has adapters already.")
                if isinstance(layer, nnx.Linear | QuantizedLinear):
                    setattr(mix, name, LoRALinear(layer, rank, rngs))
    return nnx.LoRAParam


def add_tuned_state(model: RWKV) -> nnx.filterlib.Filter:
    """Makes the WKV state that a call starts from a parameter, unless it is one already.

    Returns the filter that selects it. `checkpoint.save` stores it with the model.
    """
    for block in model.blocks:
        block.att._add_tuned_state()
    return TunedState
