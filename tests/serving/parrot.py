"""A network that says what a test needs to hear."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

CALL = '{"name":"weather","arguments":{"city":"北京"}}\n```'
# A prompt that holds one of these characters is continued with its text, and then token 0.
HELLO, THINKS, CALLS, FINISHES_CALL, FAILS = "\1\2\3\4\5"
SCRIPTS = {
    HELLO: " Héllo, 100% 世界\u2028!\n\nUser: and more",
    THINKS: ">Let me see.</think>\nYes.\n\nUser:",
    CALLS: f" ```json\n{CALL}\n```json\n{CALL}\n\nUser:",
    FINISHES_CALL: CALL,
}
LENGTH = 256


class Parrot(nnx.Module):
    """Without one of those characters it says "aaa..." for ever. `FAILS` makes its logits NaN."""

    def __init__(self):
        self.head = nnx.Linear(256, 256, kernel_init=lambda *_: 50 * jnp.eye(256), rngs=nnx.Rngs(0))
        texts = [b"a" * LENGTH, *(text.encode() for text in SCRIPTS.values()), b""]
        table = np.array([list(text.ljust(LENGTH, b"\0")) for text in texts], np.int32)
        self.table = nnx.Variable(jnp.asarray(table))

    def initial_state(self, batch_size):
        return jnp.zeros((batch_size, 2), jnp.int32)  # The script, and the place in it.

    def features(self, tokens, state=None, mask=None, reset=None):
        table = self.table[...]

        def step(state, inputs):
            (script, place), (token, is_real) = state.T, inputs
            place = jnp.where(token == table[script, place], (place + 1) % LENGTH, 0)
            script = jnp.where((token > 0) & (token < len(table)), token, script)
            state = jnp.where(is_real[:, None], jnp.stack([script, place], 1), state)
            expected = jax.nn.one_hot(table[*state.T], 256)
            return state, jnp.where(state[:, :1] == ord(FAILS), jnp.nan, expected)

        mask = jnp.ones(tokens.shape, bool) if mask is None else mask
        state, features = jax.lax.scan(step, state, (tokens.T, mask.T))
        return features.swapaxes(0, 1), state
