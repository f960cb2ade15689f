"""Opens a model's and its adapters' files, and checks all but their values."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_rwkv.checkpoint import _adapters, _files, _layouts, _limits, _notes, _slots
from jax_rwkv.checkpoint._adapters import LoRA
from jax_rwkv.checkpoint._architecture import abstract_model, infer_config
from jax_rwkv.checkpoint._rounding import cast
from jax_rwkv.checkpoint._sources import Location, Source, locate
from jax_rwkv.checkpoint._tensors import (
    BadCheckpointError,
    Content,
    LazyTensor,
    Tensors,
    blaming,
    in_memory,
    some,
)
from jax_rwkv.models import RWKV, Config
from jax_rwkv.nn import checked_alpha

Adapters = Location | Sequence[Location] | None


class FoldedNorm(nnx.Module):
    """Stands for an ln0 that the embedding has been through already."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32)


class Weights(NamedTuple):
    """A model's values on the host's side, under their official names and in official shapes."""

    model: RWKV
    tensors: Tensors
    loras: Mapping[str, LoRA]
    replaced: frozenset[str] = frozenset()  # Which of `tensors` came from an adapter.
    is_merged: bool = False


@contextlib.contextmanager
def _official_content(source: Source) -> Iterator[tuple[Content, str]]:
    """With the name of the file, or of the first shard."""
    paths = source.weights()
    with _files.read_shards(paths, name_files=paths[0].name != source.named) as (tensors, notes):
        _notes.check_format(notes)
        yield Content(_layouts.to_official(tensors, paths[0].suffix), notes), paths[0].name


def _make_room_for_states(model: RWKV, tensors: Tensors) -> _slots.Slots:
    if any(map(_slots.is_state, tensors)):
        for block in model.blocks:
            block.att._add_tuned_state()
    return _slots.slots_of(model)


def _with_adapter(weights: Weights, source: Source, alpha: float | None) -> Weights:
    """An adapter is small, so it is read at once, while its errors can name it."""
    with blaming(source.label), _official_content(source) as (content, file_name):
        settings = _adapters.read_settings(source, file_name)
        _adapters.check_kind(content, settings)
        others = _adapters.others(content.tensors)
        slots = _make_room_for_states(weights.model, others)
        _slots.check_shapes(slots, others, weights.model.config.version)
        if any(map(_slots.is_state, others)):
            _slots.check_complete(filter(_slots.is_state, slots), others)
        if twice := others.keys() & weights.replaced:
            raise BadCheckpointError(f"it sets {some(twice)}, as another adapter does.")
        loras = dict(weights.loras)
        added = _adapters.read_loras(source.label, content, settings, slots, alpha)
        for name, lora in added.items():
            loras[name] = loras[name].joined(lora) if name in loras else lora
        values: dict[str, LazyTensor] = {
            name: in_memory(cast(name, tensor, None, False).read().reshape(slots[name].shape))
            for name, tensor in others.items()
        }
    return weights._replace(
        tensors={**weights.tensors, **values}, loras=loras, replaced=weights.replaced | {*values}
    )


def _locate_all(adapter: Adapters, lora_alpha: float | None) -> list[Source]:
    several = isinstance(adapter, list | tuple) and not isinstance(adapter, Source)
    given: Any = adapter if several else [] if adapter is None else [adapter]
    if lora_alpha is not None:
        checked_alpha("lora_alpha", lora_alpha)
        if not given:
            raise ValueError("LoRA's alpha was given, but no adapter to apply it to.")
    return list(map(locate, given))


@contextlib.contextmanager
def described(source: Source) -> Iterator[tuple[Config, Content]]:
    """Errors in reading its tensors name `source`."""
    with blaming(source.label):
        path = source.companion("config.json")
        settings = _limits.read_json(path) if path else {}
        _layouts.check_settings(settings)
        with _official_content(source) as ((tensors, notes), _):
            if _adapters.is_adapter(tensors):
                raise BadCheckpointError(
                    "it is an adapter, not a model. Load the model that it was trained on, and "
                    "give this as adapter= or --adapter."
                )
            if settings.get(_notes.FOLDED) is True:
                notes = {**notes, _notes.FOLDED: _notes.YES}
            yield infer_config(tensors), Content(tensors, notes)


@contextlib.contextmanager
def opened(
    source: Source, adapter: Adapters = None, lora_alpha: float | None = None, **options: Any
) -> Iterator[Weights]:
    """The model is abstract, and has `options`."""
    adapters = _locate_all(adapter, lora_alpha)  # First, since a model can take minutes to fetch.
    with described(source) as (config, (tensors, notes)):
        model = abstract_model(config, options)
        if _notes.FOLDED in notes:
            model.ln0 = FoldedNorm()  # type: ignore[assignment]
        slots = _make_room_for_states(model, tensors)
        _slots.check_complete(slots, tensors)
        _slots.check_shapes(slots, tensors, config.version)
        ordered = {n: tensors[n].reshaped(slot.shape) for n, slot in slots.items() if n in tensors}
        weights = Weights(model, ordered, {}, is_merged=_notes.MERGED in notes)
        for each in adapters:
            weights = _with_adapter(weights, each, lora_alpha)
        yield weights
