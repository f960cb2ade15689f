"""Sampling as pure functions, for programs of the caller's own."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_rwkv.generation import _draw, _model, _programs
from jax_rwkv.generation._programs import NOT_FINITE, Memory, Progress
from jax_rwkv.generation._sampling import DEFAULT_SAMPLING, Method, Rules, Sampling, prepare
from jax_rwkv.models import Network
from jax_rwkv.nn import arguments

NO_TOKEN = -1


class Rollout(NamedTuple):
    """What `rollout` gives. Where `mask` is False, tokens and log-probabilities are 0."""

    tokens: jax.Array  # int32 [B, steps]
    log_probabilities: jax.Array  # The model's own, before any of the sampling settings.
    mask: jax.Array  # True up to and including a row's stop token.
    state: Any  # After all of those.


def _row_keys(key: jax.Array, rows: int) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(rows))


def sample(
    logits: ArrayLike,
    key: jax.Array,
    sampling: Sampling = DEFAULT_SAMPLING,
    counts: ArrayLike | None = None,
) -> jax.Array:
    """Draws an int32 token for each row of `logits` [..., V]. It works under `jit` and `vmap`.

    A logit of `-inf` bans its token. A row with NaN or `+inf`, or with no token left, gives -1.

    Args:
      counts: like `logits`: how often each token was generated. The penalties need them.
    """
    scores = jnp.asarray(logits)
    if not jnp.issubdtype(scores.dtype, jnp.floating):
        raise TypeError(f"sample: logits must be floating-point; got {scores.dtype}.")
    if not scores.ndim or not scores.shape[-1]:
        raise ValueError(f"sample: logits must be [..., V]; got {scores.shape}.")
    *batch, vocab_size = scores.shape
    method, rules = prepare(sampling, vocab_size)
    if counts is None and (sampling.presence_penalty or sampling.frequency_penalty):
        raise ValueError("sample: the penalties need counts, of how often each token was drawn.")
    used = jnp.zeros_like(scores) if counts is None else jnp.asarray(counts)
    if used.shape != scores.shape:
        raise ValueError(f"sample: counts must be {scores.shape} like logits; got {used.shape}.")

    def one_row(row: jax.Array, counts: jax.Array, key: jax.Array) -> jax.Array:
        usable = (row < jnp.inf).all() & ((row > -jnp.inf) & ~rules.banned).any()
        token = _draw.draw(row, counts, key, method, rules, math.prod(batch))
        return jnp.where(usable, token, NO_TOKEN)

    scores, used = (x.astype(jnp.float32).reshape(-1, vocab_size) for x in (scores, used))
    return jax.vmap(one_row)(scores, used, _row_keys(key, math.prod(batch))).reshape(batch)


def rollout(
    model: Network,
    prompts: ArrayLike,
    steps: int,
    key: jax.Array,
    sampling: Sampling = DEFAULT_SAMPLING,
    *,
    state: Any = None,
    mask: ArrayLike | None = None,
) -> Rollout:
    """Reads `prompts` [B, T] and draws `steps` tokens a row. It works under `jit` and `vmap`.

    With `jax.random.key(seed)`, the tokens are those of a `Session` with that seed. Logits that
    are not finite end their row with the token -1 and a log-probability of NaN.

    Args:
      steps: static under `jit`.
      state: to start from. A batch of 1 is broadcast.
      mask: bool [B, T], False on padding, wherever it lies. A row needs a token.
    """
    method, rules = prepare(sampling, _model.vocab_size_of("rollout", model))
    steps = _model.checked_count("rollout", "steps", steps)
    tokens = arguments.as_array("rollout", "prompts", prompts)
    if tokens.ndim != 2 or not tokens.shape[1]:
        raise ValueError(f"rollout: prompts must be [B, T] with T > 0; got {tokens.shape}.")
    real = arguments.check_flags("rollout", "mask", mask, tokens.shape)
    start = model.initial_state(1)
    start = start if state is None else _model.checked_state("rollout", state, start, len(tokens))
    run: Any = functools.partial(_rollout, steps, method, rules)
    mesh = jax.typeof(jax.tree.leaves(model)[0]).sharding.mesh
    if mesh.explicit_axes:  # XLA places what lies between; results are split as the prompts are.
        rows = jax.typeof(tokens).sharding.spec[:1]
        results = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*rows))
        run = jax.sharding.auto_axes(run, out_sharding=results)
    result: Rollout = run(model, tokens, real, start, key)
    return result


def _rollout(
    steps: int,
    method: Method,
    rules: Rules,
    model: Network,
    tokens: jax.Array,
    real: jax.Array | None,
    start: Any,
    key: jax.Array,
) -> Rollout:
    rows, length = tokens.shape
    x, state = model.features(tokens, _model.with_batch(start, rows), real)
    last = jnp.broadcast_to(jnp.arange(length), tokens.shape).max(1, where=real, initial=-1)
    logits = _model.logits_of(model, jnp.take_along_axis(x, last[:, None, None], axis=1))[:, 0]
    logits = jnp.where(last[:, None] < 0, jnp.nan, logits)

    def one_token(carry: tuple[Memory, Progress], _: None) -> tuple[Any, Any]:
        memory, progress = carry
        progress, drawn = _programs.draw(memory.logits, progress, None, method)
        memory = _programs.advance(model, memory, drawn.piece[:, :1], drawn.piece[:, 1])
        return (memory, progress), (drawn.tokens, drawn.log_probabilities)

    progress = _programs.begin(jax.random.key_data(_row_keys(key, rows)), rules)
    (memory, _), drawn = jax.lax.scan(one_token, (Memory(state, logits), progress), length=steps)
    tokens, log_probabilities = (x.T for x in drawn)
    broken, drew = tokens == NOT_FINITE, tokens >= 0
    return Rollout(
        jnp.where(broken, NO_TOKEN, jnp.maximum(tokens, 0)),
        jnp.where(broken, jnp.nan, jnp.where(drew, log_probabilities, 0)),
        drew | broken,
        memory.state,
    )
