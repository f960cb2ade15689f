"""An engine's slots on the device, and the programs that run on them."""

import concurrent.futures
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from jax_rwkv.generation import _model
from jax_rwkv.generation._programs import (
    NO_SLOT,
    Drawn,
    Memory,
    Programs,
    nothing_drawn,
    piece_of,
    row_keys,
)
from jax_rwkv.generation._sampling import DEFAULT_SAMPLING, Method, Sampling, prepare
from jax_rwkv.generation._scheduler import Shape
from jax_rwkv.models import Network

MOST_CACHED_PER_SLOT = 16  # Or a small model's cache would be mostly waste.
# Greedy rows run with the random ones, which saves a program for each batch size.
METHODS = (Method.RANDOM, Method.TOP_P, Method.TOP_K)


class Placement:
    """Where a pool lies: on the parameters' device, or on their mesh with XLA left to partition."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        shardings = [x.sharding for x in leaves if isinstance(x, jax.Array)]
        meshes = (s.mesh for s in shardings if isinstance(s, NamedSharding))
        self._given_mesh: Any = next(meshes, None)
        self.mesh: Any = None
        self.whole: Any = shardings[0] if shardings else SingleDeviceSharding(jax.devices()[0])
        if (given := self._given_mesh) is not None:
            self.mesh = Mesh(given.devices, given.axis_names, (AxisType.Auto,) * given.devices.ndim)
            self.whole = NamedSharding(self.mesh, PartitionSpec())

    def of_parameter(self, x: Any) -> Any:
        spec = getattr(getattr(x, "sharding", None), "spec", None)
        return self.whole if spec is None else NamedSharding(self.mesh, spec)

    def of_state(self, x: Any) -> Any:
        """A matrix state [slots, H, K, V] is split by heads, as the weights that make it are."""
        parts = 1 if self.mesh is None else self.mesh.shape.get("model", 1)
        if parts == 1 or x.ndim != 4 or x.shape[1] % parts:
            return self.whole
        return NamedSharding(self.mesh, PartitionSpec(None, "model"))

    def put(self, arrays: Any) -> Any:
        return jax.device_put(arrays, self.whole, may_alias=False)

    def for_caller(self, state: Any) -> Any:
        """On the caller's own mesh."""
        given = self._given_mesh
        where = self.whole if given is None else NamedSharding(given, PartitionSpec())
        return jax.device_put(state, where)


