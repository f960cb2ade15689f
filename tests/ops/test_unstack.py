"""The trainer's unstack."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from jax_rwkv.ops.unstack import unstack

from .harness import compile_for


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "dtype", "targets"),
    [
        ((3, 33, 65), "float32", ["jax_rwkv_unstack"]),
        ((130, 6), "bfloat16", ["jax_rwkv_unstack"]),
        ((2, 3), "float16", []),
    ],
)
def test_each_row_is_copied_whole(shape, dtype, targets):
    x = np.random.default_rng(0).normal(size=shape).astype(jnp.dtype(dtype))
    rows = compile_for(partial(unstack, implementation="cuda"), x, targets=targets)(x)
    assert [row.shape for row in rows] == [shape[1:]] * shape[0]
    assert np.stack(rows).tobytes() == x.tobytes()
