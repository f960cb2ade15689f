"""Small sets of new parameters, to train while a model's own stay as they are."""

from flax import nnx

from jax_rwkv.models import Network, check_network
from jax_rwkv.nn import LoRALinear, QuantizedLinear, TimeMix, TunedState, checked_size


def add_lora(
    model: Network, rank: int, *, rngs: nnx.Rngs, alpha: float | None = None
) -> nnx.filterlib.Filter:
    """Adds a low-rank term, zero at first, to each linear layer but the head, 8-bit ones too.

    The term is scaled by `alpha / rank`, by default 1. Returns the filter that selects the new
    parameters. `checkpoint.save` merges them in, and `checkpoint.save_adapter` writes them alone.
    """
    rank, module = checked_size("add_lora", "rank", rank), check_network("add_lora", model)
    nodes = dict(nnx.iter_graph(module))
    if any(isinstance(node, LoRALinear) for node in nodes.values()):
        raise ValueError("add_lora: the model has adapters already.")
    layers = [
        path
        for path, node in nodes.items()
        if isinstance(node, nnx.Linear | QuantizedLinear) and path[0] != "head"
    ]
    if not layers:
        raise ValueError("add_lora: the model has no nnx.Linear but its head.")
    for *above, name in layers:
        owner = nodes[tuple(above)]
        layer = LoRALinear(nodes[*above, name], rank, rngs, alpha=alpha)
        if isinstance(name, int):
            owner[name] = layer
        else:
            setattr(owner, str(name), layer)
    return nnx.LoRAParam


def add_tuned_state(model: Network) -> nnx.filterlib.Filter:
    """Makes the WKV state that a call starts from a parameter, unless it is one already.

    Returns the filter that selects it. `checkpoint.save` stores it with the model.
    """
    nodes = nnx.iter_graph(check_network("add_tuned_state", model))
    mixes = [node for _, node in nodes if isinstance(node, TimeMix)]
    if not mixes:
        raise ValueError("add_tuned_state: the model has no TimeMix.")
    for mix in mixes:
        mix._add_tuned_state()
    return TunedState


def has_tuned_state(model: Network) -> bool:
    return any(isinstance(node, TunedState) for _, node in nnx.iter_graph(model))
