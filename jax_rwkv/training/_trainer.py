"""The training step."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_rwkv import sharding
from jax_rwkv._binding import compiler_options
from jax_rwkv.data import Batch
from jax_rwkv.models import Network, check_network, implementation_of
from jax_rwkv.nn import checked_size
from jax_rwkv.training import _loss, _rows
from jax_rwkv.training._halves import Halves
from jax_rwkv.training._optimizer import Recipe, in_float32, in_one_pass, widened

# What a network's own layers change in a call: dropout's counter and a batch norm's means.
CARRIED = nnx.Any(nnx.RngCount, nnx.BatchStat)

Learned = dict[str, Any]
# From gradients, moments, parameters, low bits and whether to step, to the middle three and a norm.
Update = Callable[[Any, Any, Any, Any, jax.Array], tuple[Any, Any, Any, jax.Array]]


class Trainer:
    """Takes over `model`, and changes its `trainable` parameters. `model()` hands it back.

    Args:
      model: an `RWKV`, or any `models.Network`. An abstract one can only be compiled.
      optimizer: such as `training.optimizer(rate)`. It works in float32, on 16-bit parameters too.
      trainable: a filter, such as `add_lora` returns.
      mesh: to lay the model and the rows over; by default the one that the model is on, if any.
      accumulate: splits each batch into this many pieces, which take turns, to save memory.
      max_logit_penalty: as for `loss`.

    Attributes:
      gradient_norm: of the latest step, before clipping.
    """

    gradient_norm: jax.Array

    def __init__(
        self,
        model: Network,
        optimizer: optax.GradientTransformation,
        trainable: nnx.filterlib.Filter = nnx.Param,
        *,
        mesh: Mesh | None = None,
        accumulate: int = 1,
        max_logit_penalty: float = 0.0,
    ) -> None:
        module = check_network("Trainer", model)
        self._accumulate = checked_size("Trainer", "accumulate", accumulate)
        mesh = _rows.mesh_of(module) if mesh is None else mesh
        if mesh is not None:
            sharding.place(module, mesh)
        self._model, self._rows = model, _rows.Rows(mesh)

        graph, *states = nnx.split(module, trainable, CARRIED, ...)
        # Plain dictionaries cross a jit boundary without running any Python per leaf.
        parameters, carried, self._frozen = map(nnx.to_pure_dict, states)
        if not parameters:
            raise ValueError(f"Trainer: the filter {trainable!r} selects nothing in the model.")
        is_fused = isinstance(optimizer, Recipe) and mesh is None and optimizer.fits(parameters)
        update: Update = functools.partial(in_one_pass, optimizer, implementation_of(module))
        optimizer = in_float32(optimizer)
        if not is_fused:
            update = functools.partial(_through_optax, optimizer)
        self._halves = Halves(module if is_fused else None, parameters)
        self.learned = {
            "parameters": parameters,
            "moments": _initial_moments(optimizer, parameters, mesh),
            **({"carried": carried} if carried else {}),
        }

        step: Any = functools.partial(_step, graph, update, max_logit_penalty)
        results = whole = None
        if mesh is not None:
            whole = NamedSharding(mesh, PartitionSpec())
            results = jax.tree.map(lambda x: x.sharding, self.learned), whole, whole, whole, whole
            step = jax.sharding.auto_axes(step, out_sharding=results)
        # Placed as a step's results are, or the step would be compiled once for each.
        self._true_beside = jax.jit(_true, out_shardings=whole, keep_unused=True)
        self._halts = False
        self._step = jax.jit(
            step, donate_argnums=(0, 1), out_shardings=results, compiler_options=compiler_options()
        )

    @property
    def learned(self) -> Learned:
        """All that a step changes: the parameters and the optimiser's moments."""
        self._halves.join(self._learned["parameters"])
        return self._learned

    @learned.setter
    def learned(self, learned: Learned) -> None:
        self._learned, self._halves.low_bits = learned, {}
        self._may_step: Any = None

    def step(self, batch: Batch | ArrayLike) -> jax.Array:
        """Learns from a `Batch`, or from tokens [B, T + 1] as `loss` reads them.

        Returns the loss, without waiting for the device. If it or a gradient is not finite, the
        step changes nothing. Each of several processes passes its `share` of the batch.
        """
        loss: jax.Array
        results = self._step(*self._arguments(batch))
        self._learned, self._halves.low_bits, loss, self.gradient_norm, stepped = results
        if self._halts:
            self._may_step = stepped
        return loss

    def compile(self, batch: Batch | ArrayLike) -> jax.stages.Compiled:
        """Compiles the step for batches like this one. See the result's `memory_analysis()`."""
        return self._step.lower(*self._arguments(batch)).compile()

    @property
    def share(self) -> tuple[int, int]:
        """(i, n): this process passes the i-th of n equal parts of each batch to `step`."""
        return self._rows.share

    def model(self) -> Any:
        """The model as trained so far, on the mesh if there is one. A step makes it invalid."""
        nnx.update(self._model, self.learned["parameters"], self.learned.get("carried", {}))
        return self._model

    @contextlib.contextmanager
    def _halting(self) -> Iterator[None]:
        """After a step that is not finite, none changes anything. So steps may be queued unseen."""
        self._halts = True
        try:
            yield
        finally:
            self._halts, self._may_step = False, None

    def _checked(self, batch: Batch | ArrayLike) -> Batch:
        return _rows.complete(batch, self._model.head.out_features)

    def _arguments(self, batch: Batch | ArrayLike) -> tuple[Any, ...]:
        rows = self._rows.place(self._checked(batch), self._accumulate)
        self._halves.split(self._learned["parameters"])
        if self._may_step is None:
            like = jax.tree.leaves(self._learned["parameters"])[0]
            is_abstract = isinstance(like, jax.ShapeDtypeStruct)
            self._may_step = np.True_ if is_abstract else self._true_beside(like)
        return self._learned, self._halves.low_bits, rows, self._frozen, self._may_step


