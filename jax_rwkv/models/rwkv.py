"""The language model: an embedding, a stack of blocks and a head."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jax_rwkv import Implementation, sharding
from jax_rwkv.models._inputs import check_state, check_tokens
from jax_rwkv.models.config import Config
from jax_rwkv.nn import (
    BLOCKS,
    Block,
    BlockState,
    Flags,
    LayerNorm,
    LogicalAxes,
    Numerics,
    float_dtype,
    orthogonal,
    row_sharding,
    uniform,
    zero_padding,
)
from jax_rwkv.ops import checks
from jax_rwkv.ops.embedding import embed
from jax_rwkv.ops.rwkv7_block import Stream

State = tuple[BlockState, ...]
EMBEDDING_RANGE = 1e-4


def _call_block(
    block: Block, x: Any, state: BlockState, flags: Flags, v_first: jax.Array | None
) -> tuple[Any, BlockState, jax.Array | None]:
    mesh, block = sharding.automatic_mesh(block), sharding.for_use(block, block.numerics.dtype)
    advance = block._advance if flags.slots is None else block._advance_in_pool
    split_rows = partial(jax.tree.map, partial(sharding.split_rows, mesh=mesh))
    x, state, v_first = advance(split_rows(x), state, flags, v_first)
    return split_rows(x), state, v_first


# Blocks have one structure, so a deep model is traced once, not once per layer.
_advance = jax.jit(_call_block)
_advance_with_remat = jax.jit(jax.checkpoint(_call_block))
_advance_gathering_twice = jax.jit(
    jax.checkpoint(_call_block, policy=sharding.keep_all_but_gathered)
)


class RWKV(nnx.Module):
    """An RWKV language model, of any version.

    Args:
      config: the architecture.
      dtype: of matrix products and of the WKV op's inputs. The norms, the decay, the state and
        the logits are float32 whatever it is, and the residual stream is never rounded to it.
      param_dtype: of the stored parameters.
      implementation: passed to the ops.
      scan_layers: run sequences through the blocks in a `lax.scan`, which compiles in a time that
        hardly grows with depth but holds a second copy of the blocks' parameters during a call.
        Parameters and results are the same, so the attribute may be set on an existing model.
      remat: keep only each block's input for the backward pass, and compute the rest again.
        It too may be set on an existing model.
      mesh: to lay the parameters over, each block as soon as it is made. See `sharding.place`.
      rngs: its `params` stream draws the initial values.
    """

    logical_axes: ClassVar[LogicalAxes] = {
        "emb": ("vocab", "embed"),
        "head": ("embed", "vocab"),
    }

    def __init__(
        self,
        config: Config,
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        scan_layers: bool = False,
        remat: bool = False,
        mesh: Mesh | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"RWKV: config must be a Config; got {type(config).__name__}.")
        numerics = Numerics(
            float_dtype(dtype, "RWKV: dtype"), float_dtype(param_dtype, "RWKV: param_dtype")
        )
        self.config = config
        self.scan_layers = scan_layers
        self.remat = remat

        vocab_size, width = config.vocab_size, config.width
        self.emb = nnx.Embed(
            vocab_size,
            width,
            param_dtype=numerics.param_dtype,
            embedding_init=uniform(EMBEDDING_RANGE),
            rngs=rngs,
        )
        self.ln0 = LayerNorm(width, numerics)
        self.blocks: nnx.List[Block] = nnx.List()
        for layer in range(config.num_layers):
            block = BLOCKS[config.version](
                width,
                layer=layer,
                num_layers=config.num_layers,
                dtype=dtype,
                param_dtype=param_dtype,
                implementation=implementation,
                rngs=rngs,
                **config._block_sizes(),
            )
            if mesh is not None:
                sharding.place(block, mesh)
            self.blocks.append(block)
        self.ln_out = LayerNorm(width, numerics)
        head_gain = 0.5 * math.sqrt(max(vocab_size / width, 1))
        self.head = numerics.linear(width, vocab_size, orthogonal(head_gain), rngs, jnp.float32)
        if mesh is not None:
            sharding.place(self, mesh)

    def empty_state(self, batch_size: int) -> State:
        """The state that knows nothing, which a reset brings back."""
        return tuple(block.empty_state(batch_size) for block in self.blocks)

    def initial_state(self, batch_size: int) -> State:
        """What `state=None` stands for, as arrays: for a loop's carry, or to donate.

        It is the empty state, unless the model has a tuned one.
        """
        return tuple(block.initial_state(batch_size) for block in self.blocks)

    def __call__(
        self,
        tokens: ArrayLike,
        state: Sequence[BlockState] | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        *,
        slots: ArrayLike | None = None,
    ) -> tuple[jax.Array, State]:
        """Scores the token that follows each of `tokens`.

        Args:
          tokens: integer [B, T]. An id outside the vocabulary raises ValueError; under `jit`,
            where ids are unknown, it turns its row's logits and state to NaN.
          state: from an earlier call, to continue it. A batch of 1 is broadcast.
          mask: bool [B, T], False on padding. A pad may hold any id; it leaves the state as it
            is and has logits 0.
          reset: bool [B, T], True to empty the state before that token. Ignored on padding.
          slots: int32 [B], distinct. `state` is then a pool with any number of rows, of which row
            i reads and writes only `slots[i]`. A slot outside the pool makes its row padding.

        Returns:
          float32 logits [B, T, vocab_size], and the state after the last token.
        """
        features, state = self.features(tokens, state, mask, reset, slots=slots)
        return self.head(features), state

    def features(
        self,
        tokens: ArrayLike,
        state: Sequence[BlockState] | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        *,
        slots: ArrayLike | None = None,
    ) -> tuple[jax.Array, State]:
        """As a call, but gives the float32 [B, T, width] that `head` turns into logits."""
        tokens, flags = check_tokens(tokens, mask, reset, self.config.vocab_size)
        like = [self.blocks[0].empty_state(1)] * len(self.blocks)
        if slots is None:
            state = check_state(self.initial_state(1) if state is None else state, like, tokens)
        elif state is None:
            raise ValueError("RWKV: with slots, state must be a pool, such as initial_state(8).")
        else:
            state = check_state(state, like, None)
            size = len(state[0].time_shift)
            flags = flags.in_pool(
                checks.slots("RWKV", slots, len(tokens), size, "tokens"), size, tokens
            )

        result: tuple[jax.Array, State] = sharding.call_sharded(
            RWKV._features, self, tokens, state, flags, rows=tokens if slots is None else None
        )
        return result

    def _features(self, tokens: jax.Array, state: State, flags: Flags) -> tuple[jax.Array, State]:
        x = self.ln0(zero_padding(self._embed(tokens), flags.mask))
        decoded = tokens.shape[1] == 1 and self.blocks[0]._decode(self.blocks, x, state, flags)
        x, state = decoded or self._run_blocks(x, state, flags)
        return zero_padding(self.ln_out(x), flags.mask), state

    def _embed(self, tokens: jax.Array) -> jax.Array:
        return embed(
            sharding.for_use(self, only="emb").emb.embedding[...],
            tokens,
            out_sharding=row_sharding(tokens),
            implementation=self.blocks[0].implementation,
        )

    def _block_call(self) -> Callable[..., Any]:
        if self.remat:
            return _advance_with_remat
        return _advance_gathering_twice if sharding.is_gathered_for_use(self.ln_out) else _advance

    def _run_blocks(self, x: jax.Array, state: State, flags: Flags) -> tuple[jax.Array, State]:
        # For a single token, copying the parameters would cost more than using them.
        # Nor would a pool stay in place.
        scan = self.scan_layers and x.shape[1] > 1 and len(self.blocks) > 2 and flags.slots is None
        run = self._scan_blocks if scan else self._loop_blocks
        if not self.blocks[0].takes_stream:
            return run(x, state, flags)
        stream, state = run(Stream.of(x, self.blocks[0].numerics.dtype), state, flags)
        return stream.total(), state

    def _loop_blocks(self, x: Any, state: State, flags: Flags) -> tuple[Any, State]:
        advance = self._block_call()
        v_first, new_state = None, []
        for block, before in zip(self.blocks, state, strict=True):
            x, after, v_first = advance(block, x, before, flags, v_first)
            new_state.append(after)
        return x, tuple(new_state)

    def _scan_blocks(self, x: Any, state: State, flags: Flags) -> tuple[Any, State]:
        advance = self._block_call()
        layers, v_first, first_states = list(zip(self.blocks, state, strict=True)), None, []
        if self.blocks[0].hands_on_values:  # The first block differs from the others.
            block, before = layers.pop(0)
            x, after, v_first = advance(block, x, before, flags, None)
            first_states.append(after)

        def apply(x: Any, layer: tuple[Block, BlockState]) -> tuple[Any, BlockState]:
            block, before = layer
            x, after, _ = advance(block, x, before, flags, v_first)
            return x, after

        x, stacked = jax.lax.scan(apply, x, jax.tree.map(lambda *each: jnp.stack(each), *layers))
        other_states = zip(*map(jnp.unstack, stacked), strict=True)
        return x, (*first_states, *map(BlockState._make, other_states))
