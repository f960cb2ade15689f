"""Other libraries' WKV-7 and delta rule, from PyPI, on the same inputs and under the same check."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import wkv
from benchmarks.rows import Row
from benchmarks.timing import milliseconds


def _rwkv_ops_kernels(head_size: int) -> Any:
    """Those for training and for inference."""
    # With KERNEL_TYPE=cuda, importing it would compile all its kernels; ask for just this one.
    os.environ.update(KERAS_BACKEND="jax", KERNEL_TYPE="native", RWKV_OPS_KERAS_NATIVE="1")
    from rwkv_ops import get_generalized_delta_rule

    return get_generalized_delta_rule(HEAD_SIZE=head_size, KERNEL_TYPE="cuda")


def rwkv_ops_as_wkv7(head_size: int) -> Callable[..., Any]:
    """For a model whose tokens are all real and of one document: the kernel has no flags."""
    train, infer = _rwkv_ops_kernels(head_size)

    def wkv7(r: Any, log_decay: Any, *rest: Any, state: Any, mask: Any, **_: Any) -> Any:
        kernel = train if mask is None else infer  # Only a session passes a mask.
        w = jnp.log(-log_decay).astype(r.dtype)
        y, state = kernel(r, w, *rest, initial_state=state.mT, output_final_state=True)
        return y, state.mT

    return wkv7


def rwkv_ops(row: Row) -> wkv.Result:
    train, infer = (
        partial(op, output_final_state=False) for op in _rwkv_ops_kernels(row.shape[-1])
    )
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


def jax_linear_attention(row: Row) -> wkv.Result:
    from jla.ops import linear_attention

    kind = "kda" if row.decay_by == "channel" else "gated_deltanet"

    def forward(q: Any, k: Any, v: Any, log_decay: Any, beta: Any) -> Any:
        return linear_attention(kind, q, k, v, g=log_decay, beta=beta, impl="mosaic_gpu")[0]

    return wkv.measure_jax(row, forward, forward, [wkv.make_inputs(row)], {})


# By distribution name: the group of rows whose sequences it takes, and its measurement.
PEERS: dict[str, tuple[str, Callable[[Row], wkv.Result]]] = {
    "rwkv-ops": ("shapes", rwkv_ops),
    "fla-core": ("shapes", fla_core),
    "jax-linear-attention": ("delta", jax_linear_attention),
}