def _true(_: jax.Array) -> jax.Array:
    return jnp.ones((), bool)


def _initial_moments(
    optimizer: optax.GradientTransformation, parameters: Any, mesh: Mesh | None
) -> optax.OptState:
    moments, layouts = jax.eval_shape(optimizer.init, parameters), None
    if mesh is not None:
        by_path = dict(jax.tree.leaves_with_path(parameters))

        def layout(path: tuple[Any, ...], moment: Any) -> Any:
            """A moment lies where its parameter does. Its path ends in the parameter's."""
            endings = (by_path.get(path[start:]) for start in range(len(path)))
            alike = (x.sharding for x in endings if x is not None and x.shape == moment.shape)
            return next(alike, NamedSharding(mesh, PartitionSpec()))

        layouts = jax.tree.map_with_path(layout, moments)
        moments = jax.tree.map(sharding.put, moments, layouts)
    if isinstance(jax.tree.leaves(parameters)[0], jax.ShapeDtypeStruct):
        return moments
    return jax.jit(optimizer.init, out_shardings=layouts)(parameters)


def _through_optax(
    optimizer: optax.GradientTransformation,
    gradients: Any,
    moments: Any,
    parameters: Any,
    low_bits: Any,
    may_change: jax.Array,
) -> tuple[Any, Any, Any, jax.Array]:
    norm = optax.tree.norm(widened(gradients))
    updates, changed = optimizer.update(gradients, moments, parameters)
    after = changed, optax.apply_updates(parameters, updates)
    after = optax.tree.where(may_change & jnp.isfinite(norm), after, (moments, parameters))
    return *after, low_bits, norm


def _step(
    graph: nnx.GraphDef[Any],
    update: Update,
    max_logit_penalty: float,
    learned: Learned,
    low_bits: Any,
    pieces: Any,
    frozen: Any,
    may_step: jax.Array,
) -> tuple[Learned, Any, jax.Array, jax.Array, jax.Array]:
    parameters, carried = learned["parameters"], learned.get("carried", {})
    total = pieces.weights.sum()

    @functools.partial(jax.value_and_grad, has_aux=True)
    def of_piece(parameters: Any, carried: Any, piece: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, parameters, carried, frozen)
        tokens, weights, reset = piece
        loss = _loss.loss(
            model, tokens, weights=weights, reset=reset, max_logit_penalty=max_logit_penalty
        )
        share = weights.sum() / jnp.where(total > 0, total, 1)
        return share * loss, nnx.to_pure_dict(nnx.state(model, CARRIED))

    def add_piece(sums: Any, piece: Batch) -> tuple[Any, jax.Array]:
        (loss, carried), gradients = of_piece(parameters, sums[1], piece)
        return (optax.tree.add(sums[0], widened(gradients)), carried), loss

    if len(pieces.tokens) == 1:
        (loss, carried), gradients = of_piece(parameters, carried, [x[0] for x in pieces])
    else:
        start = optax.tree.zeros_like(widened(parameters)), carried
        (gradients, carried), losses = jax.lax.scan(add_piece, start, pieces)
        loss = losses.sum()

    # The old values are donated, so this is the last chance to keep NaN out of them.
    may_step &= jnp.isfinite(loss)
    moments, parameters, low_bits, norm = update(
        gradients, learned["moments"], parameters, low_bits, may_step
    )
    after, stepped = {"parameters": parameters, "moments": moments}, may_step & jnp.isfinite(norm)
    if carried:
        after["carried"] = optax.tree.where(stepped, carried, learned["carried"])
    return after, low_bits, loss, norm, stepped
