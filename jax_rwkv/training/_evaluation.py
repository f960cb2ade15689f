"""The loss on whole documents."""

import dataclasses
import functools
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv import data, sharding
from jax_rwkv._binding import compiler_options
from jax_rwkv._progress import progress_bar
from jax_rwkv.models import Network, check_network
from jax_rwkv.tokenizer import Tokenizer
from jax_rwkv.training import _loss, _rows
from jax_rwkv.training._adapters import has_tuned_state


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`loss` is in nats a token. `tokens` were scored, and stand for `bytes` of UTF-8."""

    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int


def evaluate(
    model: Network,
    documents: data.Dataset | str | os.PathLike[str],
    tokenizer: Tokenizer,
    *,
    batch_size: int = 8,
    sequence_length: int = 1024,
    loss_on: data.LossOn = "answers",
    balanced: bool = False,
    progress: bool = False,
) -> Evaluation:
    """Scores each token once, given all of its document before it, however long that is.

    `documents` is a `data.Dataset`, or a path for `data.load`. `batch_size` and `sequence_length`
    only say how much is computed at once, unless `balanced` lets a text that would leave other
    rows idle be cut into parts. The model may be on a mesh.
    """
    module = check_network("evaluate", model)
    if not isinstance(documents, data.Dataset):
        documents = data.load(documents, tokenizer, progress=progress)
    rows = _rows.Rows(_rows.mesh_of(module))
    batches = data.whole_documents(
        documents,
        batch_size,
        sequence_length,
        loss_on=loss_on,
        packed=not has_tuned_state(model),  # A reset would empty that state.
        share=rows.share,
        balanced=balanced,
    )
    nats, tokens, state = 0.0, 0.0, None
    with progress_bar(None, unit=" tokens", unit_scale=True, disable=not progress) as bar:
        for batch in batches:
            placed = rows.place(_rows.complete(batch, model.head.out_features))
            state = _start(module, placed) if state is None else state
            state, *sums = _scorer()(module, state, placed)
            mean, count = map(float, sums)
            nats, tokens = nats + mean * count, tokens + count
            bar.update(round(count))
    if not tokens:
        raise ValueError(f"{documents.name} has no token to score.")
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(nats / tokens))
    size = data.count_bytes(documents, loss_on)
    return Evaluation(
        nats / tokens, perplexity, nats / math.log(2) / max(size, 1), round(tokens), size
    )


@functools.partial(jax.jit, keep_unused=True)  # Only the arguments say which devices are meant.
def _start(model: Any, batch: Any) -> Any:
    rows = batch.tokens[0]
    return sharding.call_sharded(_initial_state, model, rows, rows=rows)


def _initial_state(model: Any, rows: jax.Array) -> Any:
    mesh = sharding.automatic_mesh(model)
    return jax.tree.map(lambda x: sharding.split_rows(x, mesh), model.initial_state(len(rows)))


def _read(model: Any, state: Any, tokens: jax.Array, resets: jax.Array) -> Any:
    """Goes on from `state`, but in a row that opens with a reset."""

    def choose(fresh: jax.Array, carried: jax.Array) -> jax.Array:
        return jnp.where(resets[:, 0].reshape(-1, *[1] * (fresh.ndim - 1)), fresh, carried)

    state = jax.tree.map(choose, _initial_state(model, tokens), state)
    later = jnp.arange(resets.shape[1])[None] > 0
    return model.features(tokens[:, :-1], state, reset=resets & later)


def _score(model: Any, state: Any, batch: Any) -> tuple[Any, jax.Array, jax.Array]:
    tokens, weights, resets = (x[0] for x in batch)
    features, state = sharding.call_sharded(_read, model, state, tokens, resets, rows=tokens)
    return state, _loss.of_features(model, features, tokens[:, 1:], weights), weights.sum()


@functools.cache
def _scorer() -> Any:  # Its options depend on the backend, which importing must not start.
    return jax.jit(_score, compiler_options=compiler_options())
