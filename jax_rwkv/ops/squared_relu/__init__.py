"""The channel mix's activation, and the two products around it. Not public."""

from jax_rwkv.ops.squared_relu.api import feed_forward as feed_forward
from jax_rwkv.ops.squared_relu.reference import squared_relu as squared_relu
