"""Times `Session.generate` on an RWKV-7 with random weights, beside Albatross's recorded rates."""

import argparse
import concurrent.futures
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jax_rwkv
from benchmarks import profile, report, timing
from benchmarks.random_model import SIZES, random_model
from jax_rwkv.generation import Sampling, Session
from jax_rwkv.models import RWKV
from jax_rwkv.nn import QuantizedLinear

STEPS = 64
SAMPLING = Sampling(stop_tokens=())
MEAN_OF_HIDDEN = {90: -1.28, 50: 0.0}  # By the percentage of a unit normal that is then under 0.


class Work(NamedTuple):
    rows: int
    zero_percent: int = 90
    bits: int = 16


ALBATROSS = {  # Tokens/s of the 7.2B shape on an H100 80GB HBM3.
    Work(1): 216,
    Work(1, zero_percent=50): 149,
    Work(1, bits=8): None,
    Work(16): 2093,
    Work(64): 7200,
    Work(256): 18_230,
}


@jax.jit
def _with_column_sums(matrix: jax.Array, total: float) -> jax.Array:
    wide = matrix.astype(jnp.float32)
    wide = (wide - wide.mean(0)) / (wide.std() * len(wide) ** 0.5)
    return (wide + total / len(wide)).astype(matrix.dtype)


def variant(model: RWKV, zero_percent: int, bits: int) -> RWKV:
    """Shares what it can with `model`. The channel mix's input has mean 1 and variance 1."""
    model = nnx.clone(model)
    ones = jnp.ones(model.config.width, jnp.bfloat16)
    for block in model.blocks:
        key = block.ffn.key.kernel
        key.set_value(_with_column_sums(key[...], MEAN_OF_HIDDEN[zero_percent]))
        for vector, value in ((block.ln2.scale, 1), (block.ln2.bias, 1), (block.ffn.x_k, 0)):
            vector.set_value(value * ones)
    for _, module in list(nnx.iter_modules(model)) if bits == 8 else ():
        for name, layer in list(vars(module).items()):
            if isinstance(layer, nnx.Linear):
                matrix = jax_rwkv.quantize(layer.kernel[...])
                setattr(module, name, QuantizedLinear(matrix, layer, None))
    return model


def started(model: RWKV, rows: int) -> Session:
    session = Session(model, prefill_size=1)
    session.generate([[1]] * rows, 1, SAMPLING)
    return session


def measure(session: Session, work: Work, steps: int, show_kernels: bool) -> dict[str, Any]:
    def call() -> int:  # It raises if a logit is not finite.
        return len(session.generate([[]] * work.rows, steps, SAMPLING))

    ms = timing.milliseconds(call, samples=3) / steps
    for name, (count, total) in (
        list(profile.kernel_times(call).items())[:16] if show_kernels else ()
    ):
        print(f"{count / steps:8.1f} x {1e3 * total / count:8.1f} us  {name[:90]}")
    return work._asdict() | {"ms": ms, "tokens_per_second": 1e3 * work.rows / ms}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    add = parser.add_argument
    add("--size", choices=SIZES, default="7.2B")
    add("--layers", type=int, help="in place of the size's own")
    add("--most-rows", type=int, default=256)
    add("--steps", type=int, default=STEPS)
    add("--profile", action="store_true", help="also print each work's longest kernels")
    add("--out", type=Path, default=report.RESULTS / "h100-decoding.json")
    args = parser.parse_args(argv)

    config = SIZES[args.size]
    config = dataclasses.replace(config, num_layers=args.layers or config.num_layers)
    base = random_model(config, jnp.bfloat16)
    works = [work for work in ALBATROSS if work.rows <= args.most_rows]
    models = {kind: variant(base, *kind) for kind in {work[1:] for work in works}}
    del base
    with concurrent.futures.ThreadPoolExecutor() as threads:  # To compile side by side.
        sessions = list(threads.map(lambda work: started(models[work[1:]], work.rows), works))

    rows = []
    for work, session in zip(works, sessions, strict=True):
        recorded = ALBATROSS[work] if config == SIZES["7.2B"] else None
        rows.append(measure(session, work, args.steps, args.profile) | {"albatross": recorded})
        print(json.dumps(rows[-1]), flush=True)
    saved = {"card": jax.devices()[0].device_kind, "size": args.size, "layers": config.num_layers}
    args.out.write_text(json.dumps(saved | {"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
