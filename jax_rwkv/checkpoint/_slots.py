"""The official names and shapes, and how a model's parameters map to them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from flax import nnx

from jax_rwkv.checkpoint._architecture import NEVER_USED, VERSIONS
from jax_rwkv.checkpoint._tensors import BadCheckpointError, Tensors, some
from jax_rwkv.models import RWKV
from jax_rwkv.nn import LoRALinear, QuantizedLinear, TunedState

LINEAR_LAYERS = nnx.Linear, QuantizedLinear, LoRALinear
MOVED = {"ln0": "blocks.0.ln0"}
RENAMED = {"scale": "weight", "embedding": "weight"}
NORM_VECTORS = ("scale", "bias")
MATRIX_STATE = "time_state"  # Stored as [heads, value, key].
STATE_NAMES = (MATRIX_STATE, "tuned_state")  # RWKV-4's is ours alone.


class Slot(NamedTuple):
    """A weight: its shape in a checkpoint, and its place and shape in a model."""

    shape: tuple[int, ...]
    owner: nnx.Module
    attribute: str
    model_shape: tuple[int, ...]
    is_swapped: bool = False  # Whether the two differ in the order of the last two axes.

    @property
    def weight(self) -> Any:
        """A parameter, or a linear layer of any kind."""
        return getattr(self.owner, self.attribute)

    @property
    def is_linear(self) -> bool:
        return isinstance(self.weight, LINEAR_LAYERS)


Slots = Mapping[str, Slot]


def is_state(name: str) -> bool:
    return name.rpartition(".")[2] in STATE_NAMES


def _under(owner: nnx.Module, prefix: str, flat: tuple[str, ...]) -> Iterator[tuple[str, Slot]]:
    for attribute, child in sorted(vars(owner).items()):
        name = prefix + attribute
        if isinstance(child, LINEAR_LAYERS):
            sizes = child.in_features, child.out_features
            yield f"{name}.weight", Slot(sizes[::-1], owner, attribute, sizes, is_swapped=True)
        elif isinstance(child, nnx.List):
            for index, item in enumerate(child):
                yield from _under(item, f"{name}.{index}.", flat)
        elif isinstance(child, nnx.Module):
            yield from _under(child, f"{MOVED.get(name, name)}.", flat)
        elif isinstance(child, TunedState) and len(child.shape) == 3:
            is_swapped = attribute != MATRIX_STATE
            yield (
                prefix + MATRIX_STATE,
                Slot(child.shape, owner, attribute, child.shape, is_swapped),
            )
        elif isinstance(child, nnx.Param):
            is_padded = len(child.shape) == 1 and attribute not in flat
            shape = (1, 1, *child.shape) if is_padded else child.shape
            name = prefix + RENAMED.get(attribute, attribute)
            yield name, Slot(shape, owner, attribute, child.shape)


def slots_of(model: RWKV) -> Slots:
    return dict(_under(model, "", NORM_VECTORS + VERSIONS[model.config.version].flat))


def check_shapes(slots: Slots, tensors: Tensors, version: int) -> None:
    if unknown := tensors.keys() - slots.keys():
        raise BadCheckpointError(
            f"it holds {some(unknown)}, which this RWKV-{version} does not have. Ignoring tensors "
            "could change the model's results, so it is not loaded."
        )
    for name, tensor in tensors.items():
        # Converters add or drop the leading ones of a [1, 1, C] vector.
        shape, own = slots[name].shape, slots[name].model_shape
        if tensor.shape not in ((own, (1, 1, *own)) if len(own) == 1 else (shape,)):
            raise BadCheckpointError(
                f"{name} must have shape {shape} to match the model's other tensors; "
                f"got {tensor.shape}."
            )


def check_complete(names: Iterable[str], tensors: Tensors) -> None:
    if missing := {*names} - {*tensors, *NEVER_USED}:
        raise BadCheckpointError(f"it lacks the tensor {some(missing)}.")
