"""An engine's slots on the device, and the programs that run on them."""

import concurrent.futures
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from jax_rwkv.generation import _model
from jax_rwkv.generation._programs import Memory, Programs, row_keys
from jax_rwkv.generation._sampling import DEFAULT_SAMPLING, Method, Rules, prepare
from jax_rwkv.generation._scheduler import Shape
from jax_rwkv.models import Network

IDLE = -1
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

    def for_caller(self, state: Any) -> Any:
        """A copy, on the caller's own mesh."""
        given = self._given_mesh
        where = self.whole if given is None else NamedSharding(given, PartitionSpec())
        return jax.device_put(state, where, may_alias=False)


class Pool:
    """Its methods queue work on the device and do not wait for it. Call them in `context()`."""

    def __init__(self, model: Network, slots: int, vocab_size: int) -> None:
        structure, leaves = _model.flatten(model)
        self.placement = placement = Placement(leaves)
        self._model = structure, [jax.device_put(x, placement.of_parameter(x)) for x in leaves]
        self._rules = prepare(DEFAULT_SAMPLING, vocab_size)[1]
        with self.context():
            state = structure.model(self._model[1]).initial_state(1)
            self._layout = Memory(jax.tree.map(placement.of_state, state), placement.whole)
            self._programs = Programs(self._layout, placement.whole)
            self.initial = jax.device_put(
                Memory(state, jnp.zeros((1, vocab_size), jnp.float32)), self._layout
            )
            self._memory: Memory = jax.tree.map(
                lambda x: jnp.zeros((slots, *x.shape[1:]), x.dtype, device=x.sharding), self.initial
            )
            self._progress = self._programs.begin(row_keys(0, jnp.arange(slots)), self._rules)

    def context(self) -> Any:
        """Programs are compiled for one mesh, whichever the calling thread has set."""
        return jax.set_mesh(self.placement.mesh)

    def start_from(self, state: Any) -> Memory:
        state = _model.checked_state("Engine", state, self.initial.state, 1)
        copy = jax.device_put(state, self._layout.state, may_alias=False)
        return Memory(copy, self.initial.logits)

    def occupy(
        self, slot: int, start: Memory | None, seed_and_row: tuple[int, int], rules: Rules
    ) -> None:
        self._memory, self._progress = self._programs.occupy(
            self._memory,
            self._progress,
            _slots([slot], 1),
            start or self.initial,
            np.array(seed_and_row, np.uint32),
            rules,
        )

    def snapshot(self, slot: int) -> Memory:
        memory: Memory = self._programs.snapshot(self._memory, _slots([slot], 1))
        return memory

    def read(self, shape: Shape, slots: list[int], texts: list[np.ndarray]) -> None:
        self._memory = self._programs.read(*self._piece(shape, slots, texts))

    def _piece(self, shape: Shape, slots: list[int], texts: list[np.ndarray]) -> tuple[Any, ...]:
        piece = *_model.padded(texts, *shape), _slots(slots, shape[0])
        return *self._model, self._memory, *jax.device_put(piece, self.placement.whole)

    def decode(
        self, rows: int, slots: list[int], method: Method, with_alternatives: bool
    ) -> tuple[Any, ...]:
        """Gives the tokens, their log-probabilities and any alternatives, ahead of reading them."""
        where = jax.device_put(_slots(slots, rows), self.placement.whole)
        logits = self._memory.logits
        self._progress, drawn = self._programs.draw(
            logits, self._progress, where, max(method, METHODS[0])
        )
        results: tuple[Any, ...] = drawn.tokens, drawn.log_probabilities
        if with_alternatives:
            results += self._programs.alternatives(logits, where)
        for result in results:
            result.copy_to_host_async()
        self._memory = self._programs.read(
            *self._model, self._memory, drawn.ids, drawn.lengths_without_stops, where
        )
        return results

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
                compile_soon(programs.read, *self._piece(shape, [], []))
            for rows in batch_sizes:
                where = jax.device_put(_slots([], rows), self.placement.whole)
                compile_soon(programs.alternatives, logits, where)
                for method in METHODS:
                    compile_soon(programs.draw, logits, self._progress, where, method)
            for program in compiling:
                program.result()
        self.occupy(IDLE, self.snapshot(IDLE), (0, 0), self._rules)
        for shape in shapes:
            self.read(shape, [], [])
        for rows in batch_sizes:
            for method in METHODS:
                self.decode(rows, [], method, with_alternatives=True)
        self.wait()


def _slots(slots: list[int], rows: int) -> np.ndarray:
    return np.array(slots + [IDLE] * (rows - len(slots)), np.int32)
