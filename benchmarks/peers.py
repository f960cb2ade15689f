"""Other libraries' WKV-7, from PyPI, on the same inputs and under the same check."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import wkv
from benchmarks.rows import Row
from benchmarks.timing import milliseconds


def rwkv_ops(row: Row) -> wkv.Result:
    # With KERNEL_TYPE=cuda, importing it would compile all its kernels; ask for just this one.
    os.environ.update(KERAS_BACKEND="jax", KERNEL_TYPE="native", RWKV_OPS_KERAS_NATIVE="1")
    from rwkv_ops import get_generalized_delta_rule

    ops = get_generalized_delta_rule(HEAD_SIZE=row.shape[-1], KERNEL_TYPE="cuda")
    train, infer = (partial(op, output_final_state=False) for op in ops)
    arrays = wkv.make_inputs(row)
    # It takes the raw w of log_decay = -exp(w). The conversion is not timed.
    arrays[1] = jax.jit(lambda x: jnp.log(-x.astype(jnp.float32)).astype(x.dtype))(arrays[1])
    return wkv.measure_jax(row, infer, train, [arrays], {}, raw_decay=True)


def fla_core(row: Row) -> wkv.Result:
    import torch
    from fla.ops.rwkv7 import chunk_rwkv7

    arrays = jax.block_until_ready(wkv.make_inputs(row))
    *inputs, dy = (torch.from_dlpack(x) for x in arrays)
    inputs = [x.requires_grad_() for x in inputs]

    def forward() -> Any:  # Its fastest setting, which RWKV-7's range of decay allows.
        return chunk_rwkv7(*inputs, lower_bound=-0.61, chunk_size=64)[0]

    def infer() -> list[Any]:
        with torch.no_grad():
            return [forward()]

    def train() -> list[Any]:
        y = forward()
        return [y.detach(), *torch.autograd.grad(y, inputs, dy)]

    def tails(tensors: list[Any]) -> list[Any]:
        return [x[-1:, -2 * wkv.WINDOW :, -1:].double().cpu().numpy() for x in tensors]

    times = [milliseconds(call, lambda _: torch.cuda.synchronize()) for call in (infer, train)]
    torch.cuda.reset_peak_memory_stats()
    results = train()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    errors = wkv.sequence_errors(arrays, {}, tails(infer())[0], tails(results))
    del results
    torch.cuda.empty_cache()
    return {"ms": times, "error": errors, "extra_bytes": extra}


# By distribution name.
PEERS: dict[str, Callable[[Row], wkv.Result]] = {"rwkv-ops": rwkv_ops, "fla-core": fla_core}
