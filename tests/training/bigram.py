"""The smallest network of one's own, which compiles at once, and its gradients in float64."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

VOCAB_SIZE, WIDTH = 8, 4


class Bigram(nnx.Module):
    def __init__(self, dropout=0.0):
        rng = np.random.default_rng(0)
        self.table = nnx.Param(jnp.float32(rng.normal(size=(VOCAB_SIZE, WIDTH))))
        self.head = nnx.Linear(WIDTH, VOCAB_SIZE, use_bias=False, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(dropout, rngs=nnx.Rngs(0) if dropout else None)

    def initial_state(self, batch_size):
        return ()

    def features(self, tokens, state=None, mask=None, reset=None):
        return self.dropout(self.table[...][tokens]), ()


def loss_and_gradients(table, kernel, tokens, weights, penalty=0.0):
    loss, of_table, of_kernel = 0, np.zeros_like(table), np.zeros_like(kernel)
    for (row, place), share in np.ndenumerate(weights / weights.sum()):
        token, target = tokens[row, place : place + 2]
        logits = table[token] @ kernel
        slope = np.exp(logits) / np.exp(logits).sum()
        loss -= share * np.log(slope[target])
        slope[target] -= 1
        slope[logits.argmax()] += penalty * logits.max()
        of_table[token] += share * kernel @ slope
        of_kernel += share * np.outer(table[token], slope)
    return loss, of_table, of_kernel
