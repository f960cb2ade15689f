"""RWKV-7's layers joined by hyper-connections: trained and sampled as an RWKV is.

All that it takes is `features`, `head` and `initial_state`. Needs the extra `nn`.
"""

import itertools

import jax.numpy as jnp
from flax import nnx

from jax_rwkv import nn, tokenizer, training
from jax_rwkv.generation import Sampling, Session

WIDTH, STREAMS = 32, 2


class Normed(nnx.Module):
    """A mix after its norm. The hyper-connection around it is the residual."""

    def __init__(self, mix, rngs):
        self.norm, self.mix = nnx.LayerNorm(WIDTH, rngs=rngs), mix

    def __call__(self, x, *args, **kwargs):
        return self.mix(self.norm(x), *args, **kwargs)


class Network(nnx.Module):
    def __init__(self, vocab_size, num_layers, dtype, rngs):
        def connected(kind, layer, **sizes):
            mix = kind(WIDTH, layer=layer, num_layers=num_layers, dtype=dtype, rngs=rngs, **sizes)
            return nn.HyperConnection(Normed(mix, rngs), WIDTH, STREAMS, rngs=rngs)

        layers = range(num_layers)
        self.embed = nnx.Embed(vocab_size, WIDTH, rngs=rngs)
        self.time_mixes = nnx.List(connected(nn.rwkv7.TimeMix, i, head_size=16) for i in layers)
        self.channel_mixes = nnx.List(connected(nn.rwkv7.ChannelMix, i) for i in layers)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, vocab_size, dtype=dtype, rngs=rngs)

    def initial_state(self, batch_size):
        pairs = zip(self.time_mixes, self.channel_mixes, strict=True)
        return [tuple(part.layer.mix.initial_state(batch_size) for part in pair) for pair in pairs]

    def features(self, tokens, state=None, mask=None, reset=None):
        state = self.initial_state(len(tokens)) if state is None else state
        x, v_first, after = nn.widen_streams(self.embed(tokens), STREAMS), None, []
        for time_mix, channel_mix, (time, channel) in zip(
            self.time_mixes, self.channel_mixes, state, strict=True
        ):
            x, time, v_first = time_mix(x, time, mask, reset, v_first=v_first)
            x, channel = channel_mix(x, channel, mask, reset)
            after.append((time, channel))
        return self.norm(nn.merge_streams(x)), after


TEXT, PROMPT = "Streams mix, and the state stays small.", "Streams"
vocabulary = tokenizer.load("bytes")
tokens = [[*vocabulary.encode(TEXT), tokenizer.END_OF_TEXT]]

network = Network(vocabulary.vocab_size, num_layers=1, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
trainer = training.Trainer(network, training.optimizer(1e-2))
training.run(trainer, itertools.repeat(tokens), steps=100)

session = Session(trainer.model(), prefill_size=1)
(rest,) = session.generate([vocabulary.encode(PROMPT)], 50, Sampling(temperature=0))
sentence = PROMPT + vocabulary.decode(rest[:-1])  # The last token is END_OF_TEXT.
print(sentence)
assert sentence == TEXT
