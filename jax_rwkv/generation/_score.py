"""How likely a model finds given continuations."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv._binding import compiler_options
from jax_rwkv.generation import _model
from jax_rwkv.generation._model import Structure
from jax_rwkv.models import Network
from jax_rwkv.nn import checked_size

UNSCORED = -1


def _score_piece(
    structure: Structure,
    leaves: list[Any],
    state: Any,
    tokens: jax.Array,
    lengths: jax.Array,
    targets: jax.Array,
) -> tuple[Any, tuple[jax.Array, jax.Array]]:
    model = structure.model(leaves)
    x, state = model.features(tokens, state, jnp.arange(tokens.shape[1]) < lengths[:, None])

    def one_row(row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, targets = row
        logits = _model.logits_of(model, x[None])[0]
        is_target, unscored = jnp.arange(logits.shape[1]) == targets[:, None], targets == UNSCORED
        chosen = logits.sum(-1, where=is_target) - jax.nn.logsumexp(logits, -1)
        is_best = (logits.argmax(-1) == targets) & ~jnp.isnan(chosen)
        return jnp.where(unscored, 0, chosen).sum(), (unscored | is_best).all()

    return state, jax.lax.map(one_row, (x, targets))  # Only one row's logits exist at a time.


@functools.cache
def _program() -> Any:
    options = compiler_options()
    return jax.jit(_score_piece, static_argnums=0, donate_argnums=2, compiler_options=options)


def score(
    model: Network,
    contexts: Sequence[Sequence[int]],
    continuations: Sequence[Sequence[int]],
    *,
    state: Any = None,
    batch_size: int = 16,
    piece_size: int = 128,
) -> tuple[np.ndarray, np.ndarray]:
    """Scores each continuation after its context. Both are lists of ids, of any lengths.

    Args:
      state: to start every context from, with batch 1.
      batch_size, piece_size: the rows and tokens of the one program that reads all texts.
        Fewer pairs than that get the next power of two as rows.

    Returns:
      For each pair, the float64 sum of the continuation's log-probabilities, and whether each of
      its tokens was the likeliest.
    """
    vocab_size = _model.vocab_size_of("score", model)
    rows = checked_size("score", "batch_size", batch_size)
    size = checked_size("score", "piece_size", piece_size)
    if len(contexts) != len(continuations):
        raise ValueError(
            f"score: got {len(contexts)} context(s), but {len(continuations)} continuation(s)."
        )
    rows = min(rows, 1 << max(len(contexts) - 1, 0).bit_length())
    hint, inputs, targets = "For one text, pass [tokenizer.encode(text)].", [], []
    for i, pair in enumerate(zip(contexts, continuations, strict=True)):
        context = _model.checked_ids(f"score: contexts[{i}]", pair[0], vocab_size, hint, False)
        rest = _model.checked_ids(f"score: continuations[{i}]", pair[1], vocab_size, hint, True)
        inputs.append(np.concatenate([context, rest])[:-1])
        targets.append(np.pad(rest, (len(context) - 1, 0), constant_values=UNSCORED))
    start = model.initial_state(1)
    start = start if state is None else _model.checked_state("score", state, start, 1)

    flat, results = _model.flatten(model), []
    by_length = np.argsort([len(text) for text in inputs], kind="stable")  # To pad little.
    for first in range(0, len(by_length), rows):
        batch, state = by_length[first : first + rows], _model.with_batch(start, rows)
        for at in range(0, len(inputs[batch[-1]]), size):
            piece = _model.padded([inputs[i][at:] for i in batch], rows, size)
            wanted, _ = _model.padded([targets[i][at:] for i in batch], rows, size, UNSCORED)
            state, result = _program()(*flat, state, *piece, wanted)
            results.append((batch, result))
    totals, is_greedy = np.zeros(len(inputs)), np.ones(len(inputs), bool)
    for batch, (total, greedy) in jax.device_get(results):
        totals[batch] += total[: len(batch)]
        is_greedy[batch] &= greedy[: len(batch)]
    return totals, is_greedy