class Pool:
    """The requests' slots, then one with the model's initial state, then the cache's.

    Its methods queue work on the device and do not wait for it. Call them in `context()`. What
    a first token need not wait for is queued only when something needs it.
    """

    def __init__(self, model: Network, slots: int, cache_bytes: int, usable_ids: int) -> None:
        structure, leaves = _model.flatten(model)
        self._placement = placement = Placement(leaves)
        self._model = structure, [jax.device_put(x, placement.of_parameter(x)) for x in leaves]
        vocab_size = model.head.out_features
        # A transfer to the device takes as long as a dispatch, so what repeats is kept there.
        self._rules = functools.lru_cache(64)(
            lambda sampling: placement.put(prepare(sampling, vocab_size, usable_ids)[1])
        )
        self._rows = functools.lru_cache(1)(lambda *slots: placement.put(np.array(slots, np.int32)))
        self._stored: Memory
        self._drawn: dict[int, Drawn] = {}
        self._unread: jax.Array | None = None
        # By slot: what it has yet to be copied from, and how it is to begin drawing.
        self._sources: dict[int, int] = {}
        self._restarts: dict[int, tuple[tuple[int, int], Sampling]] = {}
        self._implementation = structure.implementation
        with self.context():
            self._initial = state = structure.model(self._model[1]).initial_state(1)
            one = Memory(state, jnp.zeros((1, vocab_size), jnp.float32))
            self.slot_bytes = sum(x.nbytes for x in jax.tree.leaves(one))
            cached = min(cache_bytes // self.slot_bytes, MOST_CACHED_PER_SLOT * slots)
            self._initial_slot, self.cache_slots = slots, range(slots + 1, slots + 1 + cached)
            layout = Memory(jax.tree.map(placement.of_state, state), placement.whole)
            self._programs = Programs(layout, placement.whole)
            self._memory = jax.tree.map(
                lambda x, where: jnp.zeros(
                    (slots + 1 + cached, *x.shape[1:]), x.dtype, device=where
                ),
                one,
                layout,
            )
            self.restore(self._initial_slot, self.own_copy(state))
            keys = row_keys(0, jnp.arange(slots))
            self._progress = self._programs.begin(keys, self._rules(DEFAULT_SAMPLING))

    @property
    def _memory(self) -> Memory:
        self.read_drawn()
        while self._sources:
            self._stored = self._copied(self._stored, *self._sources.popitem())
        return self._stored

    @_memory.setter
    def _memory(self, memory: Memory) -> None:
        self._stored = memory

    def context(self) -> Any:
        """Programs are compiled for one mesh, whichever the calling thread has set."""
        return jax.set_mesh(self._placement.mesh)

    def own_copy(self, state: Any) -> Any:
        state = _model.checked_state("Engine", state, self._initial, 1)
        return self._placement.put(state)

    def occupy(
        self, slot: int, source: int | None, seed_and_row: tuple[int, int], sampling: Sampling
    ) -> None:
        self._sources[slot] = self._initial_slot if source is None else source
        self._restarts[slot] = seed_and_row, sampling

    def copy(self, to: int, source: int) -> None:
        self._memory = self._copied(self._memory, to, source)

    def _copied(self, memory: Memory, to: int, source: int) -> Any:
        return self._programs.copy(memory, np.array([to, source], np.int32), self._implementation)

    def restore(self, slot: int, state: Any) -> None:
        self._memory = self._programs.restore(self._memory, np.array([slot], np.int32), state)

    def state(self, slot: int) -> Any:
        state = self._programs.snapshot(self._memory, np.array([slot], np.int32))
        return self._placement.for_caller(state)

    def read(self, shape: Shape, slots: list[int], texts: list[np.ndarray]) -> None:
        self._memory = self._programs.read(shape[1])(*self._piece(shape, slots, texts))

    def _piece(self, shape: Shape, slots: list[int], texts: list[np.ndarray]) -> tuple[Any, ...]:
        sources = [self._sources.pop(slot, NO_SLOT) for slot in slots if shape[1] > 1]
        piece = self._placement.put(piece_of(texts, *shape, slots, sources))
        return *self._model, self._memory, piece, True

    def draw(
        self, rows: int, slots: list[int], method: Method, with_alternatives: bool
    ) -> tuple[Any, ...]:
        """Gives the tokens, their log-probabilities and any alternatives."""
        where, logits = self._rows(*_padded(slots, rows)), self._memory.logits
        while self._restarts:
            slot, (seed_and_row, sampling) = self._restarts.popitem()
            numbers = np.array([slot, *seed_and_row]).astype(np.uint32)
            self._progress = self._programs.restart(self._progress, numbers, self._rules(sampling))
        self._progress, drawn = self._programs.draw(*self._drawing(where, logits, method))
        self._drawn[rows] = drawn
        results: tuple[Any, ...] = drawn.tokens, drawn.log_probabilities
        if with_alternatives:
            results += self._programs.alternatives(logits, where)
        for result in results:
            result.copy_to_host_async()
        self._unread = drawn.piece
        return results

    def read_drawn(self) -> None:
        """Has the model read the latest tokens. Any use of the pool does so first."""
        if (unread := self._unread) is not None:
            self._unread = None
            self._memory = self._programs.read(1)(*self._model, self._stored, unread, True)

    def _drawing(self, where: jax.Array, logits: jax.Array, method: Method) -> tuple[Any, ...]:
        spent = self._drawn.get(len(where)) or self._placement.put(nothing_drawn(len(where)))
        return self._progress, spent, logits, where, max(method, METHODS[0]), self._implementation

    def wait(self) -> None:
        self._memory.logits.block_until_ready()

    def warm_up(self, batch_sizes: Sequence[int], shapes: Sequence[Shape]) -> None:
        """Compiles the programs side by side, then runs each on idle rows."""
        programs, logits = self._programs, self._memory.logits
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as threads:
            compiling = []

            def compile_soon(program: Any, *arguments: Any) -> None:
                compiling.append(threads.submit(program.lower(*arguments).compile))

            for shape in (*shapes, *((rows, 1) for rows in batch_sizes)):
                compile_soon(programs.read(shape[1]), *self._piece(shape, [], []))
            for rows in batch_sizes:
                where = self._rows(*_padded([], rows))
                compile_soon(programs.alternatives, logits, where)
                for method in METHODS:
                    compile_soon(programs.draw, *self._drawing(where, logits, method))
            for program in compiling:
                program.result()
        self.occupy(NO_SLOT, None, (0, 0), DEFAULT_SAMPLING)
        self.copy(NO_SLOT, NO_SLOT)
        self.state(NO_SLOT)
        for shape in shapes:
            self.read(shape, [], [])
        for rows in batch_sizes:
            for method in METHODS:
                self.draw(rows, [], method, with_alternatives=True)
        self.wait()


def _padded(slots: list[int], rows: int) -> list[int]:
    return slots + [NO_SLOT] * (rows - len(slots))
