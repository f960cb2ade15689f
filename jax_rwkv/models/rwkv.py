"""The language model: an embedding, a stack of blocks and a head."""

import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_rwkv.models._inputs import check_state, check_tokens, row_sharding, state_shapes
from jax_rwkv.models.config import Config
from jax_rwkv.nn import rwkv7
from jax_rwkv.nn.common import LayerNorm, Numerics, float_dtype, orthogonal
from jax_rwkv.nn.sequence import BlockState, zero_padding
from jax_rwkv.ops._dispatch import Implementation

State = tuple[BlockState, ...]
EMBEDDING_RANGE = 1e-4

# Blocks have one structure, so a deep model is traced once, not once per layer.
_apply_block = jax.jit(lambda block, *inputs: block(*inputs))


def _initial_embedding(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
    values = jax.random.uniform(key, shape, jnp.float32, -EMBEDDING_RANGE, EMBEDDING_RANGE)
    return values.astype(dtype)


def _make_block(
    config: Config,
    layer: int,
    numerics: Numerics,
    implementation: Implementation | None,
    rngs: nnx.Rngs,
) -> rwkv7.Block:
    sizes = config.decay_rank, config.rate_rank, config.value_rank, config.gate_rank
    ranks = rwkv7.Ranks(*cast(tuple[int, ...], sizes))  # Config has replaced each None.
    depth = rwkv7.Depth(layer, config.num_layers)
    return rwkv7.Block(
        config.width,
        rwkv7.TimeMix(config.width, config.head_size, ranks, depth, numerics, implementation, rngs),
        rwkv7.ChannelMix(config.width, cast(int, config.ffn_width), depth, numerics, rngs),
        numerics,
    )


class RWKV(nnx.Module):
    """An RWKV language model, with the official initial values.

    Args:
      config: the architecture.
      dtype: of matrix products and of the WKV op's inputs. The residual stream, the norms, the
        decay, the state and the logits are float32 whatever it is.
      param_dtype: of the stored parameters.
      implementation: passed to the WKV op.
      scan_layers: run sequences through the blocks in a `lax.scan`, which compiles in a time that
        hardly grows with depth but holds a second copy of the blocks' parameters during a call.
        Parameters and results are the same, so the attribute may be set on an existing model.
      rngs: its `params` stream draws the initial values.
    """

    def __init__(
        self,
        config: Config,
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        scan_layers: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"RWKV: config must be a Config; got {type(config).__name__}.")
        numerics = Numerics(
            float_dtype(dtype, "RWKV: dtype"), float_dtype(param_dtype, "RWKV: param_dtype")
        )
        self.config = config
        self.scan_layers = scan_layers

        vocab_size, width = config.vocab_size, config.width
        self.emb = nnx.Embed(
            vocab_size,
            width,
            param_dtype=numerics.param_dtype,
            embedding_init=_initial_embedding,
            rngs=rngs,
        )
        self.ln0 = LayerNorm(width, numerics)
        self.blocks: nnx.List[rwkv7.Block] = nnx.List(
            _make_block(config, layer, numerics, implementation, rngs)
            for layer in range(config.num_layers)
        )
        self.ln_out = LayerNorm(width, numerics)
        head_gain = 0.5 * math.sqrt(max(vocab_size / width, 1))
        self.head = numerics.linear(width, vocab_size, orthogonal(head_gain), rngs, jnp.float32)

    def empty_state(self, batch_size: int) -> State:
        """The state that `state=None` stands for, as arrays: for a loop's carry, or to donate."""
        shapes = state_shapes(self.config, batch_size)
        return tuple(
            BlockState(**{field: jnp.zeros(shape, jnp.float32) for field, shape in shapes.items()})
            for _ in self.blocks
        )

    def __call__(
        self,
        tokens: ArrayLike,
        state: Sequence[BlockState] | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[jax.Array, State]:
        """Scores the token that follows each of `tokens`.

        Args:
          tokens: integer [B, T]. An id outside the vocabulary raises ValueError; under `jit`,
            where ids are unknown, it turns its row's logits and state to NaN.
          state: from an earlier call, to continue it. A batch of 1 is broadcast.
          mask: bool [B, T], False on padding. A pad may hold any id; it leaves the state as it
            is and has logits 0.
          reset: bool [B, T], True to empty the state before that token. Ignored on padding.

        Returns:
          float32 logits [B, T, vocab_size], and the state after the last token.
        """
        tokens, mask, reset = check_tokens(tokens, mask, reset, self.config.vocab_size)
        state = check_state(self.empty_state(1) if state is None else state, self.config, tokens)

        x = self.ln0(zero_padding(self._embed(tokens), mask))
        # For a single token, copying the parameters would cost more than using them.
        scan = self.scan_layers and tokens.shape[1] > 1 and len(self.blocks) > 2
        x, state = (self._scan_blocks if scan else self._loop_blocks)(x, state, mask, reset)
        return self.head(zero_padding(self.ln_out(x), mask)), state

    def _embed(self, tokens: jax.Array) -> jax.Array:
        ids = tokens.astype(int)  # Wide enough to compare with the vocabulary size.
        valid = (ids >= 0) & (ids < self.config.vocab_size)
        # Left to itself, indexing would wrap a negative id to a real token.
        rows = self.emb(jnp.where(valid, ids, 0), out_sharding=row_sharding(tokens))
        return jnp.where(valid[..., None], rows, jnp.nan)

    def _loop_blocks(
        self, x: jax.Array, state: State, mask: jax.Array | None, reset: jax.Array | None
    ) -> tuple[jax.Array, State]:
        v_first, new_state = None, []
        for block, before in zip(self.blocks, state, strict=True):
            x, v_first, after = _apply_block(block, x, v_first, before, mask, reset)
            new_state.append(after)
        return x, tuple(new_state)

    def _scan_blocks(
        self, x: jax.Array, state: State, mask: jax.Array | None, reset: jax.Array | None
    ) -> tuple[jax.Array, State]:
        first, *others = zip(self.blocks, state, strict=True)
        x, v_first, first_state = _apply_block(first[0], x, None, first[1], mask, reset)

        def apply(x: jax.Array, layer: tuple[rwkv7.Block, BlockState]) -> tuple[Any, BlockState]:
            block, before = layer
            x, _, after = block(x, v_first, before, mask, reset)
            return x, after

        x, stacked = jax.lax.scan(apply, x, jax.tree.map(lambda *each: jnp.stack(each), *others))
        other_states = zip(*map(jnp.unstack, stacked), strict=True)
        return x, (first_state, *map(BlockState._make, other_states))
